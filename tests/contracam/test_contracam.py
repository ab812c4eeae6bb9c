"""ContraCAM's maps, boxes, augmentations and pretraining models, without Ray."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from reference_contracam import compute_reference_maps
from torch import nn
from upath import UPath

from wsod.backbones.backbone import Backbone, create_network
from wsod.backbones.fetch import fetch_backbone
from wsod.config.settings import ContraCamSettings, PretrainSettings
from wsod.contracam.augment import (
    FULL_IMAGE_BOX,
    crop_and_resize,
    distort_colors,
    sample_crop_box,
    sample_object_box,
)
from wsod.contracam.backgrounds import mix_background, tile_background
from wsod.contracam.distillation import compute_objectness, distill_maps
from wsod.contracam.encoder_directory import read_projector, serialize_encoder
from wsod.contracam.localizer import Localizer
from wsod.contracam.maps import (
    ContraCamBatch,
    build_bank,
    compute_score_gradient,
    create_projector,
    normalize_maps,
    run_contracam,
)
from wsod.contracam.objects import OBJECT_ARRAYS, build_object_row, read_object_boxes
from wsod.contracam.regions import compute_box_objectness, extract_object_boxes
from wsod.contracam.siamese import create_siamese_network
from wsod.data.scenes import draw_scene


def create_random_projector(width):
    projector = create_projector(width, 24, 16).requires_grad_(False).eval()
    for tensor in (projector[1].weight, projector[1].bias, projector[1].running_mean):
        tensor.normal_()
    projector[1].running_var.uniform_(0.5, 2)
    return projector


def draw_images(count):
    """Return uint8 pixels [count,64,96,3]."""
    rngs = map(np.random.default_rng, range(count))
    return np.stack([draw_scene(rng)[0].resize((96, 64)) for rng in rngs])


@given(st.integers(0, 10**6), st.booleans())
def test_closed_form_gradient_matches_autograd(seed, has_projector):
    torch.manual_seed(seed)
    projector = create_random_projector(16).double() if has_projector else nn.Sequential()
    pooled = torch.randn(1, 16, dtype=torch.double, requires_grad=True)
    embeddings = F.normalize(torch.randn(9, 16, dtype=torch.double))
    key, negatives = embeddings[0], embeddings[1:]
    [z] = F.normalize(projector(pooled))
    [expected] = torch.autograd.grad(z @ key - (negatives @ z).logsumexp(0), pooled)
    is_same_image = torch.arange(9)[None] == 0
    actual = compute_score_gradient(pooled, key, embeddings, is_same_image, projector)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("relu", [True, False])
@pytest.mark.parametrize(("name", "has_projector"), [("test_vit", False), ("test_resnet", True)])
def test_maps_match_the_autograd_reference_at_any_batch_size(name, has_projector, relu):
    torch.manual_seed(0)
    backbone = Backbone(create_network(name))
    projector = create_random_projector(backbone.width) if has_projector else nn.Sequential()
    pixels, image_ids = torch.from_numpy(draw_images(6)), torch.arange(6)

    def extract_features(images):
        return backbone(images).maps

    def create_batches(batch_size):
        chunks = zip(pixels.split(batch_size), image_ids.split(batch_size), strict=True)
        return [ContraCamBatch(x, extract_features(x), ids, projector) for x, ids in chunks]

    bank_batches = create_batches(2)[:2]
    bank = build_bank(bank_batches, extract_features, 3, relu)
    expected = compute_reference_maps(backbone, projector, pixels, bank, image_ids, relu)
    bank_maps = torch.cat([batch.maps for batch in bank_batches])
    torch.testing.assert_close(bank_maps, expected[:4], atol=5e-3, rtol=0)
    for batch_size in (1, 4, 6):
        maps = [run_contracam(b, extract_features, bank, relu) for b in create_batches(batch_size)]
        first, _, last = map(torch.cat, zip(*maps, strict=True))
        assert (last >= first).all()
        assert (last > first).any((1, 2)).all()
        torch.testing.assert_close(last, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize(("fit_count", "map_count"), [(0, 2), (3, 1)])
def test_localizer_gives_zero_maps_only_to_blank_images(tmp_path, fit_count, map_count):
    file = fetch_backbone("test_vit", False, UPath(tmp_path))
    pixels = torch.from_numpy(draw_images(4))
    pixels[3] = 90
    localizer = Localizer(file, ContraCamSettings(cells=24, rounds=2, distil=fit_count), "fp32")

    def create_batch():
        features = localizer.extract_features(pixels)
        return ContraCamBatch(pixels, features, torch.arange(4), localizer.projector)

    state = localizer.fit_state([create_batch()])
    assert set(state) - {"distilled"} == {"embeddings", "colour", "owners"}
    maps = localizer.compute_maps(create_batch(), state)
    assert maps.shape == (4, map_count, 64, 96)
    assert maps.amax((1, 2, 3)).tolist() == [1, 1, 1, 0]


def test_constant_maps_normalize_to_zero_and_have_no_boxes():
    for value in (0.0, 3.0):
        assert not normalize_maps(torch.full((4, 4), value)).any()
    boxes, scores = extract_object_boxes(np.zeros((8, 8), np.float32), 0.5)
    assert (boxes.shape, scores.shape) == ((0, 4), (0,))


def test_distillation_removes_uncorrelated_map_errors():
    torch.manual_seed(0)
    mask = torch.zeros(8, 8, dtype=torch.bool)
    mask[2:6, 1:4] = True
    foreground, *backgrounds = 3 * torch.randn(4, 16)
    features = [
        torch.randn(8, 8, 16) + torch.where(mask[..., None], foreground, backgrounds[index % 3])
        for index in range(30)
    ]
    maps = [(mask | (torch.rand(8, 8) < 0.3)).float() for _ in features]
    weights = distill_maps(features, maps, 3)
    assert torch.equal(compute_objectness(features[0], weights) > 0.5, mask)


def test_object_boxes_match_known_values_and_round_trip_through_a_row():
    heatmap = np.zeros((20, 40), np.float32)
    heatmap[2:6, 2:6] = 1
    heatmap[6:16, 6:26] = 0.5  # touches the first only at a corner
    heatmap[0:2, 36:40] = 1  # exactly 1% of the area
    row = build_object_row(np.zeros((20, 40, 3), np.uint8), heatmap[None], 0.5)
    assert {k: v.shape for k, v in row.items()} == {k: v[0] for k, v in OBJECT_ARRAYS.items()}
    boxes, scores = read_object_boxes(SimpleNamespace(read_row=lambda name, _: row[name]), 0)
    assert boxes == pytest.approx(np.array([[0.15, 0.3, 0.65, 0.8], [0.05, 0.1, 0.15, 0.3]]))
    assert scores == pytest.approx([50 / 66, 16 / 66])
    assert compute_box_objectness(heatmap, boxes[:1]) == pytest.approx([(100 + 1) / (224 + 1)])


def test_backgrounds_match_known_values():
    image = np.arange(30, dtype=np.uint8).reshape(5, 6, 1)
    mask = np.zeros((5, 6))
    mask[1:4, 2:6] = 0.25
    background = tile_background(image, mask)  # the left strip, two pixels wide, is the largest
    assert background[2, :, 0].tolist() == [12, 13] * 3
    assert np.array_equal(background[[0, 4]], image[[0, 4]])
    assert mix_background(image, mask, np.full((2, 2, 1), 100))[2, :3, 0].tolist() == [100, 100, 78]
    for constant_mask in (np.zeros((5, 6)), np.ones((5, 6))):
        assert tile_background(image, constant_mask) is None
        assert mix_background(image, constant_mask, background) is image


@given(st.integers(0, 10**6), st.integers(1, 90), st.integers(1, 90))
def test_crops_stay_inside_one_object_box_and_its_margin(seed, height, width):
    rng = np.random.default_rng(seed)
    boxes = np.array([[0.1, 0.5, 0.3, 1], [0.6, 0, 0.9, 0.2]])
    bounds = sample_object_box(boxes, rng)
    assert bounds.round(6).tolist() in ([0.06, 0.4, 0.34, 1], [0.54, 0, 0.96, 0.24])
    crop_box = sample_crop_box(bounds, width / height, 0.08, rng)
    assert (crop_box[:2] >= bounds[:2]).all()
    assert (crop_box[2:] <= bounds[2:] + 1e-9).all()
    crop = crop_and_resize(np.zeros((height, width, 3), np.uint8), crop_box, 32, flip=True)
    crop = distort_colors(crop, rng)
    assert (crop.shape, crop.dtype) == ((32, 32, 3), np.uint8)
    assert sample_object_box(boxes[:0], rng) is FULL_IMAGE_BOX


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_vit3"])
@pytest.mark.parametrize("method", ["moco", "byol"])
def test_target_network_is_a_moving_average_of_the_online_network(method, name):
    torch.manual_seed(0)
    settings = PretrainSettings(method=method, momentum=0.75)
    model = create_siamese_network(create_network(name, dense=False), settings, 20, "fp32").train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    view1, view2 = torch.randint(256, (2, 4, 32, 32, 3), dtype=torch.uint8)
    loss_weights = torch.full([4], 0.25)
    initial = model.target.projector[0].weight.clone()
    loss = model(view1, view2, loss_weights)[method]
    loss.backward()
    torch.optim.SGD(parameters, lr=0.1).step()
    assert loss > 0
    assert all(parameter.grad is not None for parameter in parameters)
    updated = model.online.projector[0].weight.detach()
    assert not updated.equal(initial)
    model(view1, view2, loss_weights)
    torch.testing.assert_close(model.target.projector[0].weight, 0.75 * initial + 0.25 * updated)
    if method == "moco":
        torch.testing.assert_close(model.queue[:4], model.compute_embeddings(view2, model.target))
        assert len(model.queue) == 10


def test_serialized_encoder_opens_from_its_directory_or_its_run_directory(tmp_path):
    network = create_network("test_resnet", seed=1, dense=False)
    model = create_siamese_network(network, PretrainSettings(), 20, "fp32")
    (tmp_path / "encoder").mkdir()
    for name, content in serialize_encoder("test_resnet", model.state_dict(), {}).items():
        (tmp_path / "encoder" / name).write_bytes(content)
    for directory in (tmp_path, tmp_path / "encoder"):
        file = fetch_backbone(str(directory), False, UPath(tmp_path / "cache"))
        torch.testing.assert_close(file.load_network().body.state_dict(), network.state_dict())
        expected = model.online.projector.state_dict()
        torch.testing.assert_close(read_projector(file).state_dict(), expected)
