"""The dense detector's training job, in this process."""

import shutil
from copy import replace

import numpy as np
import pytest
import torch
from architecture_helpers import (
    CPU,
    create_context,
    list_image_paths,
    plan_job,
    repeat_labels,
    train_model,
)
from conftest import DENSE_SETTINGS, WSTDN_SETTINGS

import wsod
from wsod.backbones.grids import resize_image
from wsod.data.images import load_image
from wsod.errors import WsodError
from wsod.models.dense.job import create_dense_job
from wsod.models.dense.predictor import merge_boxes
from wsod.training.prefetch import load_in_processes

WSTDN_SOURCE_SETTINGS = WSTDN_SETTINGS | {
    "architecture": "dense",
    "label_sources": ["wstdn"],
    "train.steps": 3,
    "retrain.collages": 16,
    "retrain.batch": 6,
}


def test_pausing_and_changing_the_ground_truth_do_not_change_the_weights(scenes, tmp_path):
    expected = train_model(*plan_job(scenes, tmp_path / "uninterrupted"))
    scrambled = shutil.copytree(scenes, tmp_path / "scrambled")
    for path in scrambled.glob("Annotations/*.xml"):
        path.write_text(path.read_text().replace("<xmax>", "<xmax>1"))
    context, job = plan_job(scrambled, tmp_path / "paused", cache_directory=tmp_path / "cache")
    assert context.run_training(job, stop_step=7).step == 7
    assert train_model(context, job).head_digest == expected.head_digest


def test_self_training_puts_new_boxes_on_the_same_collages(scenes, tmp_path):
    (first_tokens, first), (last_tokens, last) = (
        plan_job(scenes, tmp_path, DENSE_SETTINGS | {"retrain.rounds": count})[1].load_batch(0)
        for count in (1, 3)
    )
    assert torch.equal(first_tokens, last_tokens)
    assert torch.equal(first.incomplete_classes, last.incomplete_classes)
    class_count = first.incomplete_classes.shape[1]
    is_pasted = [targets.box_owner_ids >= class_count for targets in (first, last)]
    assert is_pasted[0].any()
    assert torch.equal(first.boxes[is_pasted[0]], last.boxes[is_pasted[1]])
    for index, tags in enumerate(last.incomplete_classes):
        was_used, is_used = first.box_weights[index] > 0, last.box_weights[index] > 0
        assert not torch.equal(first.boxes[index, was_used], last.boxes[index, is_used])
        class_ids = last.box_owner_ids[index, is_used] % class_count
        assert class_ids.unique().tolist() == tags.nonzero().flatten().tolist()


def test_runs_that_differ_in_their_final_training_share_their_teachers(
    scenes, tmp_path, cache_directory
):
    def plan_labels(overrides):
        _, job = plan_job(scenes, tmp_path, DENSE_SETTINGS | {"retrain.rounds": 3} | overrides)
        return job.labels.boxes.tobytes(), sorted(cache_directory.glob("teachers/checkpoints/*"))

    expected_boxes, checkpoints = plan_labels({})
    assert len(checkpoints) >= 2
    others = {"train.lr": 0.1, "train.steps": 0, "train.batch": 2, "recipe": "best"}
    assert plan_labels(others) == (expected_boxes, checkpoints)


def test_ranks_split_a_batch_and_loader_processes_give_the_same(scenes, tmp_path):
    _, job = plan_job(scenes, tmp_path)
    tokens, targets = job.load_batch(3)
    for rank in range(2):
        rank_tokens, rank_targets = job.load_batch(3, rank, 2)
        assert torch.equal(rank_tokens, tokens[rank::2])
        assert torch.equal(rank_targets.box_weights.sum(1), targets.box_weights[rank::2].sum(1))
        assert torch.equal(rank_targets.image_weights, 2 * targets.image_weights[rank::2])
    steps = range(2, 5)
    batches = list(load_in_processes(job.load_batch, steps, 1))
    torch.testing.assert_close(batches, list(map(job.load_batch, steps)))


def test_exhaustive_labels_raise_the_score_loss_and_leave_the_box_losses(scenes, tmp_path):
    context = create_context(scenes, tmp_path)
    labels = repeat_labels([[0.2, 0.2, 0.6, 0.6]], len(context.images))
    exhaustive = replace(labels, is_exhaustive=np.ones(len(context.images), bool))
    jobs = [create_dense_job(context, labels, final) for final in (labels, exhaustive)]
    assert jobs[0].key != jobs[1].key
    (tokens, partial), (_, complete) = (job.load_batch(0) for job in jobs)
    assert partial.incomplete_classes.any(1).all()
    assert not complete.incomplete_classes.any()
    network = jobs[0].build_network(CPU)
    partial_losses, complete_losses = network(tokens, partial), network(tokens, complete)
    assert complete_losses.pop("scores") > partial_losses.pop("scores")
    assert complete_losses == partial_losses


def test_batch_of_images_without_boxes_has_a_finite_loss(scenes, tmp_path):
    context = create_context(scenes, tmp_path)
    labels = repeat_labels(np.zeros((0, 4)), len(context.images))
    job = create_dense_job(context, labels, labels)
    losses = job.build_network(CPU)(*job.load_batch(0))
    assert 0 < sum(losses.values()) < torch.inf


def test_dense_detector_without_a_label_source_is_refused(scenes, tmp_path):
    with pytest.raises(WsodError, match="label_sources"):
        plan_job(scenes, tmp_path, DENSE_SETTINGS | {"label_sources": []})


@pytest.mark.parametrize(
    "settings",
    [
        DENSE_SETTINGS | {"retrain.layers": 1, "train.trunk_lr": 0.3},
        DENSE_SETTINGS | {"retrain.trunk": "test_vit3"},
        DENSE_SETTINGS | {"retrain.collages": 0, "trunk.name": "test_resnet"},
        WSTDN_SOURCE_SETTINGS,
        WSTDN_SOURCE_SETTINGS | {"refine.teacher": "mil"},
    ],
    ids=["fine-tuned", "other backbone", "no collages", "wstdn with CAMs", "wstdn without CAMs"],
)
def test_each_way_to_train_lowers_the_loss_and_stores_what_it_trained(scenes, tmp_path, settings):
    context, job = plan_job(scenes, tmp_path, settings | {"retrain.rounds": 1, "retrain.steps": 20})
    network, batch = job.build_network(CPU).requires_grad_(False), job.load_batch(0)
    initial_loss = sum(network(*batch).values())
    network.load_state_dict(context.run_training(job).model)
    assert sum(network(*batch).values()) < 0.9 * initial_loss

    model, path = train_model(context, job), list_image_paths(scenes)[0]
    pixels = resize_image(load_image(path).rgb, (8 * job.backbone.stride, 6 * job.backbone.stride))
    backbone = network.trunk or job.backbone.load_network()
    tokens = backbone(torch.from_numpy(pixels[None])).concatenated_tokens
    [scores], [boxes] = network.head.predict_candidates(tokens, torch.tensor([[8, 6]]), 8)
    _, expected_scores, _ = merge_boxes(scores, boxes, model.settings.predict.nms)
    detections = wsod.load(model.directory).predict(path, 0)
    assert detections.scores[:3] == pytest.approx(expected_scores[:3].numpy(), rel=2e-3)

    assert model.backbone.name == settings.get("retrain.trunk", settings["trunk.name"])
    assert (model.backbone.digest != job.backbone.digest) == ("retrain.layers" in settings)
    assert (tmp_path / "wstdn" / "model.json").exists() == ("label_sources" in settings)
    assert (job.labels.patch_targets is None) == ("refine.teacher" in settings)
