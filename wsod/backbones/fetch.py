"""Resolution of a backbone's name to its weights: a timm model, or an encoder directory."""

import timm
from upath import UPath

from wsod.backbones.backbone import create_network, extract_fc_weights, get_model_family
from wsod.backbones.weights import BackboneFile, serialize_backbone, serialize_tensors
from wsod.errors import WsodError
from wsod.storage import compute_hash, read_json, resolve_path, write_atomic, write_json

ENCODER_FORMAT = 1  # of encoder.json


def fetch_backbone(name: str, pretrained: bool, cache_directory: UPath) -> BackboneFile:
    """Return the backbone ``name``. A timm model is cached, so only one process downloads it."""
    name = name.removeprefix("timm/")
    if "/" in name or (not timm.is_model(name) and resolve_path(name).exists()):
        return open_encoder(resolve_path(name))
    path = cache_directory / "trunks" / compute_hash(name, pretrained) / "trunk.safetensors"
    metadata_path = path.with_name("receipt.json")
    if not (metadata_path.exists() and path.exists()):
        network = create_network(name, pretrained)
        content, metadata = serialize_backbone(network, name)
        write_atomic(path, content)
        if get_model_family(name) == "vgg":
            content = serialize_tensors(extract_fc_weights(network))
            write_atomic(BackboneFile(path, **metadata).classifier_path, content)
        write_json(metadata_path, {"format": 1, "trunk": metadata})
    return BackboneFile(path, **read_json(metadata_path, 1)["trunk"])


def open_encoder(directory: UPath) -> BackboneFile:
    """Return the backbone of an encoder directory, or of the run directory that contains one."""
    for path in directory / "encoder/encoder.json", directory / "encoder.json":
        if path.exists():
            metadata = read_json(path, ENCODER_FORMAT)["trunk"]
            return BackboneFile(path.with_name("trunk.safetensors"), **metadata)
    raise WsodError(f"{directory} is not an encoder from wsod pretrain: it has no encoder.json")
