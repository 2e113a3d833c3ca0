"""A run's files: its two latest checkpoints, and the weights that were best on validation."""

import json
import shutil
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from paredown.errors import ParedownError, first_line
from paredown.processes import ALONE, Team

VERSION = 1
_STATE = "state.json"  # written last, so a checkpoint that has it is whole
_LEAST_SECONDS, _TIME_SHARE = 120, 1 / 30  # between checkpoints; and of all time, at most, for writing them


class Checkpoints:
    """`every` is in steps. None goes by the clock, and 0 writes none."""

    def __init__(self, folder: Path, every: int | None = None, team: Team = ALONE) -> None:
        self.folder, self.every, self.team = folder, every, team
        self.next_at = time.monotonic() + _LEAST_SECONDS

    def is_due(self, step: int) -> bool:
        return time.monotonic() >= self.next_at if self.every is None else self.every > 0 and step % self.every == 0

    def save(self, step: int, tensors: Mapping[str, Tensor], state: dict[str, Any], best: int) -> None:
        start, folder = time.monotonic(), self.folder / f"step-{step}"
        self._remove_unneeded(self._whole()[-1:], best)
        self._write(folder, tensors)
        if self.team.is_chief:
            partial = folder / f"{_STATE}.part"
            partial.write_text(json.dumps({"version": VERSION, "best": best, "state": state}), encoding="utf-8")
            partial.rename(folder / _STATE)
        self.team.gather(None)
        self.next_at = time.monotonic() + max(_LEAST_SECONDS, (time.monotonic() - start) / _TIME_SHARE)

    def load(self, tensors: Callable[[], Mapping[str, Tensor]]) -> dict[str, Any] | None:
        """Fill the tensors from the latest checkpoint, and return its state. None if there is none."""
        if not (whole := self._whole()):
            return None
        stored = _stored(whole[-1])
        self._read(whole[-1], tensors())
        return stored["state"]

    def save_best(self, step: int, weights: Mapping[str, Tensor]) -> None:
        self._remove_unneeded(self._whole(), None)
        self._write(self.folder / f"best-{step}", weights)

    def load_best(self, step: int, weights: Mapping[str, Tensor]) -> None:
        self._read(self.folder / f"best-{step}", weights)

    def _whole(self) -> list[Path]:
        folders = (file.parent for file in self.folder.glob(f"step-*/{_STATE}"))
        return self.team.share(sorted(folders, key=lambda folder: int(folder.name.removeprefix("step-"))))

    def _remove_unneeded(self, checkpoints: list[Path], best: int | None) -> None:
        if self.team.is_chief:
            bests = {best, *(_stored(folder)["best"] for folder in checkpoints)}
            needed = {*checkpoints, *(self.folder / f"best-{step}" for step in bests)}
            for folder in set(self.folder.glob("*")) - needed:
                (folder / _STATE).unlink(missing_ok=True)
                shutil.rmtree(folder)
        self.team.gather(None)

    def _write(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        from torch.distributed.checkpoint import save

        self._transfer(save, folder, tensors, "written", "Free some space, then go on with --resume")

    def _read(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        from torch.distributed.checkpoint import load

        self._transfer(load, folder, tensors, "read", "Delete that folder, and --resume goes on from the one before")

    def _transfer(self, move: Any, folder: Path, tensors: Mapping[str, Tensor], verb: str, fix: str) -> None:
        from torch.distributed.checkpoint import CheckpointException

        try:
            with warnings.catch_warnings(action="ignore"):  # that there is only one process, or an older file
                move(dict(tensors), checkpoint_id=folder, process_group=self.team.group, no_dist=self.team.size == 1)
        except CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            if isinstance(cause, KeyboardInterrupt):
                raise cause from None
            reason = first_line(cause.__context__ if isinstance(cause.__context__, OSError) else cause)
            raise ParedownError(f"The checkpoint {folder} cannot be {verb}: {reason}. {fix}.") from error


def _stored(folder: Path) -> dict[str, Any]:
    stored = json.loads((folder / _STATE).read_bytes())
    if stored["version"] != VERSION:
        raise ParedownError(f"The checkpoint {folder} has format version {stored['version']}. Upgrade paredown.")
    return stored
