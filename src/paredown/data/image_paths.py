"""Finds the image that a row names by its path."""

import os
import re
from functools import cached_property
from pathlib import Path

from paredown.data.folders import Skipped, plain_name, visible_files
from paredown.errors import ParedownError

_ADDRESS = re.compile(r"(\w\w+:)?//|data:", re.IGNORECASE)


def usual_root(table: Path) -> Path:
    """COCO keeps the images of annotations/captions_val2017.json in val2017."""
    coco = table.parent.parent / table.name[: len(plain_name(table).stem)].rpartition("_")[2]
    return coco if table.parent.name == "annotations" and coco.is_dir() else table.parent


class Finder:
    """A path starts in `root`, and a bare name may be anywhere below there. If `confined`, it must stay there."""

    def __init__(self, root: Path | None, confined: bool = False) -> None:
        self.root, self.confined = root, confined

    def find(self, name: str, where: str) -> Path:
        written = name.replace("\\", "/")
        if _ADDRESS.match(written):
            raise ParedownError(
                f"{where}: the image {name[:200]} is an address, and none is fetched. Save the images, and give paths."
            )
        if self.root is None or (self.confined and (Path(written).anchor or ".." in Path(written).parts)):
            raise ParedownError(
                f"{where} names the file {name[:200]}. Data from the hub may name only files in the folder --images."
            )
        # Unlike Path's, this test takes a name of any length.
        found = [path] if os.path.isfile(path := self.root / written) else self._by_name.get(name, [])  # noqa: PTH113
        if len(found) != 1:
            problem = f"is in {len(found)} folders below" if found else "is not in"
            raise ParedownError(
                f"{where}: the image {name[:200]} {problem} {self.root}. Name its folder with --images."
            )
        return found[0]

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        files: dict[str, list[Path]] = {}
        for file in visible_files(self.root, Skipped()) if self.root else ():
            files.setdefault(file.name, []).append(file)
        return files
