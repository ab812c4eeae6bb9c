"""Stages and training on the actors and workers of a private Ray."""

import os
from contextlib import ExitStack

import pytest
import torch
from command_helpers import FIRST_IMAGE, get_logged_steps, get_modification_times
from conftest import DENSE_SETTINGS, WSTDN_SETTINGS, long_test
from safetensors.torch import load_file

import wsod
from wsod.runtime.executor import RayExecutor

pytestmark = pytest.mark.usefixtures("ray")
PAPER_SETTINGS = WSTDN_SETTINGS | {
    "trunk.name": "test_resnet",
    "trunk.scales": [64, 96],
    "head.encoder_width": 16,
    "train.proposals": 24,
    "train.batch": 3,
    "train.steps": 4,
    "train.lr": 0.05,
}


def run_in_process(scenes, out, **options):
    """Train in this process. The other stages still run on actors."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("wsod.runtime.executor.RayExecutor.allocate_workers", lambda *_: None)
        return wsod.run(scenes, out, **options)


@pytest.mark.parametrize("workers", [2, *(pytest.param(n, marks=long_test) for n in (3, 8))])
def test_worker_count_does_not_change_the_model(scenes, cache_directory, tmp_path, workers):
    control = run_in_process(scenes, tmp_path / "control", settings=DENSE_SETTINGS, score=False)
    cached_files = get_modification_times(cache_directory / "shards", cache_directory / "tokens")
    run = wsod.run(scenes, tmp_path / "run", settings=DENSE_SETTINGS, workers=workers, score=False)
    expected, actual = (r.detector.predict(scenes / FIRST_IMAGE, 0) for r in (control, run))
    assert actual.scores[:5] == pytest.approx(expected.scores[:5], abs=2e-3)
    assert (
        get_modification_times(cache_directory / "shards", cache_directory / "tokens")
        == cached_files
    )
    [run_id_file] = run.out.glob("checkpoints/*.mlflow")
    assert get_logged_steps(run_id_file.read_text(), "loss/total") == [10, 20]


def test_paper_recipe_trains_and_predicts(scenes, tmp_path):
    run = run_in_process(scenes, tmp_path, recipe="paper", settings=PAPER_SETTINGS)
    assert run.metrics["map_50"] is not None
    assert len(run.detector.predict(scenes / FIRST_IMAGE, 0)) > 0


def test_fine_tuning_does_not_depend_on_the_worker_count(scenes, tmp_path):
    """Without refinement, whose seeds rounding can change: an untrained head's scores are tied."""
    settings = PAPER_SETTINGS | {"refine.stages": 0, "refine.regression": "none"}
    options = {"recipe": "paper", "settings": settings, "score": False}
    control = run_in_process(scenes, tmp_path / "control", **options)
    run = wsod.run(scenes, tmp_path / "run", workers=2, **options)
    for name in ("head", "trunk"):
        expected, actual = (load_file(r.out / f"model/{name}.safetensors") for r in (control, run))
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_error_in_a_worker_reaches_the_user(scenes, tmp_path):
    diverging = {"train.lr": 1e30, "train.clip": None, "train.optimizer": "sgd"}
    with pytest.raises(wsod.WsodError, match="diverged by step 10"):
        wsod.run(scenes, tmp_path, settings=DENSE_SETTINGS | diverging, workers=1)
    assert not (tmp_path / "model").exists()


def test_blocks_of_a_dead_actor_are_retried_a_limited_number_of_times(tmp_path):
    def exit_once(block):
        if block == 2 and not (marker := tmp_path / "exited").exists():
            marker.touch()
            os._exit(1)
        return block**2

    with ExitStack() as stack:
        executor = RayExecutor(stack, address=None, workers=None)
        results = executor.run_blocks("squares", exit_once, range(5), gpu=False)
        assert sorted(results) == [(block, block**2) for block in range(5)]
        assert (tmp_path / "exited").exists()
        with pytest.raises(wsod.WsodError, match="keeps losing its actors"):
            list(executor.run_blocks("exits", os._exit, [1], gpu=False))
