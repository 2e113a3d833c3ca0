"""Files of multiple-choice questions."""

import string
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from paredown.data.chats import to_text
from paredown.data.columns import CHOICES, KEYS, STEMS, cells_of, first_cell, is_blank, listing
from paredown.data.folders import Skipped, data_files, is_data_name
from paredown.data.formats import Rows, file_rows
from paredown.data.json_rows import unpacked
from paredown.data.reading import noted, public_name
from paredown.errors import ParedownError


@dataclass(frozen=True)
class Question:
    text: str
    choices: tuple[str, ...]
    label: int


def holds_choices(source: str) -> bool:
    where, row = next(_rows(source, Skipped()), ("", None)) if _is_file(source) else ("", None)
    cells = cells_of(row)
    return all(cells.keys() & names for names in (STEMS, KEYS)) and _choices(cells, where) is not None


def read_choices(source: str, notes: list[str]) -> list[Question]:
    """Whatever is left out goes into the `notes`."""
    if not _is_file(source):
        raise ParedownError(f"{source} is no data file. Questions are rows of JSON Lines, JSON, CSV or Parquet.")
    rows = list(_rows(source, skipped := Skipped()))
    questions = [_question(cells_of(row), where) for where, row in rows if not is_blank(row)]
    if not questions:
        raise ParedownError(f"{source} has no questions. Give a file with some, or leave it out.")
    skipped["empty rows were skipped"] += len(rows) - len(questions)
    notes += noted(public_name(source), skipped)
    return questions


def _is_file(source: str) -> bool:
    return (path := Path(source).expanduser()).is_file() and is_data_name(path)


def _rows(source: str, skipped: Skipped) -> Rows:
    return (row for file in data_files(Path(source).expanduser(), skipped) for row in file_rows(file, skipped))


def _question(cells: dict[str, Any], where: str) -> Question:
    text, label = first_cell(cells, STEMS), first_cell(cells, KEYS)
    label = int(label) if isinstance(label, float) and label.is_integer() else label  # as pandas saves a 1
    if not str(text or "").strip() or label is None or (listed := _choices(cells, where)) is None:
        raise ParedownError(
            f"{where} is no multiple-choice question. It needs the columns question, choices (or A, B, ...) and label, "
            f"and has: {listing(cells)}."
        )
    keys: list[Any] = []
    if isinstance(listed, Mapping):  # ARC's
        parts = cells_of(listed)
        keys, listed = list(parts.get("label", listed)), parts.get("text", list(listed.values()))
    choices, written = tuple(str(choice).strip() for choice in listed), str(label).strip()
    numbers, letters = list(map(str, range(len(choices)))), string.ascii_uppercase[: len(choices)]
    # In a column named label, a number is a place. An answer may well be a number itself.
    ways = [numbers] if isinstance(label, int) and not keys else [list(map(str, keys)), [*letters], choices, numbers]
    ways = ways if "answer" in cells and "label" not in cells else sorted(ways, key=lambda way: way is choices)
    spellings = written, written.upper(), written.removesuffix(".0")
    place = next((way.index(each) for each in spellings for way in ways if each in way), None)
    if place is None or len(choices) < 2 or not all(choices):
        raise ParedownError(
            f"{where} needs two choices or more, none of them empty, and a label that is one's number from 0, its "
            f"letter or its text. It has {len(choices)}, and the label {label!r:.40}."
        )
    return Question(to_text(text, where).strip(), choices, place)


def _choices(cells: dict[str, Any], where: str) -> Any:
    listed = unpacked(first_cell(cells, CHOICES), where)
    if listed is None and {"a", "b"} <= cells.keys():
        listed = [to_text(cells[letter], where) for letter in takewhile(cells.__contains__, string.ascii_lowercase)]
        while listed and not listed[-1]:  # only at the end: a gap would shift the letters after it
            listed.pop()
    return listed if isinstance(listed, list | Mapping) else None
