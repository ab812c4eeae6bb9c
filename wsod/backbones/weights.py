"""Weights as safetensors files. Nothing is ever unpickled."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor
from upath import UPath

from wsod.backbones.backbone import VIT_FAMILIES, Backbone, create_network, get_model_family
from wsod.errors import WsodError
from wsod.storage import compute_hash, read_bytes


def serialize_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({k: v.detach().cpu().contiguous() for k, v in tensors.items()})


def select_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose keys start with ``prefix``, with the prefix removed."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def read_tensors(path: UPath, expected_digest: str | None = None) -> dict[str, Tensor]:
    content = read_bytes(str(path))
    if expected_digest and compute_hash(content) != expected_digest:
        raise WsodError(f"{path} is damaged, or from another model: its checksum differs")
    try:
        return safetensors.torch.load(content)
    except SafetensorError as error:
        raise WsodError(f"{path} is damaged ({error}): delete it and run again") from error


def serialize_backbone(network: Any, name: str) -> tuple[bytes, dict[str, Any]]:
    """Return the content and the metadata of a ``BackboneFile`` for the timm ``network``."""
    backbone = Backbone(network)
    content = serialize_tensors(backbone.state_dict())
    return content, {
        "name": name,
        "digest": compute_hash(content),
        "width": backbone.width,
        "stride": backbone.stride,
    }


class BackboneFile(NamedTuple):
    """A reference to a backbone's weights, which is cheap to send to another process."""

    path: UPath
    name: str  # the timm model name
    digest: str
    width: int  # feature channels
    stride: int  # pixels per patch side

    def load_network(self) -> Backbone:
        backbone = Backbone(create_network(self.name))
        backbone.load_state_dict(read_tensors(self.path, self.digest))
        return backbone

    @property
    def token_arrays(self) -> tuple[str, ...]:
        """The names of an image's token arrays, in the order that the dense head concatenates."""
        return ("tokens", "earlier") if get_model_family(self.name) in VIT_FAMILIES else ("tokens",)

    @property
    def metadata(self) -> dict[str, Any]:
        """Every field but ``path``, for a JSON file in the same directory."""
        return {name: value for name, value in self._asdict().items() if name != "path"}

    @property
    def classifier_path(self) -> UPath:
        """The file of a cached VGG's fc6 and fc7. Other backbones have none."""
        return self.path.with_name("classifier.safetensors")
