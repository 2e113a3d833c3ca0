"""Tells from a table's start what divides its cells, and which row is its header."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from paredown.data.columns import KNOWN, spelled

SAMPLE, _SAMPLED_ROWS = 500_000, 500  # characters and rows
_MOST_ABOVE = {False: 50, True: 5}  # rows above the header, by whether it has a single column
_NO_DELIMITER = "\0"  # which no text holds. In a single column, commas are text
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)  # Excel's first line
_NAME = re.compile(r"(?![\d.]+\Z)[\w#][\w.#/()-]{0,39}( [\w#/()-]{1,20}){0,2}(?<!\.)")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    quoted: bool = True
    above: int = 0  # rows before the header that are not blank

    def reader(self, lines: Iterable[str]) -> Any:
        """Strict, or a stray quote would swallow the rows after it."""
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=True, strict=True)


@dataclass(frozen=True)
class _Trial:
    layout: Layout
    header: list[str]
    hits: tuple[bool, int]
    sound: bool  # its quotes are in order
    regular: float  # the share of the rows below that are as wide as the header

    @property
    def is_wide(self) -> bool:
        """It has several columns, and not just a line of text with a comma."""
        named = any(self.hits) or (not self.layout.above and are_names(self.header))
        return len(self.header) > 1 and (named or self.regular >= 0.5)


def layout_of(sample: str, tabs: bool, wanted: str | None) -> Layout:
    """Spreadsheets save any of four delimiters under either ending. Where several fit, the ending decides."""
    delimiters = "\t,;|" if tabs else ",;\t|"
    if declared := _DECLARED.match(sample):
        delimiters, sample = declared[1], sample[declared.end() :]
    layouts = [*map(Layout, delimiters), *[Layout("\t", quoted=False)] * ("\t" in delimiters)]  # as GLUE's are
    trials = (_tried(layout, sample, wanted) for layout in layouts)
    best = max(
        (t for t in trials if t.is_wide), key=lambda t: (t.hits, t.sound, t.regular, len(t.header)), default=None
    )
    single = _tried(Layout(_NO_DELIMITER), sample, wanted)
    if tabs and not single.sound:
        single = _tried(Layout(_NO_DELIMITER, quoted=False), sample, wanted)
    # A word such as "Sentences" above a table with a header of its own is a title.
    titled = best and best.regular == 1 and are_names(best.header) and not single.hits[0]
    layout = single.layout if best is None or (single.hits > best.hits and not titled) else best.layout
    return replace(layout, above=layout.above + bool(declared))


def are_names(row: list[str]) -> bool:
    """Up to three words each, which are no number and no sentence."""
    return all(_NAME.fullmatch(cell.strip()) for cell in row if cell.strip())


def filled(row: list[str]) -> int:
    return sum(map(bool, map(str.strip, row)))


def _tried(layout: Layout, sample: str, wanted: str | None) -> _Trial:
    rows: list[list[str]] = []
    text, sound = io.StringIO(sample), True
    try:
        rows += itertools.islice(filter(filled, layout.reader(text)), _SAMPLED_ROWS)
    except csv.Error:
        sound = text.tell() > SAMPLE - 10  # the sample may end inside a cell
    if not rows:
        return _Trial(layout, [], (False, 0), sound, 0)
    place = _named_header(rows, wanted, single=layout.delimiter == _NO_DELIMITER)
    place = _full_header(rows) if place is None else place
    below = rows[place + 1 :]
    regular = sum(len(row) == len(rows[place]) for row in below) / max(1, len(below))
    return _Trial(replace(layout, above=place), rows[place], _hits(rows[place], wanted), sound, regular)


def _named_header(rows: Sequence[list[str]], wanted: str | None, single: bool) -> int | None:
    """The first row with the most names that are known. What stands above a header has two cells at most."""
    if any(_hits(rows[0], wanted)) and _width(rows[0]) > 2 and _full_header(rows) == 0:
        return 0
    first = enumerate(rows[: _MOST_ABOVE[single] + 1])
    places = (at for at, row in first if (single or len(row) > 1) and any(_hits(row, wanted)))
    heads = (at for at in places if not _is_data(rows, at, wanted))
    return max(heads, key=lambda at: (_hits(rows[at], wanted), _width(rows[at])), default=None)


def _is_data(rows: Sequence[list[str]], place: int, wanted: str | None) -> bool:
    """With one cell such as "question", which other rows have too, or which stands beside no names."""
    if not place or _hits(row := rows[place], wanted) > (False, 1):
        return False
    at = next(at for at, cell in enumerate(row) if spelled(cell) in KNOWN)
    return not are_names(row) or any(other != row and other[at : at + 1] == [row[at]] for other in rows)


def _full_header(rows: Sequence[list[str]]) -> int:
    """The first row that is as full as most. A title has fewer cells."""
    counts = Counter(map(filled, rows))
    usual = max(counts, key=lambda count: (counts[count], count))
    return next(place for place, row in enumerate(rows) if _width(row) >= usual)


def _width(row: list[str]) -> int:
    """pandas' index has no name."""
    return filled(row) + (not row[0])


def _hits(row: list[str], wanted: str | None) -> tuple[bool, int]:
    """Whether it has the column that is `wanted`, and how many names that are known."""
    names = set(map(spelled, row))
    return wanted in names, len(names & KNOWN)
