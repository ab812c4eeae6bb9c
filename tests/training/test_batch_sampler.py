from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsod.training.sampler import BatchSampler, split_batch


@given(st.integers(1, 70), st.integers(1, 9), st.booleans())
def test_each_epoch_has_every_sample_once_in_a_new_order(count, batch_size, is_grouped):
    sampler = BatchSampler(count, batch_size, 0, np.arange(count) % 3 == 0 if is_grouped else None)
    indices = [index for step in range(2 * count) for index in sampler.get_indices(step)]
    first, second = indices[:count], indices[count : 2 * count]
    assert sorted(first) == sorted(second) == list(range(count))
    assert first != second or count < 8


def test_images_of_one_orientation_share_a_batch():
    is_portrait = np.arange(256) % 3 == 0
    sampler = BatchSampler(256, 4, 0, is_portrait)
    mixed = [step for step in range(64) if len({*is_portrait[sampler.get_indices(step)]}) > 1]
    assert len(mixed) <= 2  # one per window of 32 batches


@given(st.integers(1, 12), st.integers(1, 8))
def test_ranks_get_equally_many_slots_and_every_sample_the_same_weight(batch_size, world_size):
    parts, totals = [split_batch(batch_size, r, world_size) for r in range(world_size)], Counter()
    for slots, weights in parts:
        for slot, weight in zip(slots, weights, strict=True):
            totals[slot] += weight / world_size
    assert len({len(slots) for slots, _ in parts}) == 1
    assert totals == pytest.approx(dict.fromkeys(range(batch_size), 1 / batch_size))
