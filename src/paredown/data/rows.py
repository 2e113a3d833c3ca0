"""From a row of a data set to a text or a chat."""

from collections.abc import Mapping
from typing import Any

from paredown.data.chats import CHATS, Chat, to_chat, to_text
from paredown.data.samples import Example, Whole
from paredown.errors import ParedownError

_TEXTS = ("text", "content", "sentence")
_TWO_TEXTS = (("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"), ("text", "text_pair"))
_LABELS = ("label", "labels")
_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
)


def to_document(row: Any, column: str | None, where: str) -> str | Chat:
    """An empty document stands for a row with nothing in it."""
    if not isinstance(row, Mapping):
        return _text_or_chat(row, where)
    cells = {str(name).strip().lower(): value for name, value in row.items()}
    document = _from_cells(row, cells, column, where)
    label = next((cells[name] for name in _LABELS if name in cells), None)
    if not isinstance(document, str) or not document or not isinstance(label, int | float | str):
        return Whole(document) if type(document) is str else document
    example = document if isinstance(document, Example) else Example(document)
    example.label = label if isinstance(label, str) else int(label) if float(label).is_integer() else str(label)
    return example


def to_prompt(row: Any, column: str | None, where: str) -> Chat:
    """A chat that awaits an answer. Any answer that the row has is dropped."""
    cells = {str(name).strip().lower(): value for name, value in row.items()} if isinstance(row, Mapping) else {}
    asked = next((prompt for prompt, _ in _PAIRS if prompt in cells), None)
    if asked and column is None and not cells.keys() & CHATS:
        document: str | Chat = (
            to_chat(cells[asked], where) if isinstance(cells[asked], list) else _question(cells, asked, where)
        )
    else:
        document = to_document(row, column, where)
    if isinstance(document, str):
        document = (("user", document.strip()),)
    last = max((turn for turn, (role, content) in enumerate(document, 1) if role == "user" and content), default=0)
    return document[:last]


def _from_cells(row: Mapping[Any, Any], cells: dict[str, Any], column: str | None, where: str) -> str | Chat:
    if column is not None:
        if column.strip().lower() not in cells:
            raise ParedownError(f"{where} has no column {column!r}. Its columns are: {_names(row)}.")
        return _text_or_chat(cells[column.strip().lower()], where)
    for name in CHATS:
        if name in cells:
            return _text_or_chat(cells[name], where)
    for prompt, answer in _PAIRS:
        if prompt in cells and answer in cells:
            return _pair(cells, prompt, answer, where)
    for names in _TWO_TEXTS:
        if cells.keys() >= set(names):
            parts = tuple(to_text(cells[name], where) for name in names)
            example = Example("\n".join(parts).strip())
            example.parts = parts
            return example
    named = [name for name in _TEXTS if name in cells]
    strings = (name for name, value in cells.items() if isinstance(value, str) and name not in _LABELS)
    candidates = named or list(cells if len(cells) == 1 else strings)
    if not named and len(candidates) != 1:
        raise ParedownError(
            f"{where}: it is not clear which column holds the text. The columns are: {_names(row)}. "
            "Name one with --column."
        )
    return _text_or_chat(cells[candidates[0]], where)


def _pair(cells: Mapping[str, Any], prompt: str, answer: str, where: str) -> Chat:
    asked, answered = cells[prompt], cells[answer]
    if isinstance(asked, list) and isinstance(answered, list):
        return to_chat(asked + answered, where)
    question, text = _question(cells, prompt, where), to_text(answered, where)
    return (*question, ("assistant", text)) if text else ()


def _question(cells: Mapping[str, Any], prompt: str, where: str) -> Chat:
    parts = (to_text(part, where) for part in (cells[prompt], cells.get("input") or cells.get("context")))
    turn, system = ("user", "\n\n".join(filter(None, parts))), to_text(cells.get("system"), where)
    return (("system", system), turn) if system else (turn,)


def _text_or_chat(value: Any, where: str) -> str | Chat:
    return to_chat(value, where) if isinstance(value, list) else to_text(value, where)


def _names(row: Mapping[Any, Any]) -> str:
    return ", ".join(repr(name)[:40] for name in list(row)[:20])
