"""The training job of a detector, and how its checkpoint becomes a stored model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from wsod.backbones.weights import BackboneFile, select_prefix, serialize_tensors
from wsod.config.settings import TrainSettings
from wsod.models.stored_model import BACKBONE_FILE, HEAD_FILE, METADATA_FILE, StoredModel
from wsod.stages.context import StageContext
from wsod.stages.image_set import ImageSet
from wsod.storage import compute_hash, read_bytes
from wsod.training.job import TrainingJob
from wsod.training.trainer import OptimizerConfig


@dataclass(frozen=True)
class DetectorJob(TrainingJob, ABC):
    """Its network has a ``head`` and, unless it reads cached tokens, a backbone named ``trunk``."""

    images: ImageSet
    backbone: BackboneFile
    train: TrainSettings  # with ``steps`` resolved

    @property
    def optimizer_config(self) -> OptimizerConfig:
        return OptimizerConfig.from_settings(self.train, self.train.steps or 0)

    @property
    def max_workers(self) -> int:
        return self.train.batch

    @property
    @abstractmethod
    def relative_cost(self) -> int:
        """Roughly proportional to the training time."""

    def save_model(
        self, context: StageContext, state: Mapping[str, Tensor], name: str, standalone: bool = True
    ) -> StoredModel:
        """Write the network's ``state`` as the directory ``name`` in the context's outputs.

        Unless ``standalone``, it refers to the cached backbone and only the result can open it.
        """
        directory, backbone = context.outputs.directory / name, self.backbone
        files = {HEAD_FILE: serialize_tensors(select_prefix(state, "head."))}
        if backbone_state := select_prefix(state, "trunk."):
            files[BACKBONE_FILE] = serialize_tensors(backbone_state)
        elif standalone:
            files[BACKBONE_FILE] = read_bytes(str(backbone.path))
        if content := files.get(BACKBONE_FILE):
            path = directory / BACKBONE_FILE
            backbone = backbone._replace(path=path, digest=compute_hash(content))
        model = StoredModel(
            classes=self.images.classes,
            settings=context.settings,
            backbone=backbone,
            head_digest=compute_hash(files[HEAD_FILE]),
            directory=directory,
        )
        if standalone:
            files[METADATA_FILE] = model.serialize_metadata()
        context.outputs.write_files({f"{name}/{file}": content for file, content in files.items()})
        return model
