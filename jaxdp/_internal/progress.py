"""A line of progress that appears only on long runs, and only on a terminal or in a notebook."""

import contextlib
import time
from collections.abc import Callable, Iterator

lazy from rich.console import Console
lazy from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

_PATIENCE_SECONDS = 2.0


@contextlib.contextmanager
def progress_line(name: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yields a function that takes a number to `advance` by, and perhaps a new `description`."""
    start, completed = time.monotonic(), 0
    line: Progress | None = None

    def update(advance: int = 0, description: str = name) -> None:
        nonlocal completed, line
        completed += advance
        if time.monotonic() < start + _PATIENCE_SECONDS:
            return
        if line is None:
            text, *bar = Progress.get_default_columns()
            columns = (*bar, MofNCompleteColumn()) if total else (TimeElapsedColumn(),)
            line = Progress(text, *columns, console=Console(stderr=True), transient=True)
            line.add_task(name, total=total)
            line.tasks[0].start_time = start
        line.update(line.task_ids[0], completed=completed, description=description)
        if line.console.is_terminal or line.console.is_jupyter:
            line.start()

    try:
        yield update
    finally:
        if line is not None and line.live.is_started:
            line.stop()
