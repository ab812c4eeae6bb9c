"""The executor that needs no Ray."""

from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

from wsod.errors import WsodError, raise_input_errors
from wsod.progress import show_progress
from wsod.structures.executor import WorkerGroup


def catch_input_error(task: Callable[[Any], Any], block: Any) -> Any:
    """Return the task's result or its ``WsodError``, so that other blocks can continue."""
    try:
        return task(block)
    except WsodError as error:
        return error


class LocalExecutor:
    """Runs everything in this process, except training if it has a ``worker_group``."""

    def __init__(self, worker_group: WorkerGroup | None = None) -> None:
        self.worker_group = worker_group

    def map_blocks[Block: Sized](
        self,
        name: str,
        task: Callable[[Block], None],
        blocks: Sequence[Block],
        *,
        total: int,
        gpu: bool = True,
    ) -> None:
        if not blocks:
            return
        errors = []
        with show_progress(name, total, total - sum(map(len, blocks))) as advance:
            for block, result in self.run_blocks(name, task, blocks, gpu):
                advance(len(block))
                if isinstance(result, WsodError):
                    errors.append(str(result))
        raise_input_errors(list(dict.fromkeys(errors)))

    def run_blocks(
        self, name: str, task: Callable[[Any], Any], blocks: Sequence[Any], gpu: bool
    ) -> Iterator[tuple[Any, Any]]:
        """Yield each block with its result or ``WsodError``, as it finishes."""
        return ((block, catch_input_error(task, block)) for block in blocks)

    def call_on_worker[Result](self, function: Callable[[], Result]) -> Result:
        return function()

    def allocate_workers(self, max_workers: int, is_short: bool) -> WorkerGroup | None:
        return self.worker_group
