"""Which training jobs get Ray's workers."""

from contextlib import ExitStack, nullcontext

import pytest
from conftest import DENSE_SETTINGS

import wsod
from wsod.runtime.executor import RayExecutor
from wsod.stages.executor import LocalExecutor


@pytest.fixture(autouse=True)
def unreachable_ray(monkeypatch):
    def refuse_connection(address):
        raise ConnectionError

    monkeypatch.setattr("wsod.runtime.executor.connect_ray", refuse_connection)
    monkeypatch.setattr(RayExecutor, "run_blocks", LocalExecutor.run_blocks)


@pytest.mark.parametrize(
    ("overrides", "workers", "uses_workers"),
    [
        ({}, None, False),
        ({}, 2, True),
        ({"retrain.layers": 1}, None, True),
        ({"train.steps": 8000}, None, True),
    ],
)
def test_only_a_short_job_with_no_worker_count_trains_in_process(
    scenes, tmp_path, overrides, workers, uses_workers
):
    settings = DENSE_SETTINGS | {"retrain.rounds": 1} | overrides
    with pytest.raises(ConnectionError) if uses_workers else nullcontext():
        wsod.run(scenes, tmp_path, settings=settings, workers=workers, score=False)
    assert (tmp_path / "model").exists() != uses_workers


def test_short_job_uses_the_workers_of_an_external_cluster():
    executor = RayExecutor(ExitStack(), "127.0.0.1:6379", workers=None)
    with pytest.raises(ConnectionError):
        executor.allocate_workers(max_workers=4, is_short=True)
