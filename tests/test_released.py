"""What earlier releases wrote still opens, and gives the same results."""

import json
import shutil
import tarfile

import numpy as np
import pytest
import torch
from conftest import ROOT
from PIL import Image
from safetensors.torch import load_file
from upath import UPath

import wsod
from wsod.backbones.encoder import TokenEncoder
from wsod.backbones.fetch import open_encoder
from wsod.contracam.encoder_directory import read_projector
from wsod.data.shards import Shards
from wsod.data.store import Store
from wsod.models.architecture import load_architecture
from wsod.models.dense.job import DenseJob
from wsod.models.stored_model import StoredModel
from wsod.training.checkpoint import read_checkpoint

# The settings of the runs "dense" and "interrupted" in release-0.5.0.tar.xz.
DENSE_0_5_0 = {
    "trunk.name": "test_vit",
    "trunk.pretrained": False,
    "trunk.cells": 16,
    "precision": "fp32",
    "retrain.rounds": 1,
    "retrain.collages": 8,
    "retrain.batch": 4,
    "retrain.steps": 20,
    "train.checkpoint_seconds": 0,
}


def extract_release(directory, version):
    """Every release used the backbone that only the archive of 0.1.0 contains."""
    for name in dict.fromkeys(["0.1.0", version]):
        with tarfile.open(ROOT / "tests" / "fixtures" / f"release-{name}.tar.xz") as archive:
            archive.extractall(directory, filter="data")
        if name != version:
            shutil.rmtree(directory / "home")
    for pattern in "[dw]*/model", "*/encoder", "home/trunks/*":
        for target in directory.glob(pattern):
            shutil.copy(directory / "run/model/trunk.safetensors", target)
    return UPath(directory)


@pytest.mark.parametrize(
    ("version", "run", "format", "architecture", "min_score"),
    [
        ("0.1.0", "run", 1, "wstdn", 0.3),
        ("0.2.0", "run", 2, "dense", 0.4),
        ("0.4.0", "run", 3, "dense", 0.4),
        ("0.5.0", "dense", 4, "dense", 0.4),
        ("0.5.0", "wstdn", 4, "wstdn", 0.3),
    ],
)
def test_released_model_gives_its_stored_boxes(
    tmp_path, version, run, format, architecture, min_score
):
    directory = extract_release(tmp_path, version)
    model = StoredModel.from_directory(directory / run)
    assert (model.format, model.settings.architecture) == (format, architecture)
    assert load_architecture(model.settings).get_min_score(model.settings) == min_score

    stored = json.loads((directory / run / "detections/test.json").read_text())
    image = stored["images"][0]
    expected = [row for row in stored["annotations"] if row["image_id"] == image["id"]]
    detections = wsod.load(directory / run).predict(directory / "scenes" / image["file_name"], 0)
    assert detections.scores == pytest.approx([row["score"] for row in expected], rel=1e-2)
    names = {category["id"]: category["name"] for category in stored["categories"]}
    for row in expected:  # rounding may reorder boxes whose scores are nearly equal
        x, y, width, height = row["bbox"]
        boxes = detections.boxes[np.array(detections.labels) == names[row["category_id"]]]
        assert np.abs(boxes - [x, y, x + width, y + height]).max(1).min() < 0.1


@pytest.mark.parametrize(("version", "run"), [("0.1.0", "run"), ("0.5.0", "interrupted")])
def test_released_shards_tokens_and_checkpoints_open(tmp_path, version, run):
    directory = extract_release(tmp_path, version)
    [manifest], [tokens] = (
        directory.glob("home/shards/manifest-*.json"),
        directory.glob("home/tokens/*"),
    )
    shards = Shards(manifest)
    assert [shards.load_image(row).size for row in range(6)] == [(320, 240)] * 6
    assert Store(tokens).read_rows("tokens", range(6)).any((1, 2)).all()
    [checkpoint] = directory.glob(f"{run}/checkpoints/*.safetensors")
    assert read_checkpoint(checkpoint).step == 10


@pytest.mark.parametrize("stage", ["mined", "collages"])
def test_box_stores_of_0_2_0_open(tmp_path, stage):
    [path] = extract_release(tmp_path, "0.2.0").glob(f"home/{stage}/*")
    for boxes in Store(path).read_rows("boxes", range(4)):
        x1, y1, x2, y2, weight, _ = boxes[0]
        assert x1 < x2 and y1 < y2 and weight > 0


def test_encoder_of_0_5_0_gives_the_tokens_that_0_5_0_stored(tmp_path):
    directory = extract_release(tmp_path, "0.5.0")
    backbone = open_encoder(directory / "pretrained")
    image = Shards(next(directory.glob("home/shards/manifest-*.json"))).load_image(0)
    arrays = TokenEncoder(backbone.load_network(), 16, "fp32", torch.device("cpu"))(
        [image.rgb], [image.size]
    )
    store = Store(next(directory.glob("home/tokens/*")))
    for name, values in arrays.items():
        np.testing.assert_allclose(values[0], store.read_row(name, 0), atol=5e-3)
    assert read_projector(backbone)(torch.ones(2, backbone.width)).shape == (2, 128)


@pytest.fixture
def interrupted_run(tmp_path, monkeypatch, without_ray):
    """The cache, the data and a run of 0.5.0 that has completed 10 of its 20 steps."""
    monkeypatch.setenv("WSOD_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return extract_release(tmp_path, "0.5.0") / "interrupted"


@pytest.fixture
def trained_steps(monkeypatch):
    steps, load_batch = [], DenseJob.load_batch

    def record_step(job, step, *args, **kwargs):
        steps.append(step)
        return load_batch(job, step, *args, **kwargs)

    monkeypatch.setattr(DenseJob, "load_batch", record_step)
    return steps


def test_checkpoint_of_0_5_0_resumes_and_ends_at_the_same_weights(interrupted_run, trained_steps):
    wsod.run("scenes", interrupted_run, settings=DENSE_0_5_0, score=False)
    assert trained_steps == list(range(10, 20))
    torch.testing.assert_close(
        load_file(interrupted_run / "model/head.safetensors"),
        load_file("dense/model/head.safetensors"),
        atol=2e-4,
        rtol=0,
    )


@pytest.mark.parametrize("change", ["setting", "image"])
def test_checkpoint_of_0_5_0_is_not_resumed_after_a_change(interrupted_run, trained_steps, change):
    [checkpoint] = interrupted_run.glob("checkpoints/*.safetensors")
    if change == "image":
        Image.new("RGB", (320, 240), "red").save("scenes/JPEGImages/generated-00000.jpg")
    overrides = {"retrain.lr": 0.01} if change == "setting" else {}
    wsod.run("scenes", interrupted_run, settings=DENSE_0_5_0 | overrides, score=False)
    assert trained_steps == list(range(20))
    assert read_checkpoint(checkpoint).step == 10
