"""The rows of JSON and JSON Lines, which stream however they are laid out in lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

from paredown.data import limits
from paredown.data.columns import cells_of
from paredown.data.folders import File, ending
from paredown.data.streams import chunks
from paredown.errors import ParedownError, first_line

_MARK = re.compile(r"[^\s\ufeff\x1a]")  # files that were joined keep their BOMs, and DOS ends one with Ctrl-Z
_LIST = re.compile(r'\s*(\[\s*["{\d\]-]|\{\s*"(text|label)"\s*:\s*\[)')  # or ARC's two lists of choices
_MARGIN = 16  # characters: a number, a keyword or an escape that ends this near to a chunk's end may go on
_decode = json.JSONDecoder().raw_decode


def json_rows(file: File) -> Iterator[tuple[str, Any]]:
    """The items of an array, or else each value. `datasets` and pandas write JSON Lines under either ending."""
    scanner, whole = _Scanner(file), ending(file) == ".json"
    limit = limits.JSON_OBJECT if whole else limits.ROW
    while mark := scanner.peek():
        if mark == "[":
            yield from _chat_or_rows(scanner)
        else:
            yield scanner.where, scanner.value(limit)
        limit = limits.ROW


def unpacked(cell: Any, where: str) -> Any:
    """A table holds a list as JSON in a cell. Any other cell stays as it is."""
    if not (isinstance(cell, str) and _LIST.match(cell)):
        return cell
    try:
        return _shallow(json.loads(cell), where)
    except RecursionError:
        raise _too_deep(where) from None
    except ParedownError:
        raise
    except ValueError:
        return cell


def _chat_or_rows(scanner: "_Scanner") -> Iterator[tuple[str, Any]]:
    """In JSON Lines, a list is the messages of one chat, or else an array that was saved under that ending."""
    where, start, items = scanner.where, scanner.offset, scanner.items()
    if (first := next(items, None)) is None:
        yield where, None
    elif (keys := cells_of(first[1]).keys()) >= {"role", "content"} or keys >= {"from", "value"}:
        messages = [first[1]]
        for _, message in items:
            if scanner.offset - start > limits.ROW:
                raise limits.too_long(where, limits.ROW)
            messages.append(message)
        yield where, messages
    else:
        yield first
        yield from items


class _Scanner:
    """Holds no more of a file than the value that it is at."""

    def __init__(self, file: File) -> None:
        self.name, self.chunks = str(file), chunks(file)
        self.text, self.at, self.dropped, self.line, self.ended = "", 0, 0, 1, False

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    @property
    def offset(self) -> int:
        return self.dropped + self.at

    def peek(self) -> str:
        """Goes on to the next character that is no space. Empty at the end."""
        while not (found := _MARK.search(self.text, self.at)):
            self._advance(len(self.text))
            if self.ended:
                return ""
            self._extend(1)
        self._advance(found.start())
        return found[0]

    def items(self) -> Iterator[tuple[str, Any]]:
        """Of the array that it is at."""
        self.at += 1
        number = 0
        while self.peek() != "]":
            number += 1
            yield f"{self.where}, row {number}", self.value(limits.ROW)
            if (mark := self.peek()) not in (",", "]"):
                raise self.refusal("Expecting ',' or ']'")
            self.at += mark == ","
        self.at += 1

    def value(self, limit: int) -> Any:
        while (found := self._whole_value()) is None:
            if (held := len(self.text) - self.at) > limit + _MARGIN:
                raise limits.too_long(self.where, limit)
            self._extend(min(3 * held, limit + _MARGIN + 1 - held))  # by multiples, so that time stays linear
        value, end = found
        if end - self.at > limit:
            raise limits.too_long(self.where, limit)
        if self.text.count("[", self.at, end) + self.text.count("{", self.at, end) > limits.NESTING:
            _shallow(value, self.where)
        self._advance(end)
        return value

    def refusal(self, reason: str) -> ParedownError:
        return ParedownError(f"{self.where} is not JSON: {reason}. Mend or remove it.")

    def _whole_value(self) -> tuple[Any, int] | None:
        """With its end. None if it may go on in the next chunk."""
        try:
            found = _decode(self.text, self.at)
        except json.JSONDecodeError as error:
            if not self.ended and (error.msg.startswith("Unterminated") or error.pos > len(self.text) - _MARGIN):
                return None
            further = self.text.count("\n", self.at, error.pos)
            reason = error.msg.removesuffix(" at").removesuffix(" starting")
            raise self.refusal(reason + f" in line {self.line + further}" * bool(further)) from None
        except RecursionError:
            raise _too_deep(self.where) from None
        except ValueError as error:  # a number of thousands of digits
            raise self.refusal(first_line(error)) from None
        return found if self.ended or found[1] <= len(self.text) - _MARGIN else None

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _extend(self, characters: int) -> None:
        parts = [self.text[self.at :]]
        self.text, self.at, self.dropped = "", 0, self.offset
        while len(parts) == 1 or (characters > 0 and not self.ended):
            parts.append(next(self.chunks, ""))
            self.ended, characters = not parts[-1], characters - len(parts[-1])
        self.text = "".join(parts)


def _shallow(value: Any, where: str) -> Any:
    level = [value]
    for _ in range(limits.NESTING + 1):
        if not (level := [each for each in level if isinstance(each, list | dict)]):
            return value
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]
    raise _too_deep(where)


def _too_deep(where: str) -> ParedownError:
    return ParedownError(f"{where} is nested deeper than the limit of {limits.NESTING} levels. Mend or remove it.")
