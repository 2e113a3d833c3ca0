"""What the user sees on stderr while a command runs."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn
from rich.progress import Progress as Bars

from paredown.errors import printable
from paredown.sizes import format_seconds

Advance = Callable[[float], None]
_LOG_SECONDS = 15


def unwatched(amount: float) -> None:
    """The `Advance` for work that nobody watches."""


class Progress:
    """Shows stages with their time left: a bar on a terminal, an occasional line in a log."""

    def __init__(self, quiet: bool = False) -> None:
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.seconds: dict[str, float] = {}  # of finished stages

    def say(self, message: str | None) -> None:
        if message:
            self.console.print(printable(message))

    @contextmanager
    def stage(self, title: str, total: float, part_of: str = "") -> Iterator[Advance]:
        """Yield a function that takes the amount of `total` that has just been done."""
        start = logged = time.monotonic()
        done = 0.0
        live = self.console.is_terminal
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        bars = Bars(*columns, TextColumn("{task.fields[left]}"), console=self.console, transient=True, disable=not live)
        task = bars.add_task(printable(title), total=total, left="")

        def advance(amount: float) -> None:
            nonlocal done, logged
            done, now = min(done + amount, total), time.monotonic()
            left = f"{format_seconds((now - start) * (total / done - 1))} left" if done else ""
            bars.update(task, completed=done, left=left)
            if not live and done < total and now - logged >= _LOG_SECONDS:
                logged = now
                self.say(f"{title}: {done / total:.0%}, {left}")

        if live:
            bars.start()
        try:
            yield advance
        finally:
            if live:
                bars.stop()
        elapsed = time.monotonic() - start
        self.seconds[part_of or title] = self.seconds.get(part_of or title, 0.0) + elapsed
        self.say(f"{title}: done in {format_seconds(elapsed)}")
