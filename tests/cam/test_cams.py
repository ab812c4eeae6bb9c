from copy import replace

import numpy as np
import pytest
import torch
from conftest import BACKBONE_SETTINGS
from safetensors.torch import load
from stage_helpers import create_context

from wsod.cam.networks import IGNORE_INDEX, compute_evidence_loss, compute_patch_loss, label_patches
from wsod.cam.regions import extract_regions
from wsod.cam.saliency import compute_saliency, fit_saliency
from wsod.cam.stage import Regions, find_regions
from wsod.cam.training import FitCams, FitImageClassifier
from wsod.stages.base import read_box_tables
from wsod.stages.tokens import TokenConfig, TokenSet
from wsod.structures.boxes import compute_iou

ROWS, COLUMNS, CHANNELS = 6, 8, 64  # the grid and the width of BACKBONE_SETTINGS


@pytest.fixture(scope="module")
def context(scenes):
    return create_context(scenes, BACKBONE_SETTINGS)


@pytest.fixture
def planted_boxes(context, monkeypatch):
    """Replace the tokens with noise and one square of 2x2 patches per tag, and return its box."""
    rng, tags = np.random.default_rng(0), context.images.tags
    prototypes = rng.normal(size=(tags.shape[1] + 1, CHANNELS))
    owners, boxes = np.full((len(tags), ROWS, COLUMNS), -1), {}
    for index, image_tags in enumerate(tags):
        for class_id, x in zip(
            np.flatnonzero(image_tags), rng.permutation([0, 3, 6]), strict=False
        ):
            y = rng.integers(ROWS - 1)
            owners[index, y : y + 2, x : x + 2] = class_id
            boxes[index, class_id] = np.array([x, y, x + 2, y + 2]) / ([COLUMNS, ROWS] * 2)
    tokens = prototypes[owners.reshape(len(tags), -1)]
    tokens += 0.3 * rng.normal(size=tokens.shape)
    arrays = {"tokens": tokens.astype(np.float16), "summary": 8 * tokens.mean(1, np.float32)}
    monkeypatch.setattr(TokenSet, "read_rows", lambda _, name, rows: arrays[name][list(rows)])
    monkeypatch.setattr("wsod.cam.training.fit_saliency", lambda *_: torch.zeros(CHANNELS))
    return boxes


def test_cams_find_planted_objects_from_tags_alone(context, planted_boxes):
    store = find_regions(context)
    tables = read_box_tables(store, Regions)
    assert sum(map(len, tables)) == len(planted_boxes)
    for (index, class_id), box in planted_boxes.items():
        [region] = tables[index].boxes[tables[index].class_ids == class_id]
        assert compute_iou(torch.tensor(region), torch.tensor(box)) > 0.5
        x, y = (box[:2] * [COLUMNS, ROWS]).round().astype(int)
        assert store.read_row("class_ids", index)[y * COLUMNS + x] == class_id
    confident_counts = (store.read_rows("confidences", range(len(tables))) > 0.5).sum(1)
    assert confident_counts.tolist() == (4 * context.images.tags.sum(1)).tolist()


def test_image_classifier_learns_the_tags(context, planted_boxes):
    tokens, tags = context.encode_images(), context.images.tags
    weights = load(FitImageClassifier(context.images, tokens, seed=0).compute_content())
    summaries = torch.from_numpy(tokens.read_rows("summary", range(len(tags))))
    logits = summaries @ weights["tagger.weight"].T + weights["tagger.bias"]
    assert np.array_equal(logits > 0, tags)


def test_patch_labels_are_object_background_or_ignored():
    tokens, logits, saliency = torch.eye(20), torch.zeros(20, 2), torch.ones(20, 1)
    logits[5, 0] = 9  # strong evidence for a class that is not tagged
    logits[:4, 1] = torch.tensor([1, 0.8, 0.45, 1])
    saliency[3] = 0.1
    labels = label_patches(tokens, logits, torch.tensor([0.0, 1]), saliency)
    assert labels.tolist() == [1, 1, IGNORE_INDEX] + [2] * 17
    assert label_patches(tokens, logits, torch.zeros(2), saliency).tolist() == [2] * 20


