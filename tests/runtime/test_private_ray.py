"""The private Ray instance: its temporary directory, and the lifetime of its processes."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ACTOR_SCRIPT = """
import os, subprocess, sys, time
import ray
from wsod.runtime.cluster import SCRATCH_VARIABLE, connect_ray

SLEEP_COMMAND = [sys.executable, "-c", "import time; time.sleep(600)"]

@ray.remote
class Actor:
    def start_child(self):
        subprocess.Popen(SLEEP_COMMAND, start_new_session=True)

with connect_ray():
    actor = Actor.remote()
    ray.get(actor.start_child.remote())
    print(os.environ[SCRATCH_VARIABLE], subprocess.Popen(SLEEP_COMMAND).pid, flush=True)
    time.sleep(600)
"""
TRAINING_SCRIPT = """
import os, sys
from upath import UPath
from wsod.runtime.capacity import allocate_resources
from wsod.runtime.cluster import SCRATCH_VARIABLE, connect_ray
from wsod.runtime.workers import run_workers

directory = UPath(sys.argv[1])

def train(device):
    import torch
    import torch.distributed as dist

    loader = torch.utils.data.DataLoader(range(4), num_workers=1)  # the default start method
    total = sum(loader)
    dist.all_reduce(total)
    (directory / f"rank-{dist.get_rank()}").write_text(str(total.item()))

with connect_ray():
    run_workers(allocate_resources(2), train, directory, lambda: None)
    print(os.environ[SCRATCH_VARIABLE])
"""


@pytest.fixture
def environment(tmp_path):
    """An environment with a 200-character TMPDIR, which blocks traffic beyond loopback."""
    guard_log = tmp_path / "guard.log"
    guard_log.touch()
    directory = Path(f"{tmp_path}/tmp [1] ".ljust(200, "x"))
    directory.mkdir()
    yield {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "TMPDIR": str(directory),
        "PYTHONPATH": str(Path(__file__).parents[1] / "guard"),
        "GUARD_LOG": str(guard_log),
    }
    assert guard_log.read_text() == ""


def list_running(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def test_sigkill_of_the_owner_leaves_no_ray_process_or_scratch_directory(environment):
    command = [sys.executable, "-c", ACTOR_SCRIPT]
    descendants = []
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE) as owner:
        try:
            scratch_directory, unrelated_pid = owner.stdout.readline().decode().split()
            descendants = owner.children(recursive=True)
            names = {process.name() for process in descendants}
            assert {"raylet", "gcs_server", "ray::Actor"} <= names
            assert Path(scratch_directory).is_dir()
            owner.kill()
            deadline = time.monotonic() + 10
            while len(list_running(descendants)) > 1 and time.monotonic() < deadline:
                time.sleep(0.05)
            assert list_running(descendants) == [psutil.Process(int(unrelated_pid))]
            assert not Path(scratch_directory).exists()
        finally:
            for process in list_running([owner, *descendants]):
                process.kill()


@pytest.mark.skipif("WSOD_LONG_TESTS" not in os.environ, reason="starts Ray Train")
def test_workers_and_data_loaders_run_with_a_long_tmpdir(environment, tmp_path):
    command = [sys.executable, "-c", TRAINING_SCRIPT, tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [(tmp_path / f"rank-{rank}").read_text() for rank in range(2)] == ["12", "12"]
    scratch_directory = Path(result.stdout.strip())
    assert scratch_directory.name.startswith("wsod-")
    assert not scratch_directory.exists()
