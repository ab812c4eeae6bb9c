"""Resource allocation, for hand-written node lists."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from upath import UPath

from wsod.errors import WsodError
from wsod.runtime import capacity
from wsod.runtime.capacity import ResourceAllocation, allocate_resources

GPU_NODE = {"CPU": 16, "GPU": 2}


def set_nodes(monkeypatch, nodes):
    monkeypatch.setattr(capacity, "list_node_resources", lambda: nodes)


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ([{"CPU": 8}], {"gpu": True}, ResourceAllocation(8, 1, 0)),
        ([{"CPU": 8}], {"max_workers": 3}, ResourceAllocation(3, 2, 0)),
        ([{"CPU": 2}], {"workers": 3}, ResourceAllocation(3, 0.66, 0)),
        ([{}, {"CPU": 8}, {"CPU": 2}], {"workers": 2}, ResourceAllocation(2, 4, 0)),
        ([GPU_NODE], {"workers_per_gpu": 4}, ResourceAllocation(16, 1, 0)),
        ([{"CPU": 4}, GPU_NODE], {"gpu": True}, ResourceAllocation(2, 8, 1)),
        ([GPU_NODE], {"gpu": True, "workers_per_gpu": 3}, ResourceAllocation(6, 2, 0.33)),
        (
            [{"CPU": 2, "GPU": 1}],
            {"gpu": True, "workers_per_gpu": 4},
            ResourceAllocation(2, 1, 0.5),
        ),
    ],
)
def test_allocation_divides_the_cluster(monkeypatch, nodes, options, expected):
    set_nodes(monkeypatch, nodes)
    assert allocate_resources(**options) == expected


@given(st.lists(st.integers(1, 32), min_size=1, max_size=4), st.integers(1, 10))
def test_cpu_workers_always_fit_on_the_nodes(node_cpus, workers):
    with pytest.MonkeyPatch.context() as monkeypatch:
        set_nodes(monkeypatch, [{"CPU": cpus} for cpus in node_cpus])
        allocation = allocate_resources(workers)
    assert allocation.workers == workers
    assert sum((cpus + 1e-6) // allocation.cpus for cpus in node_cpus) >= workers


@pytest.mark.parametrize(
    ("nodes", "message"), [([{}], "has 0 CPUs"), ([GPU_NODE], "workers=3: Ray has only 2 GPUs")]
)
def test_unschedulable_request_is_rejected(monkeypatch, nodes, message):
    set_nodes(monkeypatch, nodes)
    with pytest.raises(WsodError, match=message):
        allocate_resources(3, gpu=True)


def test_multi_node_job_requires_shared_storage(monkeypatch, tmp_path):
    set_nodes(monkeypatch, [{"CPU": 1}, {"CPU": 1}])
    with pytest.raises(WsodError, match="5 problems") as raised:
        capacity.check_job_requirements(gpus=2, workers=1, data="/a", output_directory=tmp_path)
    for cause in ("needs 2 GPUs", "DATA", "WSOD_HOME", "--out", "MLFLOW_TRACKING_URI"):
        assert cause in str(raised.value)
    monkeypatch.setenv("WSOD_SHARED_DISK", "1")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:5000")
    assert capacity.find_storage_problems("/a", UPath(tmp_path)) == []
