"""A model directory: its metadata, the weights of head and backbone, and its provenance."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import ValidationError
from torch import nn
from upath import UPath

from wsod.backbones.weights import BackboneFile, read_tensors
from wsod.config.recipes import BOXES_SHORTHAND
from wsod.config.settings import Settings
from wsod.data.provenance import TrainingProvenance
from wsod.errors import WsodError
from wsod.storage import Location, read_bytes, read_json, resolve_path

FORMAT = 5
METADATA_FILE, HEAD_FILE, BACKBONE_FILE = "model.json", "head.safetensors", "trunk.safetensors"
PROVENANCE_FILE = "provenance.json"


@dataclass(frozen=True)
class StoredModel:
    classes: list[str]
    settings: Settings
    backbone: BackboneFile
    head_digest: str
    directory: UPath = field(compare=False)
    format: int = FORMAT

    @classmethod
    def from_directory(cls, location: Location) -> Self:
        """Open a model directory, or the run directory that holds one."""
        directory = resolve_path(location)
        if (directory / "model" / METADATA_FILE).exists():
            directory /= "model"
        if not (path := directory / METADATA_FILE).exists():
            raise WsodError(f"{location} is not a model directory: it has no {METADATA_FILE}")
        metadata = read_json(path, FORMAT)
        try:
            return cls(
                classes=metadata["classes"],
                settings=_migrate_settings(metadata["settings"], metadata["format"]),
                backbone=BackboneFile(directory / BACKBONE_FILE, **metadata["trunk"]),
                head_digest=metadata["head"]["digest"],
                directory=directory,
                format=metadata["format"],
            )
        except (KeyError, TypeError, ValidationError) as error:
            raise WsodError(f"{path} is damaged: {error}") from error

    def serialize_metadata(self) -> bytes:
        metadata = {
            "format": FORMAT,
            "classes": self.classes,
            "head": {"digest": self.head_digest},
            "trunk": self.backbone.metadata,
            "settings": self.settings.model_dump(mode="json"),
        }
        return f"{json.dumps(metadata, indent=2)}\n".encode()

    def read_provenance(self) -> TrainingProvenance:
        """Before format 5, only the splits that the settings name are known."""
        if (path := self.directory / PROVENANCE_FILE).exists():
            return TrainingProvenance.from_bytes(read_bytes(str(path)))
        data = self.settings.data
        return TrainingProvenance(train_split=data.train_split, test_split=data.test_split)

    def load_head[Head: nn.Module](self, head: Head) -> Head:
        try:
            head.load_state_dict(read_tensors(self.directory / HEAD_FILE, self.head_digest))
        except RuntimeError as error:
            raise WsodError(f"{self.directory}: {METADATA_FILE} does not match the head") from error
        return head


def _migrate_settings(stored: dict[str, Any], format: int) -> Settings:
    if format == 1:
        stored["retrain"] = {"boxes": "none"}
    if format < 4:
        stored["retrain"]["rounds"] = 1
    if format < 5:
        stored |= BOXES_SHORTHAND[stored["retrain"].pop("boxes")]
    return Settings.model_validate(stored)
