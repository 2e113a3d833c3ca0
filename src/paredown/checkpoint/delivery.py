"""An output folder appears whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any

from filelock import FileLock, Timeout

from paredown.errors import ParedownError
from paredown.processes import ALONE, Team
from paredown.sizes import format_bytes

RECORD = "paredown.json"
_LOCK, _REPLACED = "paredown.lock", "replaced"
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


class Delivery:
    """Builds the output in a private folder under DIR.work, and renames it into place.

    Creating one only checks DIR, and entering it keeps other runs out. After a failure, finished stages stay in
    DIR.work and all else is removed. Of several processes, only the chief's writes anything.
    """

    def __init__(self, output: str | None, overwrite: bool, inputs: Iterable[str], team: Team = ALONE) -> None:
        self.team = team
        self.output = Path(output).expanduser().resolve() if output else None
        self.overwrite = overwrite
        self.finished: list[Path] = []
        self.leftovers: list[Path] = []  # of earlier runs
        if self.output:
            self._check_apart(self.output, inputs)
            self._check_free(self.output)
        elif team.size > 1:
            raise ParedownError("Several processes need an output folder that all of them can reach. Give output=.")
        team.gather(None)  # so that the chief cannot deliver before all have found the place free

    def __enter__(self) -> "Delivery":
        with ExitStack() as stack:
            if self.team.is_chief:
                try:
                    root = self._claim(self.output, stack) if self.output else None
                    self.work = Path(tempfile.mkdtemp(prefix="run-", dir=root))
                    self.staging = self.work / "output"
                    stack.push(self._tidy)
                    self.staging.mkdir()
                except OSError as error:
                    place = self.output or tempfile.gettempdir()
                    raise ParedownError(f"{place} cannot be written: {error.strerror}. Choose another -o.") from error
            self.stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        self.stack.__exit__(kind, error, trace)

    def _claim(self, output: Path, stack: ExitStack) -> Path:
        """The lock ends with its process. A recipe holds it already when its last step asks."""
        root = output.with_name(output.name + ".work")
        for folder in reversed([root, *(parent for parent in root.parents if not parent.exists())]):
            stack.callback(_remove_if_empty, folder)
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(root / _LOCK, is_singleton=True)
        if lock.is_locked:
            return root
        try:
            stack.enter_context(lock.acquire(timeout=0))
        except Timeout:
            raise ParedownError(f"Another run is writing {output}. Wait for it, or choose another -o.") from None
        stack.callback(_remove_lock, root / _LOCK)
        for replaced in root.glob(f"run-*/{_REPLACED}"):
            if not output.exists() and (replaced.parent / "output").exists():  # killed between `deliver`'s renames
                replaced.rename(output)
        self._check_free(output)
        self.leftovers = sorted(root.glob("run-*"))
        return root

    def _tidy(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        if error and self.output and self.finished:
            for folder in set(self.work.iterdir()) - set(self.finished):
                shutil.rmtree(folder, ignore_errors=True)
            error.add_note(f"Finished work is kept in {self.finished[-1]}")
        else:
            shutil.rmtree(self.work, ignore_errors=True)

    def adopt(self, work: Path) -> None:
        """Go on in the folder of an earlier run. Whatever that holds is kept through a further failure."""
        shutil.rmtree(self.work)
        self.work, self.staging = work, work / "output"
        self.finished += sorted(path for path in work.iterdir() if path.is_dir() and any(path.iterdir()))
        self.staging.mkdir(exist_ok=True)

    def follow(self) -> None:
        """The chief names its folder, and the other processes, which wait here until then, take it."""
        self.work = self.team.share(self.work if self.team.is_chief else Path())
        self.staging = self.work / "output"
        if not all(self.team.gather(self.work.is_dir())):
            raise ParedownError(f"Not all machines can see {self.work}. Put -o on a file system that they share.")

    def free(self) -> int:
        """Bytes on the disk."""
        return shutil.disk_usage(self.work).free

    def check_room(self, needed: int) -> None:
        if (free := self.free()) < needed:
            raise ParedownError(
                f"The disk of {self.work.parent} has {format_bytes(free)} free, and this run needs "
                f"{format_bytes(needed)}. Free some space, or choose another -o."
            )

    def files(self) -> list[str]:
        return _listing(self.staging)

    def deliver(self) -> None:
        if self.output is None:
            return
        for name in self.files():
            with (self.staging / name).open("rb+") as file:
                os.fsync(file.fileno())
        self.finished.append(self.staging)
        self._check_free(self.output)  # another run may have taken it meanwhile
        replaced = self.work / _REPLACED
        try:
            if self.output.exists():
                self.output.rename(replaced)
            self.staging.rename(self.output)
        except BaseException:
            if replaced.exists():
                self.finished.insert(0, replaced)
                replaced.rename(self.output)
            raise
        self.finished.clear()

    @staticmethod
    def _check_apart(output: Path, inputs: Iterable[str]) -> None:
        for path in (Path(name).expanduser().resolve() for name in inputs if name):
            if path.exists() and (path.is_relative_to(output) or output.is_relative_to(path)):
                raise ParedownError(f"The output {output} overlaps the input {path}. Choose another -o.")

    def _check_free(self, output: Path) -> None:
        if not output.exists():
            return
        if not output.is_dir():
            raise ParedownError(f"The output {output} exists and is a file. Choose another -o.")
        if output == Path.cwd() or output.is_mount():
            raise ParedownError(f"The output {output} is the current folder or a mount point. Name a folder inside it.")
        if not any(output.iterdir()):
            return
        if not self.overwrite:
            raise ParedownError(f"The output folder {output} already exists. Choose another -o, or add --overwrite.")
        ours: list[str] = []
        with suppress(OSError, ValueError, LookupError, TypeError):
            ours = [RECORD, *json.loads((output / RECORD).read_bytes())["files"]]
        if others := [name for name in _listing(output) if name not in ours and Path(name).name not in _CLUTTER]:
            raise ParedownError(
                f"The output folder {output} holds {others[0]}, which paredown did not write, so --overwrite will not "
                "replace it. Move that away, or choose another -o."
            )


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _remove_lock(file: Path) -> None:
    with suppress(OSError):  # Windows removes it on release
        file.unlink()


def _listing(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_symlink() or not p.is_dir())
