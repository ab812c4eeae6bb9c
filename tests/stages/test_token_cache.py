import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import BACKBONE_SETTINGS
from stage_helpers import create_context, get_modification_times

from wsod.backbones.encoder import TokenEncoder


@pytest.fixture
def encoded_sizes(monkeypatch):
    """One entry for each image that the backbone encodes."""
    sizes, encode = [], TokenEncoder.__call__

    def record_images(encoder, images, image_sizes):
        sizes.extend(image_sizes)
        return encode(encoder, images, image_sizes)

    monkeypatch.setattr(TokenEncoder, "__call__", record_images)
    return sizes


def encode_rows(data, cache_directory, rows, overrides=BACKBONE_SETTINGS):
    context = create_context(data, overrides, cache_directory=cache_directory, rows=rows)
    return context.encode_images().read_rows("tokens", range(len(rows)))


@pytest.fixture(scope="module")
def expected_tokens(scenes, cache_directory):
    return encode_rows(scenes, cache_directory, range(23))


def test_only_new_images_are_encoded_and_nothing_is_copied(
    scenes, tmp_path, expected_tokens, encoded_sizes
):
    encode_rows(scenes, tmp_path, range(5, 20))
    first_files = get_modification_times(tmp_path / "tokens")
    tokens = create_context(
        scenes, BACKBONE_SETTINGS, cache_directory=tmp_path, rows=range(23)
    ).encode_images()
    assert len(encoded_sizes) == 23
    assert first_files.items() < get_modification_times(tmp_path / "tokens").items()
    stores = {location.store for location in tokens.locations}
    assert sorted(store.row_count for store in stores) == [8, 15]
    np.testing.assert_allclose(tokens.read_rows("tokens", range(23)), expected_tokens, atol=2e-3)


def test_identical_files_are_encoded_once(scenes, tmp_path, encoded_sizes):
    images = shutil.copytree(scenes, tmp_path / "data") / "JPEGImages"
    shutil.copy(images / "generated-00000.jpg", images / "generated-00002.jpg")
    tokens = encode_rows(images.parent, tmp_path, range(3))
    assert len(encoded_sizes) == 2
    assert np.array_equal(tokens[0], tokens[2]) and not np.array_equal(tokens[0], tokens[1])


def test_interrupted_encoding_resumes(
    scenes, tmp_path, monkeypatch, expected_tokens, encoded_sizes
):
    encode = TokenEncoder.__call__

    def encode_one_block(*arguments):
        if encoded_sizes:
            raise KeyboardInterrupt
        return encode(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TokenEncoder, "__call__", encode_one_block)
        encode_rows(scenes, tmp_path, range(23))
    assert len(encoded_sizes) == 8
    np.testing.assert_allclose(encode_rows(scenes, tmp_path, range(23)), expected_tokens, atol=2e-3)
    assert len(encoded_sizes) == 23


def test_precision_auto_has_the_key_of_the_precision_that_it_resolves_to(scenes, monkeypatch):
    def get_token_key(precision):
        context = create_context(scenes, BACKBONE_SETTINGS | {"precision": precision})
        return context.encode_images().config.key

    monkeypatch.setattr("wsod.stages.context.get_default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr("wsod.stages.tokens.EncodeImages.process_block", lambda *arguments: None)
    keys = {}
    hardware = {"bf16": ("x86_64", True), "int8": ("x86_64", False), "fp32": ("arm64", False)}
    for precision, (machine, has_bf16) in hardware.items():
        monkeypatch.setattr("platform.machine", Mock(return_value=machine))
        capabilities = Mock(return_value={"avx512_bf16": has_bf16})
        monkeypatch.setattr("torch.cpu.get_capabilities", capabilities)
        keys[precision] = get_token_key("auto")
        assert keys[precision] == get_token_key(precision)
    assert len(set(keys.values())) == 3


@pytest.mark.parametrize("pattern", ["images-*.json", "store.json"])
def test_damaged_token_listing_or_layout_does_not_stop_encoding(
    scenes, tmp_path, expected_tokens, pattern
):
    encode_rows(scenes, tmp_path, range(4))
    [path] = tmp_path.glob(f"tokens/*/{pattern}")
    path.write_bytes(path.read_bytes()[:9])
    np.testing.assert_allclose(
        encode_rows(scenes, tmp_path, range(4)), expected_tokens[:4], atol=2e-3
    )


def test_two_processes_fill_one_cache_at_once(scenes, tmp_path, expected_tokens):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["wsod.stages.context"])
    with ProcessPoolExecutor(2, context) as pool:
        for attempt, second_rows in enumerate([range(17), range(17), range(6, 23)]):
            row_sets, cache_directory = [range(17), second_rows], tmp_path / str(attempt)
            results = pool.map(encode_rows, [scenes] * 2, [cache_directory] * 2, row_sets)
            for rows, tokens in zip(row_sets, results, strict=True):
                np.testing.assert_allclose(tokens, expected_tokens[rows], atol=2e-3)
