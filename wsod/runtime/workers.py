"""Running a training function on every Ray Train worker, within one process group."""

import logging
import os
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

import ray.train
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.train.v2.api.exceptions import TrainingFailedError
from upath import UPath

from wsod.errors import WsodError
from wsod.runtime.capacity import ResourceAllocation, list_node_resources
from wsod.runtime.cluster import SCRATCH_VARIABLE
from wsod.runtime.limits import MAX_RETRIES, limit_threads
from wsod.runtime.ray_internals import shorten_resource_reservations
from wsod.storage import is_remote, read_text, remove_file, write_atomic

if TYPE_CHECKING:  # Ray Train's controller imports this module, and does not need PyTorch
    import torch

POLL_SECONDS = 1.0


class _SingleNodeBackend(Backend):
    share_cuda_visible_devices = True


class _SingleNodeConfig(BackendConfig):
    """Lets the workers create the process group: PyTorch's TCP store listens on every address."""

    backend_cls = _SingleNodeBackend


class _ShortReservationConfig(ScalingConfig):
    """Ray has no setting for the reservation timeout, so unpickling sets it in the controller."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        shorten_resource_reservations()


def _run_worker(train: Callable[[torch.device], None], cpus: float, error_file: UPath) -> None:
    import torch
    import torch.distributed as dist
    from ray.train.torch import get_device

    if error_file.exists():  # a retry cannot fix invalid input
        return
    limit_threads(cpus)
    context, device = ray.train.get_context(), get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if SCRATCH_VARIABLE in os.environ and context.get_world_size() > 1:
        rendezvous_name = broadcast_from_rank_zero(uuid.uuid4().hex)
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            f"file://{os.environ[SCRATCH_VARIABLE]}/{rendezvous_name}",
            rank=context.get_world_rank(),
            world_size=context.get_world_size(),
        )
    try:
        train(device)
    except WsodError as error:
        write_atomic(error_file, str(error))
        raise


def get_storage_options(directory: UPath) -> dict[str, Any]:
    """Return the ``RunConfig`` options for Ray's files. A remote path uses its fsspec client."""
    if scratch_directory := os.environ.get(SCRATCH_VARIABLE):
        return {"storage_path": scratch_directory}
    filesystem = PyFileSystem(FSSpecHandler(directory.fs)) if is_remote(directory) else None
    return {"storage_path": (directory / "ray").path, "storage_filesystem": filesystem}


def run_workers(
    allocation: ResourceAllocation,
    train: Callable[[torch.device], None],
    directory: UPath,
    poll: Callable[[], None],
) -> None:
    """Run ``train`` on each worker, calling ``poll`` in this process until it completes.

    A worker failure restarts ``train`` on all workers. On a multi-node cluster the worker count
    is elastic, from 1 to ``allocation.workers``; the global batch does not depend on it.
    """
    from ray.train.torch import TorchConfig

    run_name = f"train-{uuid.uuid4().hex[:12]}"
    error_file = directory / f"{run_name}.error"
    is_elastic = allocation.workers > 1 and len(list_node_resources()) > 1
    trainer = DataParallelTrainer(
        lambda: _run_worker(train, allocation.cpus, error_file),
        backend_config=_SingleNodeConfig() if SCRATCH_VARIABLE in os.environ else TorchConfig(),
        scaling_config=_ShortReservationConfig(
            num_workers=(1, allocation.workers) if is_elastic else allocation.workers,
            use_gpu=bool(allocation.gpus),
            resources_per_worker=allocation.resources,
        ),
        run_config=RunConfig(  # type: ignore[arg-type]
            name=run_name,
            **get_storage_options(directory),
            failure_config=FailureConfig(
                max_failures=MAX_RETRIES, controller_failure_limit=MAX_RETRIES
            ),
        ),
    )
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    future: Future[object] = Future()

    def fit_trainer() -> None:
        try:
            future.set_result(trainer.fit())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=fit_trainer, daemon=True).start()  # Ctrl-C does not wait for a daemon
    while wait([future], POLL_SECONDS).not_done:
        poll()
    if error_file.exists():
        message = read_text(error_file)
        remove_file(error_file)
        raise WsodError(message)
    try:
        future.result()
    except TrainingFailedError as error:
        raise WsodError(f"training failed {MAX_RETRIES + 1} times; last error: {error}") from error
    poll()
