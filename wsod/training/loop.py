"""The training loop. Under a process group, each rank runs it on its part of every batch."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from upath import UPath

from wsod.errors import WsodError
from wsod.training.checkpoint import Checkpoint, History, read_checkpoint, write_checkpoint
from wsod.training.trainer import OptimizerConfig, Trainer

MAX_HISTORY_LENGTH = 1000
MAX_SAVING_FRACTION = 0.05  # of the wall time


def get_rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def run_training_loop(
    model: nn.Module,
    load_batches: Callable[[range], Iterable[Iterable[Any]]],
    config: OptimizerConfig,
    report: Callable[[History], None],
    *,
    stop_step: int,
    checkpoint_path: UPath | None = None,
    checkpoint_seconds: float = math.inf,
) -> None:
    """Train a module that returns its loss terms, from any checkpoint up to ``stop_step``.

    The host synchronizes with the device only to report. Only rank 0 reports and saves.
    """
    rank, world_size = get_rank_and_world_size()
    start, weights, state, history = read_checkpoint(checkpoint_path) or (0, {}, {}, [])
    if weights:
        model.load_state_dict(weights)
    wrapped = model
    if world_size > 1:
        wrapped = DistributedDataParallel(
            model, gradient_as_bucket_view=True, broadcast_buffers=False
        )
    trainer = Trainer(wrapped.train(), config)
    trainer.load_state(state)
    del weights, state

    def check_finite(is_finite: bool, subject: str, step: int) -> None:
        if not is_finite:
            raise WsodError(
                f"training diverged by step {step}: {subject} not finite. Any earlier checkpoint "
                f"is kept. Try a lower {config.lr_setting}"
            )

    def save_checkpoint(step: int) -> float:
        """Return the time at which the next save is due."""
        start_time = time.monotonic()
        check_finite(all(p.isfinite().all() for p in trainer.parameters), "the weights are", step)
        if checkpoint_path:
            checkpoint = Checkpoint(step, model.state_dict(), trainer.get_state(), history)
            write_checkpoint(checkpoint_path, checkpoint)
        now = time.monotonic()
        return now + max(checkpoint_seconds, (now - start_time) / MAX_SAVING_FRACTION)

    next_save_time = time.monotonic() + checkpoint_seconds
    report_interval = max(config.step_count // MAX_HISTORY_LENGTH, 10)
    unreported: list[dict[str, Tensor]] = []
    for step, batch in enumerate(load_batches(range(start, stop_step)), start + 1):
        unreported.append(trainer.take_step(step - 1, *batch))
        if step % report_interval and step < stop_step:
            continue
        losses, unreported = _average_losses(unreported, world_size), []
        diverged = [name for name, value in losses.items() if not math.isfinite(value)]
        check_finite(not diverged, f"the loss ({', '.join(diverged)}) is", step)
        history.append({"step": step, **losses})
        if rank == 0:
            if step < stop_step and time.monotonic() >= next_save_time:
                next_save_time = save_checkpoint(step)
            report(history)
    if rank == 0:
        save_checkpoint(max(start, stop_step))


def _average_losses(steps: list[dict[str, Tensor]], world_size: int) -> dict[str, float]:
    means = torch.stack([torch.stack(list(terms.values())) for terms in steps]).mean(0)
    if world_size > 1:
        dist.all_reduce(means)
    return dict(zip(steps[0], (means / world_size).tolist(), strict=True))
