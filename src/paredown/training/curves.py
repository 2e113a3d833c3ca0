"""Follows a run: its progress, and for `--tensorboard` each loss by step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from paredown.errors import require_packages
from paredown.progress import Advance
from paredown.training.fit import History


def check_tensorboard() -> None:
    require_packages("--tensorboard", "tensorboard")


@contextmanager
def watching(folder: str | None, advance: Advance) -> Iterator[Callable[[History], None]]:
    """Yields the `watch` of `fit`. `advance` is told shares of the whole."""
    shown = 0.0

    def watch(history: History) -> None:
        nonlocal shown
        draw(history)
        advance((done := len(history.losses) / history.steps) - shown)
        shown = done

    with _curves(folder) as draw:
        yield watch


@contextmanager
def _curves(folder: str | None) -> Iterator[Callable[[History], None]]:
    """Yields a function that writes a history's latest step."""
    if folder is None:
        yield lambda history: None
        return
    from torch.utils.tensorboard import SummaryWriter

    writer = None

    def write(history: History) -> None:
        nonlocal writer
        step = len(history.losses)
        # A resumed run takes back what was written after its checkpoint.
        writer = writer or SummaryWriter(str(Path(folder).expanduser()), purge_step=step if step > 1 else None)
        for name, loss in history.losses[-1].items():
            writer.add_scalar(f"training/{name}", loss, step)
        for at, loss in history.validation[-2:]:
            if at == step or (at, step) == (0, 1):
                writer.add_scalar("validation/loss", loss, at)

    try:
        yield write
    finally:
        if writer:
            writer.close()
