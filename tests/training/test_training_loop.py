"""The training loop on the jobs of both architectures, without Ray."""

from copy import replace
from functools import partial

import pytest
import torch
from conftest import DENSE_SETTINGS, WSTDN_SETTINGS
from stage_helpers import create_context

from wsod import WsodError
from wsod.config.recipes import resolve_settings
from wsod.config.settings import TrainSettings
from wsod.errors import raise_input_errors
from wsod.structures.boxes import flip_boxes
from wsod.training import loop
from wsod.training.checkpoint import read_checkpoint
from wsod.training.prefetch import load_in_processes
from wsod.training.trainer import OptimizerConfig, Trainer
from wsod.workflows.training import plan_training

COMMON = {"train.steps": 30, "train.checkpoint_seconds": 0, "trunk.cells": 16}
DENSE = DENSE_SETTINGS | COMMON | {"retrain.rounds": 1}
PAPER = (
    WSTDN_SETTINGS
    | COMMON
    | {
        "recipe": "paper",
        "trunk.name": "test_resnet",
        "trunk.scales": [48, 64],
        "head.encoder_width": 16,
        "train.batch": 2,
        "train.proposals": 24,
    }
)
both_architectures = pytest.mark.parametrize("overrides", [DENSE, PAPER], ids=["dense", "wstdn"])
both_fine_tuned = pytest.mark.parametrize(
    "overrides", [DENSE | {"retrain.layers": 1}, PAPER], ids=["dense", "wstdn"]
)


@pytest.fixture
def plan_job(scenes, tmp_path):
    def create_job(overrides, name="run"):
        return plan_training(create_context(scenes, overrides, output_directory=tmp_path / name))

    return create_job


def assert_same_training(actual, expected):
    tolerance = 1e-2 if torch.cuda.is_available() else 0  # a GPU adds gradients in any order
    torch.testing.assert_close(actual.model, expected.model, atol=tolerance, rtol=0)
    assert actual.history == [pytest.approx(row, rel=10 * tolerance) for row in expected.history]


def test_step_schedule_is_the_papers():
    schedule = OptimizerConfig.from_settings(resolve_settings("paper").train, 90_000).schedule
    factors = [schedule(step) / 1e-3 for step in (0, 250, 500, 59_999, 60_000)]
    assert factors == pytest.approx([1 / 3, 2 / 3, 1, 1, 0.1])


def test_cosine_schedule_warms_up_and_decays():
    schedule = OptimizerConfig.from_settings(TrainSettings(lr=2), 1000).schedule
    assert list(map(schedule, [0, 49, 500, 999])) == pytest.approx([0.04, 1.988, 1, 0], abs=1e-3)


def test_train_settings_configure_the_dense_job(plan_job):
    _, default = plan_job(DENSE)
    _, slower = plan_job(DENSE | {"train.lr": 0.001})
    assert type(slower) is type(default) and slower.key != default.key
    assert default.optimizer_config.schedule(15) == pytest.approx(0.003 / 2)
    assert slower.optimizer_config.schedule(15) == pytest.approx(0.001 / 2)

    train = {"optimizer": "sgd", "schedule": "step", "weight_decay": 0.3, "clip": 7, "batch": 9}
    _, job = plan_job(DENSE | {"train": train | {"trunk_lr": 0.2, "flip": False}})
    config = job.optimizer_config
    assert (config.algorithm, config.weight_decay, config.max_gradient_norm) == ("sgd", 0.3, 7)
    assert (config.step_count, config.backbone_lr_factor) == (30, 0.2)
    assert config.schedule(15) == pytest.approx(0.003)
    assert len(job.load_batch(0)[0]) == 9 and not job.composer.allow_flip


def test_dense_epoch_counts_the_images_outside_collages(plan_job):
    _, job = plan_job(DENSE | {"train.epochs": 2, "train.batch": 8})
    assert job.optimizer_config.step_count * job.plain_count == 2 * 17


@both_architectures
def test_checkpoint_interval_does_not_change_the_key(plan_job, overrides):
    assert (
        plan_job(overrides)[1].key == plan_job(overrides | {"train.checkpoint_seconds": 5})[1].key
    )


@both_fine_tuned
def test_backbone_has_its_own_learning_rate(plan_job, overrides):
    _, job = plan_job(overrides | {"train.trunk_lr": 0.25, "train.optimizer": "sgd"})
    network, config = job.build_network(torch.device("cpu")), job.optimizer_config
    trainer = Trainer(network, config)
    trainer.take_step(15, *job.load_batch(0))
    groups = {p: group for group in trainer.optimizer.param_groups for p in group["params"]}
    trainable = {name: p for name, p in network.named_parameters() if p.requires_grad}
    assert {name.partition(".")[0] for name in trainable} == {"trunk", "head"}
    for name, parameter in trainable.items():
        is_bias = parameter.ndim <= 1
        factor = (0.25 if name.startswith("trunk.") else 1) * (2 if is_bias else 1)
        assert groups[parameter]["lr"] == pytest.approx(factor * config.schedule(15))
        assert groups[parameter]["weight_decay"] == (0 if is_bias else config.weight_decay)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@both_architectures
