"""Streams the rows of a data set on the hub."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paredown.data.folders import is_data_name
from paredown.data.formats import Rows
from paredown.data.labels import naming_labels
from paredown.errors import ParedownError, first_line

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]*){0,2}")


def on_hub(source: str) -> bool:
    """Or else here. What can be neither is refused."""
    path = Path(source).expanduser()
    if not path.exists() and (not _NAME.fullmatch(source) or is_data_name(path) or path.parent.is_dir()):
        raise ParedownError(f"The data {source} does not exist. Give a file, a folder or a hub data set (owner/name).")
    return not path.exists()


def hub_rows(source: str, held_out: bool, notes: list[str], images: bool = False) -> Rows:
    """With `images`, those that are files of the data set are fetched."""
    import datasets

    name, config, chosen = [*source.split(":"), "", ""][:3]
    try:
        splits = datasets.load_dataset(name, config or None, streaming=True)
        if chosen and chosen not in splits:
            raise ValueError(f"it has the splits {', '.join(splits)}")
        if not chosen:
            preferred = ("test", "validation", "dev") if held_out else ("train",)
            chosen = next(split for split in (*preferred, *splits) if split in splits)
            notes.append(f"the split {chosen!r} was read")
        features = getattr(splits[chosen], "features", None)
        # To decode an image, `datasets` would open any path or address that a row names, in any format.
        rows = splits[chosen].decode(False) if features else splits[chosen]
        for number, row in enumerate(naming_labels(rows, features), 1):
            yield f"{source}, row {number}", {k: _fetched(cell, name) for k, cell in row.items()} if images else row
    except ParedownError:
        raise
    except Exception as error:  # the hub's clients share no base class of errors
        raise ParedownError(
            f"The data {source} is no file or folder here, and the hub did not supply it: {first_line(error)}. "
            "A hub data set is named owner/name[:config[:split]]."
        ) from error


def _fetched(cell: Any, name: str) -> Any:
    from datasets.utils.file_utils import xopen

    if isinstance(cell, list):
        return [_fetched(each, name) for each in cell]
    own = rf"(zip://((?!::).)+::)?hf://datasets/{re.escape(name)}[@/]((?!::|/\.\./).)+"
    if isinstance(cell, Mapping) and not cell.get("bytes") and re.fullmatch(own, str(cell.get("path")), re.IGNORECASE):
        with xopen(cell["path"], "rb") as file:
            return {"bytes": file.read()}
    return cell
