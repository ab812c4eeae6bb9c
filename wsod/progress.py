"""Progress bars and notices, all on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

LOG_INTERVAL_SECONDS = 60  # between progress lines, if standard error is not a terminal


def log_notice(message: str) -> None:
    """Print ``message`` verbatim. A surrogate, from a non-UTF-8 file name, becomes its escape."""
    print(message.encode(errors="backslashreplace").decode(), file=sys.stderr)


@contextmanager
def show_progress(
    name: str, total: int | None, done: int = 0, in_bytes: bool = False
) -> Iterator[Callable[[int], None]]:
    """Show a bar with the time remaining. Yields a function that advances it."""
    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description:<15}", markup=False),
        BarColumn(bar_width=24),
        DownloadColumn() if in_bytes else MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        speed_estimate_period=600,
        redirect_stdout=False,
    )
    task = bar.add_task(name, total=total, completed=done)
    last_log_time = time.monotonic()

    def advance_bar(amount: int) -> None:
        nonlocal last_log_time
        bar.advance(task, amount)
        if not console.is_interactive and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            console.print(bar.get_renderable())

    with bar:
        yield advance_bar
