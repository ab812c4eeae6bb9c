"""The token cache. An image is encoded once, whichever data sets and splits it appears in.

Each store lists the content hashes of its images, by which later runs find their rows.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from upath import UPath

from wsod.backbones.encoder import TokenEncoder
from wsod.backbones.precision import get_default_device
from wsod.backbones.weights import BackboneFile
from wsod.config.settings import Precision
from wsod.data.store import Store
from wsod.errors import WsodError
from wsod.stages.base import ArraySpecs, BlockStage
from wsod.stages.image_set import ImageSet
from wsod.storage import map_concurrently, read_json, write_json
from wsod.storage.stage import Stage, exclude_from_key


class TokenLocation(NamedTuple):
    store: Store
    row: int

    def read_array(self, name: str) -> np.ndarray:
        return self.store.read_row(name, self.row)


@dataclass(frozen=True)
class TokenConfig(Stage):
    """All that decides an image's tokens, besides its pixels."""

    name = "tokens"
    backbone: BackboneFile
    patch_count: int
    precision: Precision  # resolved, since "auto" means different tokens on different hardware

    def build_encoder(self) -> TokenEncoder:
        backbone = self.backbone.load_network()
        return TokenEncoder(backbone, self.patch_count, self.precision, get_default_device())

    @property
    def array_specs(self) -> ArraySpecs:
        shape = self.patch_count, self.backbone.width
        return dict.fromkeys(self.backbone.token_arrays, (shape, "float16"))

    @property
    def listing_name(self) -> str:
        return f"images-{self.key}.json"

    def find_cached(self, cache_directory: UPath) -> dict[str, TokenLocation]:
        """Return the location of every encoded image, by its content hash."""
        directory = cache_directory / self.name
        paths = sorted(directory.iterdir()) if directory.exists() else []
        listings = map_concurrently(self._list_encoded_images, map(Store, paths), directory)
        return dict(chain.from_iterable(listings))

    def _list_encoded_images(self, store: Store) -> list[tuple[str, TokenLocation]]:
        try:
            digests = read_json(store.directory / self.listing_name, 1)["images"]
            blocks = set(store.list_blocks()).difference(store.list_unfinished_blocks())
        except WsodError:  # it has another config's tokens, or is damaged
            return []
        return [(digests[row], TokenLocation(store, row)) for row in chain(*blocks)]


@dataclass(frozen=True)
class TokenSet:
    """The tokens of an ``ImageSet``, in its order. They may lie in several stores."""

    config: TokenConfig
    digests: list[str]
    locations: list[TokenLocation] = exclude_from_key()

    def read_row(self, name: str, index: int) -> np.ndarray:
        return self.locations[index].read_array(name)

    def read_rows(self, name: str, indices: Iterable[int]) -> np.ndarray:
        directory = self.locations[0].store.directory
        return np.stack(map_concurrently(lambda i: self.read_row(name, i), indices, directory))


@dataclass(frozen=True)
class EncodeImages(BlockStage):
    name = "tokens"
    config: TokenConfig
    digests: list[str]
    images: ImageSet = exclude_from_key()
    indices: Sequence[int] = exclude_from_key()  # in ``images``, of those with ``digests``

    @property
    def row_count(self) -> int:
        return len(self.digests)

    @property
    def array_specs(self) -> ArraySpecs:
        return self.config.array_specs | {"summary": ((2 * self.config.backbone.width,), "float32")}

    @cached_property
    def encoder(self) -> TokenEncoder:
        return self.config.build_encoder()

    def initialize_store(self, store: Store) -> None:
        write_json(
            store.directory / self.config.listing_name, {"format": 1, "images": self.digests}
        )

    def process_block(self, store: Store, block: range) -> None:
        pixels, sizes = zip(*self.images.load_images(self.indices[i] for i in block), strict=True)
        arrays = self.encoder(pixels, sizes)
        store.write_block(block, **{name: array.cpu().numpy() for name, array in arrays.items()})
