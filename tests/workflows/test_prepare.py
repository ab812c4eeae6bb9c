"""``wsod.prepare``: what the cache reuses, and what it recomputes."""

from pathlib import Path

import numpy as np
import pytest
from command_helpers import get_modification_times, write_tagged_images
from conftest import BACKBONE_SETTINGS, WSTDN_SETTINGS
from PIL import Image
from upath import UPath

import wsod
from wsod.backbones.encoder import TokenEncoder
from wsod.data.shards import Shards

pytestmark = pytest.mark.usefixtures("without_ray")


@pytest.fixture
def data(scenes, tmp_path):
    return write_tagged_images(scenes, tmp_path / "data")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WSOD_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def count_encoded_images(data):
    counts, encode_images = [], TokenEncoder.__call__

    def count_images(encoder, pixels, sizes):
        counts.append(len(pixels))
        return encode_images(encoder, pixels, sizes)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(TokenEncoder, "__call__", count_images)
        wsod.prepare(data, settings=BACKBONE_SETTINGS)
    return sum(counts)


def test_changed_tag_rewrites_one_shard_and_no_tokens(data, cache):
    first = wsod.prepare(data, settings=BACKBONE_SETTINGS)
    shards = set(cache.glob("shards/*.tar"))
    with (data / "tags.csv").open("a") as table:
        table.write("generated-00000.jpg,new")
    assert count_encoded_images(data) == 0
    assert wsod.prepare(data, settings=BACKBONE_SETTINGS)["manifest"] != first["manifest"]
    assert len(set(cache.glob("shards/*.tar")) - shards) == 1


def test_only_new_changed_and_unfinished_images_are_encoded(data):
    assert count_encoded_images(data) == 23
    store = Path(wsod.prepare(data, settings=BACKBONE_SETTINGS)["tokens"])
    (store / "done" / "8").unlink()  # a block of 8 images was interrupted
    assert count_encoded_images(data) == 8
    Image.new("RGB", (50, 70), "red").save(data / "a.jpg")  # it shifts every other image's row
    with (data / "tags.csv").open("a") as table:
        table.write("a.jpg,ball")
    assert count_encoded_images(data) == 1
    Image.new("RGB", (50, 50)).save(data / "generated-00000.jpg")
    assert count_encoded_images(data) == 1


def test_corrupt_image_is_named_before_any_work(data, cache):
    path = data / "generated-00009.jpg"
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(wsod.WsodError, match=r"generated-00009.jpg is corrupt"):
        wsod.prepare(data, settings=BACKBONE_SETTINGS)
    assert not list(cache.glob("shards/*"))


def test_truncated_shard_is_named_and_rewritten_once_deleted(data, cache):
    wsod.prepare(data, settings=BACKBONE_SETTINGS)
    shard, *others = cache.glob("shards/*.tar")
    content, before = shard.read_bytes(), get_modification_times(cache / "shards")
    shard.write_bytes(content[:5120])
    with pytest.raises(wsod.WsodError, match=f"{shard.name} is truncated"):
        wsod.prepare(data, settings=BACKBONE_SETTINGS)
    shard.unlink()
    wsod.prepare(data, settings=BACKBONE_SETTINGS)
    assert shard.stat().st_size == len(content)
    assert [path.stat().st_mtime_ns for path in others] == [before[path] for path in others]


def test_imported_proposals_reach_the_shards(scenes, tmp_path):
    boxes = {f"generated-{i:05}": np.array([[1, 1, 240, 160 + i]]) for i in range(23)}
    np.savez(tmp_path / "boxes.npz", **boxes)
    files = {"proposals.files": [str(tmp_path / "boxes.npz")], "proposals.convention": "yxyx1"}
    shards = Shards(UPath(wsod.prepare(scenes, settings=WSTDN_SETTINGS | files)["manifest"]))
    assert shards.read_proposals(20).tolist() == [[0, 0, 180 / 320, 1]]