def test_non_finite_loss_stops_training_and_the_checkpoint_resumes_exactly(
    plan_job, monkeypatch, overrides, optimizer
):
    overrides = overrides | {"train.optimizer": optimizer}
    context, job = plan_job(overrides, "uninterrupted")
    expected, take_step = context.run_training(job), Trainer.take_step

    def diverge_at_step_24(trainer, step, *inputs):
        losses = take_step(trainer, step, *inputs)
        return (
            losses | {"extra": torch.tensor(torch.nan if step == 24 else 0.0)}
            if step >= 20
            else losses
        )

    context, job = plan_job(overrides)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "MAX_SAVING_FRACTION", 1e9)
        patch.setattr(Trainer, "take_step", diverge_at_step_24)
        with pytest.raises(WsodError, match=r"step 30: the loss \(extra\) is not finite.*train.lr"):
            context.run_training(job)
    assert read_checkpoint(job.get_checkpoint_path(context.outputs.directory)).step == 20
    assert_same_training(context.run_training(job), expected)


def test_diverged_weights_are_never_saved(plan_job):
    overrides = {"train.lr": 1e38, "train.clip": None, "train.optimizer": "sgd"}
    context, job = plan_job(DENSE | overrides)
    with pytest.raises(WsodError, match="diverged by step 10"):
        context.run_training(job)
    assert not job.get_checkpoint_path(context.outputs.directory).exists()


def test_pause_changes_no_weight_and_every_history_is_logged(plan_job):
    context, job = plan_job(DENSE, "uninterrupted")
    expected, logged = context.run_training(job), []
    context, job = plan_job(DENSE)
    context = replace(
        context, log_losses=lambda history, prefix: logged.append((prefix, history[-1]["step"]))
    )
    assert context.run_training(job, stop_step=20).step == 20
    assert_same_training(context.run_training(job, label="teacher"), expected)
    assert list(dict.fromkeys(logged)) == [("", 10), ("", 20), ("teacher/", 30)]


def test_worker_group_reports_its_history_through_a_file(plan_job):
    def run_one_worker(train, directory, poll):
        poll()  # before the first report
        train(torch.device("cpu"))
        poll()
        assert logged == [30]

    context, job = plan_job(DENSE)
    context.executor.worker_group, logged = run_one_worker, []
    context = replace(context, log_losses=lambda history, _: logged.append(history[-1]["step"]))
    assert context.run_training(job).step == 30
    assert [path.suffix for path in context.outputs.directory.glob("*/*")] == [".safetensors"]


@both_fine_tuned
def test_mixed_precision_follows_the_fp32_curve(plan_job, overrides):
    def compute_curve(precision):
        context, job = plan_job(overrides | {"precision": precision, "train.steps": 20})
        return [sum(row.values()) - row["step"] for row in context.run_training(job).history]

    exact, mixed = compute_curve("fp32"), compute_curve("bf16")
    assert mixed != exact
    assert mixed == pytest.approx(exact, rel=0.05)
    assert exact[-1] < exact[0]


def test_flipped_image_has_flipped_proposals(plan_job):
    overrides = PAPER | {"train.batch": 8, "train.proposals": 150, "trunk.scales": [64]}
    (plain, before), (view, after) = (
        plan_job(overrides | {"train.flip": flip})[1].load_batch(0) for flip in (False, True)
    )
    flipped = (before.proposals != after.proposals).flatten(1).any(1)
    assert 0 < flipped.sum() < 8
    assert torch.equal(view.inputs[~flipped], plain.inputs[~flipped])
    assert torch.equal(view.inputs[flipped], plain.inputs[flipped].flip(2))
    torch.testing.assert_close(after.proposals[flipped], flip_boxes(before.proposals[flipped]))


@pytest.mark.parametrize("world_size", range(1, 9))
def test_any_number_of_ranks_trains_on_every_image_once_per_epoch(plan_job, world_size):
    _, job = plan_job(PAPER | {"train.batch": 17, "train.flip": False, "train.proposals": 150})
    epochs = []
    for step in range(2):
        parts = [job.load_batch(step, rank, world_size)[1] for rank in range(world_size)]
        assert len({len(part.loss_weights) for part in parts}) == 1  # or a collective would hang
        proposals = torch.cat([part.proposals[part.loss_weights > 0] for part in parts])
        epochs.append([boxes.numpy().tobytes() for boxes in proposals])
    assert len(set(epochs[0])) == len(epochs[0]) == 17
    assert set(epochs[1]) == set(epochs[0]) and epochs[1] != epochs[0]


def test_ranks_split_a_dense_batch(plan_job):
    _, job = plan_job(DENSE)
    for rank in range(2):
        assert torch.equal(job.load_batch(3, rank, 2)[0], job.load_batch(3)[0][rank::2])


@both_architectures
def test_loader_processes_give_the_same_batches(plan_job, overrides):
    _, job = plan_job(overrides)
    expected = [job.load_batch(step) for step in range(2, 5)]
    torch.testing.assert_close(list(load_in_processes(job.load_batch, range(2, 5), 2)), expected)


def test_input_error_in_a_loader_process_keeps_its_message():
    load_batch = partial(raise_input_errors, ["the shard is truncated"])
    load_batch.__module__ = "wsod.errors"
    with pytest.raises(WsodError, match=r"^the shard is truncated$"):
        list(load_in_processes(load_batch, range(2), 1))
