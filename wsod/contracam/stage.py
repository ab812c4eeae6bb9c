"""The stage that stores ContraCAM's maps, boxes and backgrounds. It reads no tags."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

import numpy as np
import torch
from upath import UPath

from wsod.backbones.encoder import group_by_shape
from wsod.backbones.grids import reshape_to_grid, resize_image
from wsod.backbones.weights import BackboneFile, read_tensors, serialize_tensors
from wsod.config.settings import ContraCamSettings
from wsod.contracam.localizer import Localizer
from wsod.contracam.maps import ContraCamBatch
from wsod.contracam.objects import OBJECT_ARRAYS, build_object_row
from wsod.data.store import Store
from wsod.errors import WsodError
from wsod.progress import show_progress
from wsod.stages.base import BlockStage
from wsod.stages.context import StageContext
from wsod.stages.image_set import ImageSet
from wsod.stages.tokens import TokenSet
from wsod.storage import compute_hash, write_atomic
from wsod.structures.tensors import move_to_device

BANK_FILE = "bank.safetensors"


@dataclass(frozen=True)
class FindObjects(BlockStage):
    name = "objects"
    array_specs = OBJECT_ARRAYS
    images: ImageSet
    tokens: TokenSet
    settings: ContraCamSettings
    bank_indices: list[int]

    @property
    def row_count(self) -> int:
        return len(self.images)

    @cached_property
    def localizer(self) -> Localizer:
        return Localizer(self.tokens.config.backbone, self.settings, self.tokens.config.precision)

    def create_batches(self, indices: Sequence[int]) -> Iterator[tuple[np.ndarray, ContraCamBatch]]:
        """Yield (offsets in ``indices``, batch) for the images of each grid size."""
        backbone, device = self.tokens.config.backbone, self.localizer.device
        pixels, sizes = zip(*self.images.load_images(indices), strict=True)
        tokens = self.tokens.read_rows("tokens", indices)
        image_ids = np.array([int(self.images.digests[index][:15], 16) for index in indices])
        for grid_size, offsets in group_by_shape(
            sizes, self.settings.cells, backbone.width, device
        ):
            arrays = (
                np.stack([resize_image(pixels[i], grid_size * backbone.stride) for i in offsets]),
                np.stack([reshape_to_grid(tokens[i], sizes[i]) for i in offsets]),
                image_ids[offsets],
            )
            rgb, features, ids = (torch.as_tensor(array, device=device) for array in arrays)
            yield offsets, ContraCamBatch(rgb, features.float(), ids, self.localizer.projector)

    def initialize_store(self, store: Store) -> None:
        if (store.directory / BANK_FILE).exists():
            return
        with show_progress("bank", len(self.bank_indices)) as advance:
            chunks = batched(self.bank_indices, 32, strict=False)
            batches = [batch for chunk in chunks for _, batch in self.create_batches(chunk)]
            state = self.localizer.fit_state(batches)
            write_atomic(store.directory / BANK_FILE, serialize_tensors(state))
            advance(len(self.bank_indices))

    def process_block(self, store: Store, block: range) -> None:
        state = move_to_device(read_tensors(store.directory / BANK_FILE), self.localizer.device)
        rows = {}
        for offsets, batch in self.create_batches(block):
            maps = self.localizer.compute_maps(batch, state).cpu().numpy()
            pixels = batch.pixels.cpu().numpy()
            for offset, rgb, heatmaps in zip(offsets, pixels, maps, strict=True):
                rows[offset] = build_object_row(rgb, heatmaps, self.settings.threshold)
        arrays = {name: np.stack([rows[i][name] for i in sorted(rows)]) for name in OBJECT_ARRAYS}
        store.write_block(block, **arrays)


def find_objects(
    context: StageContext,
    encoder: BackboneFile | None = None,
    bank_candidates: Sequence[int] | None = None,
    directory: UPath | None = None,
) -> Store:
    """Localize the objects of the context's images, by default with ``contracam.encoder``.

    The negatives are a seeded sample of distinct images that does not depend on names or order.
    """
    images, settings = context.images, context.settings.contracam
    distinct = {images.digests[index]: index for index in bank_candidates or range(len(images))}
    if len(distinct) < 2:
        raise WsodError(
            "ContraCAM contrasts an image with others, so it needs two different images"
        )
    sample = sorted(distinct, key=lambda digest: compute_hash(context.settings.seed, digest))
    stage = FindObjects(
        images=images,
        tokens=context.encode_images(
            encoder or context.fetch_backbone(settings.encoder), settings.cells
        ),
        settings=settings,
        bank_indices=[distinct[digest] for digest in sample[: settings.bank]],
    )
    return context.run_block_stage(stage, "objects", directory)