def test_padding_changes_neither_loss():
    torch.manual_seed(0)
    padded, tags, counts = torch.randn(2, 9, 3), torch.eye(3)[:2], torch.tensor([6, 6])
    logits, labels = padded[:, :6], torch.tensor([[0, 1, 2] * 2 + [IGNORE_INDEX] * 3] * 2)
    torch.testing.assert_close(
        compute_evidence_loss(padded, counts, tags), compute_evidence_loss(logits, counts, tags)
    )
    torch.testing.assert_close(
        compute_patch_loss(padded, labels), compute_patch_loss(logits, labels[:, :6])
    )
    assert compute_patch_loss(padded[:, 6:], labels[:, 6:]) == 0


def test_regions_match_hand_computed_boxes():
    maps = np.zeros((2, 10, 20), np.float32)
    maps[0, 2:8, 2:10] = 5  # 8x6 patches: the inset is capped at half a patch
    maps[0, 0:4, 14:18] = 5  # a third of that area
    maps[0, 6:10, 13:19] = 3  # above the edge threshold, but without a core
    maps[0, 9, 0] = 5  # too small a fraction of the strongest region
    maps[1, 4:6, 4:6] = 0.01  # 2x2 patches: the inset is an eighth of the side
    regions = extract_regions(maps, [7, 3])
    assert regions.class_ids.tolist() == [7, 3, 7]
    expected = [[2.5, 2.5, 9.5, 7.5], [4.25, 4.25, 5.75, 5.75], [14.5, 0.5, 17.5, 3.5]]
    np.testing.assert_allclose(regions.boxes * [20, 10, 20, 10], expected, atol=1e-5)
    assert regions.scores == pytest.approx([1, 1, (1 / 3) ** 0.5], abs=0.02)


@pytest.mark.parametrize("class_ids", [[], [0]], ids=["no tags", "zero map"])
def test_empty_maps_give_no_regions(class_ids):
    regions = extract_regions(np.zeros((len(class_ids), 3, 4), np.float32), class_ids)
    assert (regions.boxes.shape, regions.class_ids.dtype.kind) == ((0, 4), "i")


def test_saliency_is_half_where_attention_is_0_4_of_the_mean():
    attention = torch.tensor([0.4, 1.6, 1, 1])
    saliency = compute_saliency(torch.eye(4), attention.log())
    torch.testing.assert_close(saliency[:, 0], attention / (attention + 0.4), atol=1e-3, rtol=0)


def build_encoder(context, name):
    return TokenConfig(context.fetch_backbone(name), ROWS * COLUMNS, "fp32").build_encoder()


def test_saliency_weights_predict_the_attention_of_the_class_token(context):
    encoder, images = build_encoder(context, "test_vit"), context.images.load_images(range(17))
    weights = fit_saliency(encoder, images[1:])
    attention, outputs = encoder.backbone.body.blocks[-1].attn, []
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(lambda _, __, output: outputs.append(output))
    [tokens] = encoder([images[0].rgb], [images[0].size])["tokens"]
    expected = outputs[0][0, :, 0, 1:].mean(0).log()
    assert torch.corrcoef(torch.stack([tokens.float() @ weights, expected]))[0, 1] > 0.8


def test_backbone_without_a_class_token_has_uniform_saliency(context):
    assert not fit_saliency(build_encoder(context, "test_resnet"), []).any()


def test_balanced_sample_keeps_rare_classes_and_untagged_images(context):
    tags = np.zeros((200, 2), bool)
    tags[:194, 0] = tags[194:197, 1] = True
    images = replace(context.images, shard_rows=np.arange(200), tags=tags)
    stage = FitCams(images, tokens=None, seed=0)
    sample = stage.sample_balanced(12).tolist()
    assert sample == sorted(set(sample)) and len(sample) == 12
    assert sample[6:] == list(range(194, 200))
    assert replace(stage, seed=1).sample_balanced(12).tolist() != sample
    assert stage.sample_balanced(500).tolist() == list(range(200))
