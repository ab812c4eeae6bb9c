"""Loading batches ahead of the training step."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader

from wsod.errors import WsodError
from wsod.structures.tensors import move_to_device, pin_tensors

MAX_LOADER_PROCESSES = 12


def prefetch_batches[Batch](
    load_batch: Callable[[int], Batch], steps: range, device: torch.device, allow_processes: bool
) -> Iterator[Batch]:
    """Processes feed a GPU, since loader threads would delay the one that launches its kernels."""
    process_count = min(torch.get_num_threads() - 1, MAX_LOADER_PROCESSES)
    if allow_processes and device.type == "cuda" and process_count > 1:
        batches = load_in_processes(load_batch, steps, process_count)
    else:
        batches = _load_in_thread(load_batch, steps, device)
    return (move_to_device(batch, device) for batch in batches)


def _load_in_thread[Batch](
    load_batch: Callable[[int], Batch], steps: range, device: torch.device
) -> Iterator[Batch]:
    def load_pinned(step: int) -> Batch:
        with torch.cuda.device(device):
            return pin_tensors(load_batch(step))

    with ThreadPoolExecutor(1) as thread:
        yield from thread.map(
            load_pinned if device.type == "cuda" else load_batch, steps, buffersize=2
        )


def _load_or_return_error(load_batch: Callable[[int], Any], step: int) -> Any:
    try:
        return load_batch(step)
    except WsodError as error:  # DataLoader would bury its message in a traceback
        return error


def load_in_processes[Batch](
    load_batch: Callable[[int], Batch], steps: range, process_count: int
) -> Iterator[Batch]:
    context = multiprocessing.get_context("forkserver")  # fork would break the S3 client
    context.set_forkserver_preload([load_batch.__module__])
    loader: DataLoader = DataLoader(
        steps,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=partial(_load_or_return_error, load_batch),
        num_workers=process_count,
        multiprocessing_context=context,
        pin_memory=torch.cuda.is_available(),
        worker_init_fn=_limit_opencv_threads,
    )
    for batch in loader:
        if isinstance(batch, WsodError):
            raise batch
        yield batch


def _limit_opencv_threads(worker_id: int) -> None:
    cv2.setNumThreads(1)
