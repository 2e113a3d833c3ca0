"""An output folder appears whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import TracebackType

from paredown.errors import ParedownError

RECORD = "paredown.json"
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


class Delivery:
    """Builds the output in a private folder under DIR.work, and renames it into place.

    Creating one only checks DIR. After a failure, finished stages stay in DIR.work and all else is removed.
    """

    def __init__(self, output: str | None, overwrite: bool, inputs: Iterable[str]) -> None:
        self.output = Path(output).expanduser().resolve() if output else None
        self.overwrite = overwrite
        self.finished: list[Path] = []
        if self.output:
            self._check_apart(self.output, inputs)
            self._check_free(self.output)

    def __enter__(self) -> "Delivery":
        root = self.output.with_name(self.output.name + ".work") if self.output else None
        self.created = [folder for folder in (root, *root.parents) if not folder.exists()] if root else []
        try:
            if root:
                root.mkdir(parents=True, exist_ok=True)
            self.work = Path(tempfile.mkdtemp(prefix="run-", dir=root))
        except OSError as error:
            self._remove_created()
            raise ParedownError(f"{self.output} cannot be written: {error.strerror}. Choose another -o.") from error
        self.staging = self.work / "output"
        self.staging.mkdir()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error and self.output and self.finished:
            for folder in set(self.work.iterdir()) - set(self.finished):
                shutil.rmtree(folder, ignore_errors=True)
            error.add_note(f"Finished work is kept in {self.finished[-1]}")
        else:
            shutil.rmtree(self.work, ignore_errors=True)
            self._remove_created()

    def check_room(self, needed: int) -> None:
        if (free := shutil.disk_usage(self.work).free) < needed:
            raise ParedownError(
                f"The disk of {self.work.parent} has {free / 1e9:.2f} GB free, and this run needs "
                f"{needed / 1e9:.2f} GB. Free some space, or choose another -o."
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
        replaced = self.work / "replaced"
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

    def _remove_created(self) -> None:
        for folder in self.created:
            with suppress(OSError):  # not empty
                folder.rmdir()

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


def _listing(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_symlink() or not p.is_dir())
