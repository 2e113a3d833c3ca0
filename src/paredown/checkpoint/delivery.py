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
from paredown.processes import ALONE, Team

RECORD = "paredown.json"
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


class Delivery:
    """Builds the output in a private folder under DIR.work, and renames it into place.

    Creating one only checks DIR. After a failure, finished stages stay in DIR.work and all else is removed.
    Of several processes, only the chief's writes anything.
    """

    def __init__(self, output: str | None, overwrite: bool, inputs: Iterable[str], team: Team = ALONE) -> None:
        self.team = team
        self.output = Path(output).expanduser().resolve() if output else None
        self.overwrite = overwrite
        self.finished: list[Path] = []
        if self.output:
            self._check_apart(self.output, inputs)
            self._check_free(self.output)
        elif team.size > 1:
            raise ParedownError("Several processes need an output folder that all of them can reach. Give output=.")
        team.gather(None)  # so that the chief cannot deliver before all have found the place free

    def __enter__(self) -> "Delivery":
        if not self.team.is_chief:
            return self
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
        if not self.team.is_chief:
            return
        if error and self.output and self.finished:
            for folder in set(self.work.iterdir()) - set(self.finished):
                shutil.rmtree(folder, ignore_errors=True)
            error.add_note(f"Finished work is kept in {self.finished[-1]}")
        else:
            shutil.rmtree(self.work, ignore_errors=True)
            self._remove_created()

    def adopt(self, work: Path) -> None:
        """Go on in the folder of an earlier run. Whatever that holds is kept through a further failure."""
        shutil.rmtree(self.work)
        self.created.append(work.parent)
        self.work, self.staging = work, work / "output"
        self.finished += sorted(path for path in work.iterdir() if path.is_dir() and any(path.iterdir()))
        self.staging.mkdir(exist_ok=True)

    def follow(self) -> None:
        """The chief names its folder, and the other processes, which wait here until then, take it."""
        self.work = self.team.share(self.work if self.team.is_chief else Path())
        self.staging = self.work / "output"
        if not all(self.team.gather(self.work.is_dir())):
            raise ParedownError(f"Not all machines can see {self.work}. Put -o on a file system that they share.")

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
