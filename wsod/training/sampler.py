"""Which samples each step takes. It depends on the seed alone, never on the number of workers."""

import math
from functools import lru_cache

import numpy as np

GROUPING_WINDOW = 32  # batches within which images are grouped by orientation


class BatchSampler:
    """Cuts consecutive shuffled epochs into batches, ignoring the epochs' boundaries."""

    def __init__(
        self, sample_count: int, batch_size: int, seed: int, is_portrait: np.ndarray | None = None
    ) -> None:
        """With ``is_portrait``, images of one orientation share a batch, which saves padding."""
        self.sample_count, self.batch_size = sample_count, batch_size
        self.seed, self.is_portrait = seed, is_portrait
        self._get_permutation = lru_cache(2)(self._permute_epoch)

    def _permute_epoch(self, epoch: int) -> np.ndarray:
        order = np.random.default_rng([self.seed, 0, epoch]).permutation(self.sample_count)
        if self.is_portrait is None:
            return order
        window = np.arange(self.sample_count) // (GROUPING_WINDOW * self.batch_size)
        return order[np.lexsort([self.is_portrait[order] ^ (window % 2 == 1), window])]

    def get_indices(self, step: int) -> list[int]:
        return [
            int(self._get_permutation(position // self.sample_count)[position % self.sample_count])
            for position in range(step * self.batch_size, (step + 1) * self.batch_size)
        ]


def split_batch(batch_size: int, rank: int, world_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a rank's slots in the global batch, and their weights in that rank's loss.

    All ranks get equally many. Past the end of the batch, slots repeat with weight zero.
    DDP averages over the ranks, so every sample ends up with weight 1 / batch_size.
    """
    slots = rank + world_size * np.arange(math.ceil(batch_size / world_size))
    return slots % batch_size, np.float32(world_size / batch_size) * (slots < batch_size)
