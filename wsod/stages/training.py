"""Run a training job in this process or on workers, unless its checkpoint is far enough."""

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from upath import UPath

from wsod.backbones.precision import get_default_device
from wsod.errors import WsodError
from wsod.progress import show_progress
from wsod.storage import read_json, remove_file, write_json
from wsod.training.checkpoint import Checkpoint, History, read_checkpoint
from wsod.training.job import TrainingJob

if TYPE_CHECKING:
    from wsod.stages.context import StageContext


def ensure_checkpoint(
    context: StageContext, job: TrainingJob, label: str, stop_step: int
) -> Checkpoint:
    """``context.log_losses`` gets the whole history each time it grows."""
    path, prefix = job.get_checkpoint_path(context.outputs.directory), f"{label}/" if label else ""
    checkpoint = read_checkpoint(path)
    if not checkpoint or checkpoint.step < stop_step:
        step, checkpoint = checkpoint.step if checkpoint else 0, None  # release its tensors
        history_path = path.with_suffix(".history.json")  # how rank 0 reports to this process
        remove_file(history_path)
        train = partial(
            job.train_on_device,
            stop_step=stop_step,
            checkpoint_path=path,
            checkpoint_seconds=context.settings.train.checkpoint_seconds,
        )
        run_on_workers = context.executor.allocate_workers(job.max_workers, job.is_short)
        with show_progress(label or "train", stop_step, step) as advance:

            def show_history(history: History) -> None:
                nonlocal step
                advance(history[-1]["step"] - step)
                step = history[-1]["step"]
                context.log_losses(history, prefix)

            def poll_history() -> None:
                with suppress(WsodError):  # not written yet, or its store is unavailable
                    show_history(read_json(history_path, 1)["history"])

            if run_on_workers:
                report = partial(_write_history, history_path)
                run_on_workers(partial(train, report=report), path.parent, poll_history)
            else:
                train(get_default_device(), show_history)
        remove_file(history_path)
        checkpoint = read_checkpoint(path)
    assert checkpoint
    context.log_losses(checkpoint.history, prefix)
    return checkpoint


def _write_history(path: UPath, history: History) -> None:
    write_json(path, {"format": 1, "history": history})
