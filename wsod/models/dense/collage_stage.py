"""The stage that stores collages as a frozen backbone's tokens."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from wsod.backbones.encoder import TokenEncoder
from wsod.data.store import Store
from wsod.models.dense.collages import ASPECT_RATIO, MAX_TILES, Collage, CollageComposer
from wsod.stages.base import ArraySpecs, BlockStage, write_box_tables
from wsod.stages.tokens import TokenConfig


@dataclass(frozen=True)
class EncodeCollages(BlockStage):
    """Its store has the token arrays, the fields of ``Collage``, and the pasted boxes as tables."""

    name = "collages"
    composer: CollageComposer
    config: TokenConfig
    collage_count: int

    @property
    def row_count(self) -> int:
        return self.collage_count

    @property
    def array_specs(self) -> ArraySpecs:
        patch_shape = (int(self.composer.grid_size.prod()),)
        return self.config.array_specs | {
            "tile_frames": ((MAX_TILES, 4), "float64"),
            "tile_images": ((MAX_TILES,), "int32"),
            "patch_owner_ids": (patch_shape, "int32"),
            "patch_confidences": (patch_shape, "float16"),
        }

    @cached_property
    def encoder(self) -> TokenEncoder:
        return self.config.build_encoder()

    def process_block(self, store: Store, block: range) -> None:
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            pixels, pasted, collages = zip(
                *threads.map(self.composer.compose_collage, block), strict=True
            )
        tokens = self.encoder(pixels, [ASPECT_RATIO] * len(block))
        write_box_tables(store, block, pasted)
        store.write_block(
            block,
            **Collage._make(map(np.stack, zip(*collages, strict=True)))._asdict(),
            **{name: tokens[name].cpu().numpy() for name in self.config.array_specs},
        )
