"""Files of multiple-choice questions."""

import json
import string
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paredown.data.chats import to_text
from paredown.data.reading import file_rows, is_data_file
from paredown.errors import ParedownError

_QUESTIONS, _CHOICES = ("question", "goal", "query", "prompt"), ("choices", "options")
_LABELS = ("label", "answer", "answerkey", "gold", "answer_index")


@dataclass(frozen=True)
class Question:
    text: str
    choices: tuple[str, ...]
    label: int


def holds_choices(source: str) -> bool:
    if not is_data_file(path := Path(source).expanduser()):
        return False
    cells = _cells(next(file_rows(path), ("", None))[1])
    return all(any(name in cells for name in names) for names in (_QUESTIONS, _LABELS)) and _choices(cells) is not None


def read_choices(source: str) -> list[Question]:
    if not is_data_file(path := Path(source).expanduser()):
        raise ParedownError(f"{source} is no data file. Questions are rows of JSON Lines, JSON, CSV or Parquet.")
    rows = [(where, _cells(row)) for where, row in file_rows(path)]
    if not rows:
        raise ParedownError(f"{source} has no questions. Give a file with some, or leave it out.")
    return [_question(cells, where) for where, cells in rows]


def _question(cells: dict[str, Any], where: str) -> Question:
    text, label = (next((cells[name] for name in names if name in cells), None) for names in (_QUESTIONS, _LABELS))
    label = int(label) if isinstance(label, float) and label.is_integer() else label  # as pandas saves a 1
    if not str(text or "").strip() or label is None or (listed := _choices(cells)) is None:
        raise ParedownError(
            f"{where} is no multiple-choice question. It needs the columns question, choices (or A, B, ...) and label, "
            f"and has: {', '.join(map(repr, list(cells)[:20])) or 'none'}."
        )
    keys: list[Any] = []
    if isinstance(listed, Mapping):  # ARC's
        keys, listed = list(listed.get("label", listed)), listed.get("text", list(listed.values()))
    choices, written = tuple(str(choice).strip() for choice in listed), str(label).strip()
    numbers, letters = list(map(str, range(len(choices)))), string.ascii_uppercase[: len(choices)]
    # In a column named label, a number is a place. An answer may well be a number itself.
    ways = [numbers] if isinstance(label, int) and not keys else [list(map(str, keys)), [*letters], choices, numbers]
    ways = ways if "answer" in cells and "label" not in cells else sorted(ways, key=lambda way: way is choices)
    place = next((way.index(written) for way in ways if written in way), None)
    if place is None or len(choices) < 2 or not all(choices):
        raise ParedownError(
            f"{where} needs two choices or more, none of them empty, and a label that is one's number from 0, its "
            f"letter or its text. It has {len(choices)}, and the label {label!r:.40}."
        )
    return Question(to_text(text, where).strip(), choices, place)


def _cells(row: Any) -> dict[str, Any]:
    return {str(name).strip().lower(): value for name, value in row.items()} if isinstance(row, Mapping) else {}


def _choices(cells: dict[str, Any]) -> Any:
    listed = next((cells[name] for name in _CHOICES if name in cells), None)
    if isinstance(listed, str):  # a list, in a cell of a CSV file
        try:
            listed = json.loads(listed)
        except ValueError:
            return None
    if listed is None and {"a", "b"} <= cells.keys():
        return [cells[letter] for letter in string.ascii_lowercase[:10] if cells.get(letter) not in (None, "")]
    return listed if isinstance(listed, list | Mapping) else None
