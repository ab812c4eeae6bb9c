"""Where work runs: in this process, or on Ray. Callers need not import Ray to use either."""

from collections.abc import Callable, Sequence, Sized
from typing import TYPE_CHECKING, Protocol

from upath import UPath

if TYPE_CHECKING:
    import torch

# Runs a function on every training worker, given a directory for the group's own records and a
# function to poll in this process meanwhile.
type WorkerGroup = Callable[[Callable[[torch.device], None], UPath, Callable[[], None]], None]


class Executor(Protocol):
    def map_blocks[Block: Sized](
        self,
        name: str,
        task: Callable[[Block], None],
        blocks: Sequence[Block],
        *,
        total: int,
        gpu: bool = True,
    ) -> None:
        """Run ``task`` on each block. ``total`` counts the rows that earlier runs finished too."""

    def call_on_worker[Result](self, function: Callable[[], Result]) -> Result:
        """Call ``function`` on the kind of hardware that ``map_blocks`` uses."""

    def allocate_workers(self, max_workers: int, is_short: bool) -> WorkerGroup | None:
        """Return the workers for a training job, or None if it is to run in this process."""
