"""From a row of a data set to a text or a chat."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from paredown.data.chats import Chat, to_chat, to_text
from paredown.data.columns import CHATS, LABELS, TEXTS, TURNS, TWO_TEXTS, cells_of, first_cell, listing, spelled
from paredown.data.json_rows import unpacked
from paredown.data.labels import to_label
from paredown.data.samples import Example, Whole
from paredown.errors import ParedownError

_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["']""")  # how a list of them starts, in a cell of a table


def to_documents(rows: Iterable[tuple[str, Any]], column: str | None, prompts: bool) -> Iterator[str | Chat]:
    """JSON may leave out an empty cell. It is put back, or an id might be taken for the row's text."""
    empty: dict[Any, None] = {}
    for where, row in rows:
        if isinstance(row, dict) and row.keys() != empty.keys():
            lacking = row.keys() < empty.keys() and not _has_content(cells_of(row))
            row, empty = (empty | row, empty) if lacking else (row, dict.fromkeys(row))
        yield (_to_prompt if prompts else _to_document)(row, column, where)


def _has_content(cells: Mapping[str, Any]) -> bool:
    return bool(cells.keys() & {*TEXTS, *CHATS}) or any(cells.keys() >= set(pair) for pair in (*TURNS, *TWO_TEXTS))


def _to_document(row: Any, column: str | None, where: str) -> str | Chat:
    """An empty document stands for a row with nothing in it."""
    if not isinstance(row, Mapping):
        return _text_or_chat(row, where)
    cells = cells_of(row)
    document = _from_cells(row, cells, column, where)
    label = first_cell(cells, LABELS)
    if not isinstance(document, str) or not document or not isinstance(label, int | float | str):
        return Whole(document) if type(document) is str else document
    example = document if isinstance(document, Example) else Example(document)
    example.label = to_label(int(label) if isinstance(label, int) else label)  # classes go by number here
    return example


def _to_prompt(row: Any, column: str | None, where: str) -> Chat:
    """A chat that awaits an answer. Any answer that the row has is dropped."""
    cells = cells_of(row)
    asked = next((prompt for prompt, _ in TURNS if prompt in cells), None)
    if asked and column is None and not cells.keys() & CHATS:
        document: str | Chat = (
            to_chat(cells[asked], where) if isinstance(cells[asked], list) else _question(cells, asked, where)
        )
    else:
        document = _to_document(row, column, where)
    if isinstance(document, str):
        document = (("user", document.strip()),)
    last = max((turn for turn, (role, content) in enumerate(document, 1) if role == "user" and content), default=0)
    return document[:last]


def _from_cells(row: Mapping[Any, Any], cells: dict[str, Any], column: str | None, where: str) -> str | Chat:
    if column is not None:
        if spelled(column) not in cells:
            raise ParedownError(
                f"{where} has no column {column!r}. Its columns are: {listing(row)}. Name one with --column."
            )
        return (_messages if spelled(column) in CHATS else _text_or_chat)(cells[spelled(column)], where)
    for name in CHATS:
        if cells.get(name) is not None:
            return _messages(cells[name], where)
    for prompt, answer in TURNS:
        if prompt in cells and answer in cells:
            return _pair(cells, prompt, answer, where)
    for names in TWO_TEXTS:
        if names[0] in cells and names[1] in cells:
            parts = tuple(to_text(cells[name], where) for name in names)
            example = Example("\n".join(parts).strip())
            example.parts = parts
            return example
    named = [name for name in TEXTS if name in cells]
    strings = (name for name, value in cells.items() if isinstance(value, str) and name not in LABELS)
    candidates = named or list(cells if len(cells) == 1 and not cells.keys() & LABELS else strings)
    if not candidates and (cells.keys() <= set(LABELS) or None in cells.values()):
        return ""
    if not named and len(candidates) != 1:
        raise ParedownError(
            f"{where}: it is not clear which column holds the text. The columns are: {listing(row)}. "
            "Name one with --column, or add a header if these are no names."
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


def _messages(cell: Any, where: str) -> str | Chat:
    if isinstance(cell, str) and _MESSAGES.match(cell) and isinstance(cell := unpacked(cell, where), str):
        raise ParedownError(f"{where}: the messages are not JSON. Save the table as JSON Lines or Parquet.")
    return _text_or_chat(cell, where)
