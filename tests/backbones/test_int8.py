"""int8 layers, compared with the float32 layers that they replace."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from timm.layers import Attention
from torch import nn

from wsod.backbones.backbone import Backbone, create_network
from wsod.backbones.encoder import TokenEncoder
from wsod.backbones.int8.layers import (
    OneDnnLinear,
    TiledAttention,
    TiledLinear,
    is_plain_attention,
    quantize_trainable_linear,
)
from wsod.backbones.int8.tile import is_avx2_only
from wsod.backbones.precision import resolve_precision
from wsod.config.settings import DINOV2
from wsod.data.images import load_image

CPU = torch.device("cpu")
pytestmark = [
    pytest.mark.skipif(resolve_precision("int8", CPU) != "int8", reason="needs an x86 processor"),
    pytest.mark.filterwarnings("error"),  # a deprecated quantization operator must fail here
]
requires_avx2_only = pytest.mark.skipif(not is_avx2_only(), reason="needs AVX2 and nothing newer")


@pytest.mark.parametrize(("name", "max_error"), [("test_vit", 0.03), (DINOV2, 0.2)])
def test_tokens_are_close_to_float32_and_independent_of_the_batch(scenes, name, max_error):
    images = [load_image(file).rgb for file in sorted(scenes.glob("JPEGImages/*"))[:2]]
    float_encoder, int8_encoder = (
        TokenEncoder(Backbone(create_network(name, name == DINOV2)), 48, precision, CPU)
        for precision in ("fp32", "int8")
    )
    expected = float_encoder(images, [(80, 60)] * 2)["tokens"].float()
    actual = int8_encoder(images, [(80, 60)] * 2)["tokens"]
    assert 0 < (actual - expected).norm() / expected.norm() < max_error
    assert torch.equal(int8_encoder(images[1:], [(80, 60)])["tokens"][0], actual[1])


@pytest.mark.parametrize(
    "layer_type", [OneDnnLinear, pytest.param(TiledLinear, marks=requires_avx2_only)]
)
@pytest.mark.parametrize("row_count", [1, 6, 7, 101])
def test_linear_layers_do_not_overflow_on_the_largest_sums(layer_type, row_count):
    torch.manual_seed(row_count)
    layer = nn.Linear(192, 48).requires_grad_(False)
    x = torch.randn(2, row_count, 192)
    layer.weight[:4] = torch.stack([torch.ones(192), -torch.ones(192), x[0, 0], x[0, 0].sign()])
    x[1, 0] = 1
    for inputs in (x, -x, x[0], x * (torch.rand(192) < 0.05), 0 * x):
        bounds = inputs.norm(dim=-1, keepdim=True) * layer.weight.norm(dim=1)
        assert ((layer_type(layer)(inputs) - layer(inputs)).abs() <= 0.04 * bounds + 1e-6).all()


@requires_avx2_only
@pytest.mark.parametrize("token_count", [1, 5, 64, 261])
@pytest.mark.parametrize("query_scale", [0, 3, 9])
def test_attention_is_close_to_float32(token_count, query_scale):
    torch.manual_seed(token_count)
    attention = Attention(128, 2).requires_grad_(False)
    attention.qkv.weight[:128] *= query_scale
    x = torch.randn(2, token_count, 128) + torch.randn(128)
    actual, expected = TiledAttention(attention)(x), attention(x)
    assert F.cosine_similarity(actual, expected, -1).min() > 0.995
    assert float(actual.norm() / expected.norm()) == pytest.approx(1, rel=0.02)


@requires_avx2_only
def test_dithering_preserves_the_sum_of_small_attention_weights():
    """One token takes half of the attention, and 1,000 others share the rest."""
    attention = Attention(64, 1).requires_grad_(False)
    attention.proj = nn.Identity()
    attention.qkv.weight.zero_()
    attention.qkv.weight[0, 0] = 8 * np.log(1000)
    attention.qkv.weight[[64, 128], 1] = 1
    x = torch.zeros(1, 1001, 64)
    x[0, :, 0] = x[0, 0, 1] = 1
    assert TiledAttention(attention)(x)[0, :, 0].numpy() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("channels", [384, 50])
def test_trainable_linear_uses_current_weights_and_float32_gradients(channels):
    torch.manual_seed(0)
    layer = nn.Linear(channels, 256)
    x, output_gradient = torch.randn(2, 70, channels), torch.randn(2, 70, 256)
    quantize_trainable_linear(layer)
    for _ in range(2):
        nn.init.normal_(layer.weight)
        actual, expected = layer(x), F.linear(x, layer.weight, layer.bias)
        assert 0 < (actual - expected).norm() < 0.03 * expected.norm()
        torch.testing.assert_close(
            torch.autograd.grad(actual, [*layer.parameters()], output_gradient),
            torch.autograd.grad(expected, [*layer.parameters()], output_gradient),
        )


def test_only_plain_attention_is_replaced():
    assert is_plain_attention(Attention(64, 1))
    assert not is_plain_attention(Attention(64, 2))
    assert not is_plain_attention(Attention(64, 1, qk_norm=True, norm_layer=nn.LayerNorm))


@requires_avx2_only
@pytest.mark.parametrize("threading_layer", ["default", "workqueue"])
def test_kernels_are_thread_safe_and_preserve_the_torch_thread_count(threading_layer):
    script = """
import torch
from concurrent.futures import ThreadPoolExecutor
from wsod.backbones.int8.layers import TiledLinear

torch.set_num_threads(1)
linear, x = TiledLinear(torch.nn.Linear(512, 512)), torch.randn(500, 512)
expected = linear(x)
assert torch.get_num_threads() == 1
assert all(y.equal(expected) for y in ThreadPoolExecutor(4).map(linear, [x] * 40))
"""
    environment = os.environ | {"NUMBA_THREADING_LAYER": threading_layer}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0
