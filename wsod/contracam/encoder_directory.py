"""An encoder directory: ``encoder.json``, ``trunk.safetensors`` and ``projector.safetensors``."""

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from wsod.backbones.backbone import create_network
from wsod.backbones.fetch import ENCODER_FORMAT
from wsod.backbones.weights import (
    BackboneFile,
    read_tensors,
    select_prefix,
    serialize_backbone,
    serialize_tensors,
)
from wsod.contracam.maps import create_projector
from wsod.storage import compute_hash, read_json


def serialize_encoder(
    name: str, state: Mapping[str, Tensor], settings: dict[str, Any]
) -> dict[str, bytes]:
    """Return the directory's files by name, for the online network in a pretraining ``state``.

    Write them in this order: ``encoder.json`` is last, and marks the directory as complete.
    """
    network = create_network(name)
    network.load_state_dict(select_prefix(state, "online.body."))
    backbone_content, backbone_metadata = serialize_backbone(network, name)
    projector_content = serialize_tensors(select_prefix(state, "online.projector."))
    metadata = {
        "format": ENCODER_FORMAT,
        "trunk": backbone_metadata,
        "projector": {"digest": compute_hash(projector_content)},
        "settings": settings,
    }
    return {
        "trunk.safetensors": backbone_content,
        "projector.safetensors": projector_content,
        "encoder.json": f"{json.dumps(metadata, indent=2)}\n".encode(),
    }


def read_projector(backbone_file: BackboneFile) -> nn.Sequential:
    """Return the projector trained with a backbone. For a timm model it is empty: the identity."""
    metadata_path = backbone_file.path.with_name("encoder.json")
    if not metadata_path.exists():
        return nn.Sequential()
    expected_digest = read_json(metadata_path, ENCODER_FORMAT)["projector"]["digest"]
    state = read_tensors(metadata_path.with_name("projector.safetensors"), expected_digest)
    output_width, hidden_width = state["3.weight"].shape
    projector = create_projector(backbone_file.width, hidden_width, output_width)
    projector.load_state_dict(state)
    return projector.requires_grad_(False).eval()
