"""What the benchmarks share: timers, output, and ways to run wsod."""

import json
import math
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wsod.data.dataset import Dataset
    from wsod.workflows.pipeline import Pipeline

WSOD_COMMAND = [sys.executable, "-m", "wsod"]


def print_figure(**values: object) -> None:
    rounded = {k: round(v, 2) if isinstance(v, float) else v for k, v in values.items()}
    print(json.dumps(rounded), flush=True)


def measure_seconds(function: Callable[[], object]) -> float:
    """Include the GPU work that ``function`` queues, if this process uses torch."""
    start_time = time.perf_counter()
    function()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def measure_best_seconds(functions: dict[str, Callable[[], object]], repeats: int = 3) -> dict:
    """Return each function's shortest time. They alternate, so that drift affects all alike."""
    seconds = dict.fromkeys(functions, math.inf)
    for name, function in list(functions.items()) * repeats:
        seconds[name] = min(seconds[name], measure_seconds(function))
    return seconds


@contextmanager
def print_duration(title: str) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    print_figure(**{title: round(time.perf_counter() - start_time, 1)})


def run_wsod(*arguments: object) -> str:
    return subprocess.check_output([*WSOD_COMMAND, *map(str, arguments)], text=True).strip()


def create_local_pipeline(dataset: Dataset) -> Pipeline:
    """Run the stages in this process, for small runs that Ray's start-up would dominate."""
    from wsod.data.image_files import scan_image_files
    from wsod.stages.executor import LocalExecutor
    from wsod.workflows.pipeline import Pipeline

    return Pipeline(dataset, scan_image_files(dataset.images), LocalExecutor())
