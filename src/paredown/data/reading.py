"""Reads what `--data` names, a window at a time: a file, a folder or a hub data set."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from paredown.data.folders import Skipped, data_files, stored_size, with_endings
from paredown.data.formats import Rows, file_rows
from paredown.data.hub import hub_rows, on_hub
from paredown.data.rows import to_documents
from paredown.data.samples import Document, length
from paredown.data.scenes import Scene, merged
from paredown.errors import ParedownError

LOCAL_WINDOW, _HUB_WINDOW = 250_000_000, 20_000_000  # characters that are held at a time
_OPEN_FILES = 128


@dataclass(frozen=True)
class Reading:
    name: str
    documents: list[Document]  # the first window
    notes: list[str]  # on whatever was left out
    # Reads any further windows, anew on each call, and counts what it leaves out of them.
    later: Callable[[Skipped], Iterable[list[Document]]] | None = None


def read(source: str, column: str | None, held_out: bool = False, prompts: bool = False) -> Reading:
    """The documents of one source. As `prompts`, each row and each line of a text file is a chat to be answered."""
    notes: list[str] = []
    openers: list[Callable[[Skipped], Rows]]
    if on_hub(source):
        size, at_once, openers = _HUB_WINDOW, 1, [lambda _: hub_rows(source, held_out, notes)]
    else:
        files = data_files(Path(source).expanduser(), unread := Skipped())
        notes += counted(unread)
        size, openers = LOCAL_WINDOW, [partial(file_rows, file, column=column, by_line=prompts) for file in files]
        # Much of such a file may be held while it is open.
        held = max(map(stored_size, with_endings(files, (".json", ".parquet"))), default=0)
        at_once = max(1, min(_OPEN_FILES, size // (4 * held + 1)))

    def documents(rows: Callable[[Skipped], Rows], skipped: Skipped) -> Iterator[Document]:
        return to_documents(rows(skipped), column, prompts)

    return windowed(source, [partial(documents, rows) for rows in openers], size, at_once, notes, held_out or prompts)


def windowed(
    source: str,
    files: Sequence[Callable[[Skipped], Iterator[Document]]],
    size: int,
    at_once: int,
    notes: list[str],
    first_only: bool,
) -> Reading:
    def windows(skipped: Skipped) -> Iterator[list[Document]]:
        return _windows((documents(skipped) for documents in files), size, at_once)

    def later(skipped: Skipped) -> Iterator[list[Document]]:
        next(rest := windows(skipped))
        skipped.clear()  # the first window has its notes
        return (_tidied(window, skipped) for window in rest)

    rows = next(windows(skipped := Skipped()), [])
    if not (documents := _tidied(rows, skipped)):
        raise ParedownError(f"The data {source} is empty. Give data with something in it, or leave it out.")
    name, characters = public_name(source), sum(map(length, rows))
    said = notes + counted(skipped)
    if characters >= size and first_only:
        amount = f"{len(rows):,} rows" if isinstance(documents[0], Scene) else f"{characters:,} characters"
        said.append(f"only the first {amount} were read")
    return Reading(name, documents, [f"{name}: {note}." for note in said], later if characters >= size else None)


def counted(skipped: Skipped) -> list[str]:
    return [f"{count:,} {words}" for words, count in skipped.items() if count]


def noted(name: str, skipped: Skipped) -> list[str]:
    return [f"{name}: {note}." for note in counted(skipped)]


def public_name(source: str) -> str:
    """How a path appears in files that may be shared: without the folders that lead to it on this machine."""
    path = Path(source)
    outside = path.is_absolute() or source.startswith("~") or ".." in path.parts
    return Path(os.path.normpath(path)).name if outside else source


def _windows(files: Iterable[Iterator[Document]], size: int, at_once: int) -> Iterator[list[Document]]:
    """Of `size` characters, but for the last. The files take turns, and within a window each keeps its order."""
    waiting = enumerate(files)
    turns = deque(itertools.islice(waiting, at_once))
    while turns:
        parts: dict[int, list[Document]] = {}
        room = size
        while turns and room > 0:
            number, documents = turns.popleft()
            if (document := next(documents, None)) is None:
                turns.extend(itertools.islice(waiting, 1))
            else:
                parts.setdefault(number, []).append(document)
                room -= length(document)
                turns.append((number, documents))
        yield [document for number in sorted(parts) for document in parts[number]]


def _tidied(rows: list[Document], skipped: Skipped) -> list[Document]:
    filled: list[Any] = [*filter(None, rows)]
    documents: list[Any] = merged(filled) if filled and isinstance(filled[0], Scene) else filled
    skipped["empty rows were skipped"] += len(rows) - len(filled)
    skipped["rows were joined to an earlier one with the same image or text"] += len(filled) - len(documents)
    return documents
