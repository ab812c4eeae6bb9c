"""Backbones, their files, patch grids and precision."""

import os
import subprocess
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from upath import UPath

from wsod import WsodError
from wsod.backbones.backbone import Backbone, create_network
from wsod.backbones.encoder import TokenEncoder
from wsod.backbones.fetch import fetch_backbone
from wsod.backbones.grids import compute_grid_size, reshape_to_grid
from wsod.backbones.precision import resolve_precision

CPU = torch.device("cpu")
DINOV2 = "vit_small_patch14_reg4_dinov2"
DISTILLED_DEIT = "deit_tiny_distilled_patch16_224"


def test_vgg_is_dilated_to_stride_8_and_its_first_two_blocks_stay_frozen():
    backbone = Backbone(create_network("vgg11"))
    assert backbone(torch.zeros(1, 32, 64, 3, dtype=torch.uint8)).maps.shape == (1, 4, 8, 512)
    convolutions = [layer for layer in backbone.body if isinstance(layer, nn.Conv2d)]
    assert [layer.dilation[0] for layer in convolutions] == [1] * 6 + [2] * 2
    backbone.unfreeze_layers(1)
    assert [layer.weight.requires_grad for layer in convolutions] == [False] * 4 + [True] * 4
    backbone.unfreeze_layers()
    assert [layer.weight.requires_grad for layer in convolutions] == [False] * 2 + [True] * 6


def test_resnet_has_stride_16_without_dilation():
    backbone = Backbone(create_network("resnet18"))
    assert backbone(torch.zeros(1, 224, 224, 3)).maps.shape == (1, 14, 14, 512)
    assert {m.dilation for m in backbone.modules() if isinstance(m, nn.Conv2d)} == {(1, 1)}


@pytest.mark.parametrize("name", ["resnet_1000", "test_convnext", "resnet18.nonsense"])
def test_unsupported_backbones_are_rejected(name):
    with pytest.raises(WsodError, match=name):
        create_network(name, pretrained=True)


@pytest.mark.parametrize("name", ["test_vit", DISTILLED_DEIT, DINOV2])
def test_cached_position_embeddings_give_the_same_features(name):
    backbone = Backbone(create_network(name))
    pixels = torch.randint(256, (2, 112, 224, 3)).byte()
    inputs = pixels, pixels.transpose(1, 2), pixels
    expected = [backbone(x).maps for x in inputs]
    backbone.cache_position_embeddings()
    torch.testing.assert_close([backbone(x).maps for x in inputs], expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", [DISTILLED_DEIT, DINOV2])
def test_earlier_tokens_come_from_block_10_of_12(name):
    backbone = Backbone(create_network(name))
    outputs = []
    backbone.body.blocks[9].register_forward_hook(lambda *arguments: outputs.append(arguments[2]))
    features = backbone(torch.randint(256, (2, 112, 224, 3)).byte())
    earlier = F.layer_norm(outputs[0][:, backbone.body.num_prefix_tokens :], [backbone.width])
    expected = torch.cat([features.maps.flatten(1, 2), earlier], -1)
    assert torch.equal(features.concatenated_tokens, expected)


@pytest.mark.parametrize("patch_count", [16, 48, 768, 1000])
def test_grids_fit_the_patch_count_and_keep_the_aspect_ratio(patch_count):
    for width in range(1, 2000, 7):
        columns, rows = compute_grid_size((width, 300), patch_count)
        assert 0.55 * patch_count <= columns * rows <= patch_count
        expected_ratio = np.clip(width / 300, 0.25, 4)
        assert columns / rows == pytest.approx(expected_ratio, rel=3 / patch_count**0.5)


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_encoder_returns_zero_padded_tokens_in_input_order(name, tmp_path):
    file = fetch_backbone(name, False, UPath(tmp_path))
    sizes = [(64, 64), (32, 80)]
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(height, width, 3), dtype=np.uint8) for width, height in sizes]
    arrays = TokenEncoder(file.load_network(), 16, "fp32", CPU)(images, sizes)
    assert set(arrays) == {"summary", *file.token_arrays}
    assert not arrays["tokens"][1, 15:].any()  # 3 columns by 5 rows
    expected = file.load_network()(torch.from_numpy(images[0][None])).maps[0]
    actual = reshape_to_grid(arrays["tokens"][0].numpy(), sizes[0])
    np.testing.assert_allclose(actual, expected, atol=1e-2)


def test_fetched_backbone_is_cached_and_its_digest_is_checked(tmp_path):
    file = fetch_backbone("test_vit", False, UPath(tmp_path))
    assert file.metadata == {"name": "test_vit", "digest": file.digest, "width": 64, "stride": 16}
    assert not file.classifier_path.exists()
    file.path.write_bytes(b"damaged")
    assert fetch_backbone("timm/test_vit", False, UPath(tmp_path)) == file
    with pytest.raises(WsodError, match="checksum differs"):
        file.load_network()


def test_directory_without_an_encoder_is_rejected(tmp_path):
    with pytest.raises(WsodError, match=r"no encoder\.json"):
        fetch_backbone(str(tmp_path), False, UPath(tmp_path))


@pytest.mark.parametrize(
    ("machine", "has_bf16", "requested", "expected"),
    [
        ("x86_64", True, "auto", "bf16"),
        ("x86_64", False, "auto", "int8"),
        ("x86_64", True, "int8", "int8"),
        ("x86_64", False, "bf16", "bf16"),
        ("arm64", False, "auto", "fp32"),
        ("arm64", False, "int8", "fp32"),
    ],
)
def test_precision_follows_cpu_capabilities(monkeypatch, machine, has_bf16, requested, expected):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    assert resolve_precision(requested, CPU) == expected


def test_huge_hub_timeout_does_not_overflow_the_connection(tmp_path):
    """The hub is a server with no files, so the expected outcome is wsod's own error."""
    script = f"from wsod.backbones.backbone import *; create_network({DINOV2!r}, pretrained=True)"
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_ETAG_TIMEOUT": "1500000000",
        }
        result = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
        hub.shutdown()
    assert "WsodError: could not load backbone" in result.stderr
    assert "OverflowError" not in result.stderr
