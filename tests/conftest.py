import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from wsod.data.scenes import write_scenes

os.environ["HF_HUB_OFFLINE"] = "1"  # tests talk only to loopback
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "RAY_ADDRESS"):
    os.environ.pop(name, None)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)  # two test processes share the cores

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parents[1]
WSOD_COMMAND = [sys.executable, "-m", "wsod"]
long_test = pytest.mark.skipif("WSOD_LONG_TESTS" not in os.environ, reason="takes minutes")

# Small, randomly initialized backbones: nothing is downloaded.
RANDOM_WEIGHTS = {"trunk.pretrained": False, "precision": "fp32"}
BACKBONE_SETTINGS = RANDOM_WEIGHTS | {"trunk.name": "test_vit", "trunk.cells": 48}
DENSE_SETTINGS = BACKBONE_SETTINGS | {"retrain.collages": 16, "train.batch": 6, "train.steps": 20}
WSTDN_SETTINGS = BACKBONE_SETTINGS | {
    "architecture": "wstdn",
    "proposals.limit": 150,
    "head.width": 32,
    "train.proposals": 48,
    "train.batch": 5,
    "train.steps": 30,
}
CONTRACAM_SETTINGS = RANDOM_WEIGHTS | {
    "contracam.encoder": "test_vit",
    "contracam.cells": 48,
    "contracam.bank": 8,
}


def format_overrides(overrides):
    return [f"{key}={value}" for key, value in overrides.items()]


def require(is_present, description):
    """Skip the test if something that it needs is absent; in CI, fail."""
    if not is_present:
        (pytest.fail if "WSOD_SHARED" in os.environ else pytest.skip)(f"needs {description}")


@pytest.fixture(scope="module", autouse=True)
def cache_directory(tmp_path_factory):
    """One per file: what another file cached, with other threads, would differ by rounding."""
    os.environ["WSOD_HOME"] = str(directory := tmp_path_factory.mktemp("cache"))
    return directory


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 17, 6)


@pytest.fixture(scope="session")
def shared():
    """Reference data and tools that are not part of the repository."""
    directory = Path(os.environ.get("WSOD_SHARED", ROOT.parent / "shared"))
    require((directory / "data" / "voc-mini").is_dir(), directory)
    return directory


@pytest.fixture(scope="module")
def ray(cache_directory):
    """One private Ray for the tests of a file that run stages from this process."""
    from wsod.runtime.cluster import connect_ray

    with connect_ray():
        yield


@pytest.fixture
def without_ray(monkeypatch):
    """Make the public API run every stage in this process, which saves Ray's start-up."""
    from wsod.runtime.executor import RayExecutor
    from wsod.stages.executor import LocalExecutor

    monkeypatch.setattr(RayExecutor, "run_blocks", LocalExecutor.run_blocks)
    monkeypatch.setattr(RayExecutor, "allocate_workers", lambda *arguments: None)


@pytest.fixture
def guarded(tmp_path):
    """An environment in which no Python process can reach past loopback, or tries to."""
    log = tmp_path / "guard.log"
    log.touch()
    # CI and PYTEST_CURRENT_TEST turn MLflow's telemetry off, which would hide it.
    excluded = "MLFLOW_", "RAY_", "WSOD_EMB", "PYTEST_CURRENT_TEST"
    environment = {k: v for k, v in os.environ.items() if k != "CI" and not k.startswith(excluded)}
    yield environment | {"PYTHONPATH": str(ROOT / "tests" / "guard"), "GUARD_LOG": str(log)}
    assert log.read_text() == ""
