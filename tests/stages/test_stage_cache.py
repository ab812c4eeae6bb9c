"""The stages up to the dense detector's checkpoint, when their inputs or their files change."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import DENSE_SETTINGS, WSTDN_SETTINGS
from PIL import Image
from stage_helpers import create_context, get_modification_times

from wsod import WsodError
from wsod.data.layouts import read_dataset
from wsod.stages import sharding
from wsod.workflows.training import plan_training

SETTINGS = DENSE_SETTINGS | {"retrain.rounds": 1, "train.steps": 2, "trunk.cells": 16}


def train_detector(data, cache_directory):
    context, job = plan_training(create_context(data, SETTINGS, cache_directory=cache_directory))
    context.run_training(job)
    return job


@pytest.fixture(scope="module")
def job(scenes, cache_directory):
    return train_detector(scenes, cache_directory)


@pytest.fixture
def cache_copy(job, cache_directory, tmp_path):
    return shutil.copytree(cache_directory, tmp_path / "cache")


@pytest.fixture
def data_copy(scenes, tmp_path):
    return shutil.copytree(scenes, tmp_path / "data")


def test_moved_cache_and_data_recompute_nothing(job, data_copy, cache_copy):
    files = get_modification_times(cache_copy)
    assert train_detector(data_copy, cache_copy).key == job.key
    assert get_modification_times(cache_copy) == files


@pytest.mark.parametrize("change", ["tag", "image"])
def test_changed_tag_or_image_never_meets_a_stale_result(job, data_copy, cache_copy, change):
    files = get_modification_times(cache_copy)
    if change == "tag":
        path = data_copy / "Annotations/generated-00000.xml"
        absent = min(set(job.images.classes) - set(read_dataset(data_copy).images[0].tags))
        path.write_text(re.sub("<name>[a-z]+", f"<name>{absent}", path.read_text()))
    else:
        Image.new("RGB", (320, 240)).save(data_copy / "JPEGImages/generated-00000.jpg")
    train_detector(data_copy, cache_copy)
    written = [
        path.relative_to(cache_copy)
        for path, _ in get_modification_times(cache_copy).items() - files.items()
    ]
    expected = {"shards", "cams", "regions", "cam-labels", "collages", "checkpoints"}
    assert {path.parts[0] for path in written} == expected | (
        {"tokens"} if change == "image" else set()
    )
    assert sum(path.suffix == ".tar" for path in written) == 1


@pytest.mark.parametrize("length", [0, 150])
@pytest.mark.parametrize(
    ("pattern", "dependents"),
    [
        ("cams/*", ["regions", "cam-labels"]),
        ("regions/*/boxes/0.npz", ["cam-labels"]),
        ("cam-labels/*", []),
        ("collages/*/boxes/0.npz", ["checkpoints"]),
        ("checkpoints/*.safetensors", []),
        ("shards/*.tar", []),
    ],
)
def test_damaged_file_gives_a_message_that_says_what_to_delete(
    scenes, job, cache_copy, pattern, dependents, length
):
    path = next(cache_copy.glob(pattern))
    path.write_bytes(path.read_bytes()[:length])
    for name in dependents:  # or nothing would read the file
        shutil.rmtree(cache_copy / name)
    with pytest.raises(WsodError, match=f"{path.name}.*delete") as raised:
        train_detector(scenes, cache_copy)
    if length:
        target = re.search(r"delete (\S+) and run again", str(raised.value))[1]
        target = path if target == "it" else Path(target)
        shutil.rmtree(target) if target.is_dir() else target.unlink()
        assert train_detector(scenes, cache_copy).key == job.key


def test_image_that_changes_during_sharding_is_named_and_other_shards_are_kept(
    data_copy, tmp_path, monkeypatch
):
    def create_shards():
        overrides = WSTDN_SETTINGS | {"proposals.limit": 1}
        return create_context(data_copy, overrides, cache_directory=tmp_path)

    read_bytes = sharding.read_bytes
    with monkeypatch.context() as patch:
        patch.setattr(
            sharding, "read_bytes", lambda url: b"" if "00009" in url else read_bytes(url)
        )
        with pytest.raises(WsodError, match=r"generated-00009.jpg changed while it was being read"):
            create_shards()
    files = get_modification_times(tmp_path / "shards")
    assert len(files) == 4  # two of the three shards, and their receipts
    assert len(create_shards().images) == 17
    assert files.items() < get_modification_times(tmp_path / "shards").items()


def test_imported_proposals_reach_the_shards(scenes, tmp_path):
    boxes = {f"generated-{index:05}": np.array([[1, 1, 240, 160 + index]]) for index in range(23)}
    np.savez(tmp_path / "boxes.npz", **boxes)
    overrides = {"proposals.files": [str(tmp_path / "boxes.npz")], "proposals.convention": "yxyx1"}
    context = create_context(
        scenes, WSTDN_SETTINGS | overrides, cache_directory=tmp_path, rows=[20]
    )
    assert context.images.read_proposals(0).tolist() == [[0, 0, 180 / 320, 1]]
