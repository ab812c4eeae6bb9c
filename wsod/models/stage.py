"""The stage that stores a model's detections in each image. The model is never given tags."""

from collections.abc import Iterable, Iterator
from copy import replace
from dataclasses import dataclass
from functools import cached_property, partial

from wsod.backbones.precision import get_default_device
from wsod.data.store import Store
from wsod.models.architecture import load_architecture
from wsod.models.predictor import ImageInput, Predictor
from wsod.models.stored_model import StoredModel
from wsod.stages.base import BlockStage, write_box_tables
from wsod.stages.context import StageContext
from wsod.stages.image_set import ImageSet
from wsod.stages.tokens import TokenSet


@dataclass(frozen=True)
class DetectObjects(BlockStage):
    name = "detections"
    model: StoredModel
    images: ImageSet
    tokens: TokenSet | None

    @classmethod
    def from_context(cls, context: StageContext, model: StoredModel) -> DetectObjects:
        tokens = None
        if load_architecture(model.settings).predicts_from_cached_tokens(model.settings):
            tokens = context.encode_images(model.backbone, model.settings.trunk.cells)
        # Label sources do not affect prediction, and wsod eval leaves them out.
        settings = replace(model.settings, precision=context.resolve_precision(), label_sources=())
        return cls(replace(model, settings=settings), context.images, tokens)

    @property
    def row_count(self) -> int:
        return len(self.images)

    @cached_property
    def predictor(self) -> Predictor:
        architecture = load_architecture(self.model.settings)
        return architecture.load_predictor(self.model, get_default_device())

    def create_inputs(self, indices: Iterable[int]) -> Iterator[ImageInput]:
        uses_proposals = load_architecture(self.model.settings).uses_proposals
        for index in indices:
            yield ImageInput(
                decode_image=partial(self.images.load_image, index),
                read_cached_tokens=self.tokens.locations[index].read_array if self.tokens else None,
                known_size=self.images.get_size(index),
                proposals=self.images.read_proposals(index) if uses_proposals else None,
            )

    def process_block(self, store: Store, block: range) -> None:
        scored = self.predictor.score_images(self.create_inputs(block))
        tables = [self.predictor.select_detections(candidates) for _, candidates in scored]
        write_box_tables(store, block, tables)
        store.write_block(block)


def detect_objects(context: StageContext, model: StoredModel) -> Store:
    """Return a store with a ``ScoredBoxes`` table for each of the context's images."""
    return context.run_block_stage(DetectObjects.from_context(context, model), "evaluate")
