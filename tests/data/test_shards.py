import json

import numpy as np
import pytest
import webdataset
from upath import UPath

from wsod import WsodError
from wsod.data.image_files import scan_image_files
from wsod.data.layouts import read_dataset
from wsod.data.shards import Shards, is_shard_complete, write_manifest, write_shard


@pytest.fixture
def images(scenes):
    return read_dataset(scenes).images[:3]


@pytest.fixture
def shard_path(images, tmp_path):
    files, path = scan_image_files(images), UPath(tmp_path / "cache [1]" / "one.tar")
    samples = [
        (image, file, UPath(image.url).read_bytes(), np.array([[0, 0, *file.size]], np.float32))
        for image, file in zip(images, files, strict=True)
    ]
    write_shard(path, samples)
    write_manifest(path.with_name("manifest.json"), [path], files)
    return path


@pytest.fixture
def shards(shard_path):
    return Shards(shard_path.with_name("manifest.json"))


def truncate_file(path, fraction):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * fraction)])


def test_webdataset_reads_the_shards(shard_path, shards, images):
    samples = list(webdataset.WebDataset(str(shard_path), shardshuffle=False))
    assert len(samples) == len(shards) == 3
    for row, (sample, image) in enumerate(zip(samples, images, strict=True)):
        assert sample["jpg"] == UPath(image.url).read_bytes() == shards.read_content(row)
        assert json.loads(sample["json"]) == shards.read_record(row)
        assert shards.read_record(row)["tags"] == list(image.tags)
        assert shards.read_proposals(row).tolist() == [[0, 0, 1, 1]]


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5])
def test_a_truncated_shard_is_named(shard_path, shards, fraction):
    truncate_file(shard_path, fraction)
    with pytest.raises(WsodError, match=r"one\.tar is truncated"):
        is_shard_complete(shard_path)
    with pytest.raises(WsodError, match=r"one\.tar is truncated"):
        shards.load_image(2)


def test_an_altered_shard_is_named(shard_path, shards):
    content = bytearray(shard_path.read_bytes())
    content[1000] ^= 1
    shard_path.write_bytes(content)
    with pytest.raises(WsodError, match=r"one\.tar is altered"):
        shards.load_image(0)


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_a_shard_with_a_truncated_receipt_is_incomplete(shard_path, fraction):
    assert is_shard_complete(shard_path)
    truncate_file(shard_path.with_suffix(".json"), fraction)
    assert not is_shard_complete(shard_path)


@pytest.mark.parametrize("suffix", [".json", ".npy"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.2, 0.9])
def test_a_truncated_manifest_is_named(shards, suffix, fraction):
    truncate_file(shards.manifest.with_suffix(suffix), fraction)
    with pytest.raises(WsodError, match=r"manifest\.json .*damaged.*delete it"):
        shards.read_record(0)
