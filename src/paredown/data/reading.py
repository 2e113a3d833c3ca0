"""Reads what `--data` names: a file, a folder or a hub data set."""

import csv
import gzip
import itertools
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from paredown.data.rows import to_document, to_prompt
from paredown.data.samples import Document, length
from paredown.data.scenes import Named, Scene
from paredown.errors import ParedownError, first_line

Rows = Iterator[tuple[str, Any]]  # where it stands, and the row

_TEXT_PIECE = 2_000_000  # characters of a text file in one document
LOCAL_WINDOW, _HUB_WINDOW = 250_000_000, 20_000_000  # characters that are held at a time
_OPEN_FILES = 128
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]*){0,2}")


@dataclass(frozen=True)
class Reading:
    name: str
    documents: list[Document]  # the first window
    notes: list[str]  # on whatever was left out
    later: Callable[[], Iterable[list[Document]]] | None = None  # reads any further windows, anew on each call


def read(source: str, column: str | None, held_out: bool = False, prompts: bool = False) -> Reading:
    """The documents of one source. As `prompts`, each row and each line of a text file is a chat to be answered."""
    path = Path(source).expanduser()
    notes: list[str] = []
    if on_hub(source):
        size, at_once, openers = _HUB_WINDOW, 1, [partial(hub_rows, source, held_out, notes)]
    else:
        files = _files(path, notes)
        size, openers = LOCAL_WINDOW, [partial(file_rows, file, prompts) for file in files]
        # A JSON array, or a row group of Parquet, is held whole while its file is open.
        held = [file.stat().st_size for file in files if {".json", ".parquet"} & {*map(str.lower, file.suffixes)}]
        at_once = max(1, min(_OPEN_FILES, size // (4 * max(held, default=0) + 1)))

    def documents(rows: Callable[[], Rows]) -> Iterator[Document]:
        return ((to_prompt if prompts else to_document)(row, column, where) for where, row in rows())

    return windowed(source, [partial(documents, rows) for rows in openers], size, at_once, notes, held_out or prompts)


def on_hub(source: str) -> bool:
    """Or else here. What can be neither is refused."""
    path = Path(source).expanduser()
    if not path.exists() and not (_HUB_NAME.fullmatch(source) and _reader(path) is None and not path.parent.is_dir()):
        raise ParedownError(f"The data {source} does not exist. Give a file, a folder or a hub data set (owner/name).")
    return not path.exists()


def windowed(
    source: str,
    files: Sequence[Callable[[], Iterator[Document]]],
    size: int,
    at_once: int,
    notes: list[str],
    first_only: bool,
    tidy: Callable[[Iterable[Any]], list[Any]] = list,
) -> Reading:
    """`tidy` is given the documents of each window."""

    def windows() -> Iterator[list[Document]]:
        return _windows((documents() for documents in files), size, at_once)

    def later() -> Iterator[list[Document]]:
        return (tidy(filter(None, window)) for window in itertools.islice(windows(), 1, None))

    rows = next(windows(), [])
    if not (documents := [*filter(None, rows)]):
        raise ParedownError(f"The data {source} is empty. Give data with something in it, or leave it out.")
    name, characters = public_name(source), sum(map(length, documents))
    if len(rows) > len(documents):
        notes.append(f"{len(rows) - len(documents)} empty rows were skipped")
    if characters >= size and first_only:
        amount = f"{len(documents):,} rows" if isinstance(documents[0], Scene) else f"{characters:,} characters"
        notes.append(f"only the first {amount} were read")
    return Reading(name, tidy(documents), [f"{name}: {n}." for n in notes], later if characters >= size else None)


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


def public_name(source: str) -> str:
    """How a path appears in files that may be shared: without the folders that lead to it on this machine."""
    path = Path(source)
    outside = path.is_absolute() or source.startswith("~") or ".." in path.parts
    return Path(os.path.normpath(path)).name if outside else source


def visible_files(path: Path) -> list[Path]:
    """The file itself, or all below a folder that are not hidden."""
    if not path.is_dir():
        return [path]
    visible = (file for file in path.rglob("*") if not any(p[0] == "." for p in file.relative_to(path).parts))
    return sorted(file for file in visible if file.is_file())


def _files(path: Path, notes: list[str]) -> list[Path]:
    found = visible_files(path)
    files = [file for file in found if _reader(file)]
    if not files:
        problem = "holds no data files" if path.is_dir() else "is not a known kind of data file"
        raise ParedownError(f"{path} {problem}. Data files end in {', '.join(_READERS)}, or in those and .gz.")
    if len(files) < len(found):
        notes.append(f"{len(found) - len(files)} files of other kinds were skipped")
    return files


def is_data_file(path: Path) -> bool:
    return path.is_file() and _reader(path) is not None


def _reader(path: Path) -> Callable[[Path], Rows] | None:
    return _READERS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def file_rows(path: Path, by_line: bool = False, ending: str | None = None) -> Rows:
    reader = _READERS[ending] if ending else _reader(path)
    assert reader
    try:
        yield from _text(path, by_line) if reader is _text else reader(path)
    except ParedownError:
        raise
    except UnicodeError as error:
        raise ParedownError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError, ValueError, csv.Error) as error:
        raise ParedownError(f"{path} cannot be read: {first_line(error)}.") from error


def _open(path: Path) -> IO[str]:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def _text(path: Path, by_line: bool = False) -> Rows:
    with _open(path) as file:
        for piece in filter(str.strip, file) if by_line else iter(partial(file.read, _TEXT_PIECE), ""):
            if "\0" in piece:
                raise UnicodeError
            yield str(path), piece


def _json_lines(path: Path) -> Rows:
    with _open(path) as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield f"{path}, line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise ParedownError(f"{path}, line {number} is not JSON: {error.msg}. Mend or remove it.") from error


def _json(path: Path) -> Rows:
    with _open(path) as file:
        first, *more = [*itertools.islice(filter(str.strip, file), 2)] or ["[]"]
    try:
        rows = json.loads(first)
    except json.JSONDecodeError:
        with _open(path) as file:
            rows, more = json.load(file), []
    del first
    if more:
        yield from _json_lines(path)  # `datasets` and pandas write JSON Lines under this ending
        return
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield f"{path}, row {number}", row


def _table(path: Path) -> Rows:
    csv.field_size_limit(2**31 - 1)
    with _open(path) as file:
        names = next((line for line in file if line.strip()), "")
        file.seek(0)
        # Spreadsheets save any of these under either ending. With one column, the ending decides.
        delimiter = max("\t,;|" if ".tsv" in path.name.lower() else ",;\t|", key=names.count)
        rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        filled = (row for row in rows if any(cell.strip() for cell in row))
        header = next(filled, [])
        for row in filled:
            where = f"{path}, line {rows.line_num}"
            if any(row[len(header) :]):
                raise ParedownError(
                    f"{where} has {len(row)} cells under a header of {len(header)}. "
                    "The first row must name the columns, and text with commas needs quotes."
                )
            yield where, dict(zip(header, row + [""] * len(header), strict=False))


def _parquet(path: Path) -> Rows:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(path)
    features = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
    rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
    for number, row in enumerate(_naming_labels(rows, features), 1):
        yield f"{path}, row {number}", row


def _naming_labels(rows: Iterable[dict[str, Any]], features: Any) -> Iterator[dict[str, Any]]:
    """`datasets` stores a label as a number, and the names of all classes apart."""
    listed = {
        column: tuple(names)
        for column, kind in (features or {}).items()
        if (names := kind.get("names") if isinstance(kind, dict) else getattr(kind, "names", None))
    }
    for row in rows:
        known = {key: names for key, names in listed.items() if row.get(key) in range(len(names))}
        yield row | {key: Named.of(row[key], names) for key, names in known.items()}


def hub_rows(source: str, held_out: bool, notes: list[str]) -> Rows:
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
        for number, row in enumerate(_naming_labels(splits[chosen], getattr(splits[chosen], "features", None)), 1):
            yield f"{source}, row {number}", row
    except ParedownError:
        raise
    except Exception as error:  # the hub's clients share no base class of errors
        raise ParedownError(
            f"The data {source} is no file or folder here, and the hub did not supply it: {first_line(error)}. "
            "A hub data set is named owner/name[:config[:split]]."
        ) from error


_READERS: dict[str, Callable[[Path], Rows]] = {
    ".txt": _text,
    ".md": _text,
    ".jsonl": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
