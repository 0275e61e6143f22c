"""A progress bar for terminals and notebooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress

Advance = Callable[[float], None]


@contextmanager
def progress_bar(
    description: str, total: float | None, show: bool, *, transient: bool = False
) -> Iterator[Advance]:
    """Yield a function that moves the bar on by the given amount."""
    if not show:
        yield lambda amount: None
        return
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        transient=transient,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)
