"""The stage that localizes objects, and the pretraining job, in this process."""

import numpy as np
import pytest
import torch
from architecture_helpers import create_context
from conftest import CONTRACAM_SETTINGS
from upath import UPath

from wsod.contracam.pretraining import PretrainingJob
from wsod.contracam.stage import find_objects
from wsod.errors import WsodError

SETTINGS = CONTRACAM_SETTINGS | {
    "pretrain.trunk": "test_resnet",
    "pretrain.epochs": 2,
    "pretrain.batch": 8,
    "pretrain.side": 32,
}


def test_order_of_the_bank_candidates_does_not_change_the_maps(scenes, tmp_path):
    context = create_context(scenes, tmp_path, SETTINGS)
    indices = list(range(len(context.images)))
    maps = find_objects(context).read_rows("maps", indices)
    reversed_store = find_objects(context, bank_candidates=indices[::-1], directory=UPath(tmp_path))
    assert np.array_equal(reversed_store.read_rows("maps", indices), maps)
    assert len(np.unique(maps, axis=0)) == len(indices)


def test_bank_of_one_image_is_refused(scenes, tmp_path):
    with pytest.raises(WsodError, match="two different images"):
        find_objects(create_context(scenes, tmp_path, SETTINGS), bank_candidates=[3, 3])


def test_mixup_changes_the_first_views_and_ranks_split_a_batch(scenes, tmp_path):
    def create_job(mixup):
        context = create_context(scenes, tmp_path, SETTINGS | {"pretrain.mixup": mixup})
        return PretrainingJob.from_settings(context.images, find_objects(context), context.settings)

    job = create_job(1)
    first_views, second_views, _ = job.load_batch(1)
    assert not torch.equal(first_views, create_job(0).load_batch(1)[0])
    torch.testing.assert_close(
        job.load_batch(1, 1, 2)[:2], (first_views[1::2], second_views[1::2]), rtol=0, atol=0
    )


def test_paused_pretraining_ends_with_the_same_weights(scenes, tmp_path):
    states = []
    for name, stop_steps in ("uninterrupted", [None]), ("paused", [2, None]):
        context = create_context(scenes, tmp_path / name, SETTINGS)
        job = PretrainingJob.from_settings(context.images, None, context.settings)
        states.append([context.run_training(job, stop_step=step) for step in stop_steps][-1].model)
    torch.testing.assert_close(*states, rtol=0, atol=0)
