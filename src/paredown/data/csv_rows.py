"""The rows of CSV and TSV, as spreadsheets and people save them."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator

from paredown.data import limits
from paredown.data.columns import KNOWN, spelled
from paredown.data.csv_layout import SAMPLE, Layout, are_names, layout_of
from paredown.data.folders import File, Skipped, ending
from paredown.data.streams import chunks, lines
from paredown.errors import ParedownError


def csv_rows(file: File, column: str | None, skipped: Skipped) -> Iterator[tuple[str, dict[str, str]]]:
    csv.field_size_limit(2**31 - 1)
    wanted = spelled(column) if column else None
    layout = layout_of(next(chunks(file, SAMPLE), ""), ending(file) == ".tsv", wanted)
    rows = _records(file, layout)
    skipped["lines above a header were skipped"] += len(list(itertools.islice(rows, layout.above)))
    if (first := next(rows, None)) is None:
        return
    where, header = first
    if len(header) == 1 and spelled(header[0]) not in {*KNOWN, wanted}:
        if are_names(header):
            skipped["first lines were taken for the name of a table's only column"] += 1
        else:
            skipped["tables of one column had no header, so each line was read as a row"] += 1
            rows, header = itertools.chain([first], rows), ["text"]
    _check_names(header, wanted, where)
    names, width = [name if name.strip() else "" for name in header], len(header)
    for where, cells in rows:
        if len(cells) > width and any(map(str.strip, cells[width:])):
            raise ParedownError(
                f"{where} has {len(cells)} cells under a header of {width}. "
                f"A header must name the columns, and text with {layout.delimiter!r} in it needs quotes."
            )
        if cells == header:  # in tables that were joined
            skipped["repeated headers were skipped"] += 1
            continue
        row = dict(zip(names, cells + [""] * (width - len(cells)), strict=False))
        row.pop("", None)  # pandas' index, or what a spreadsheet has to the right of the table
        yield where, row


def _check_names(header: list[str], wanted: str | None, where: str) -> None:
    for name, count in Counter(map(spelled, header)).items():
        if count > 1 and name in ({wanted} if wanted else KNOWN):
            raise ParedownError(f"{where} has {count} columns named {name!r}. Rename all but one.")


def _records(file: File, layout: Layout) -> Iterator[tuple[str, list[str]]]:
    """Those that are not blank, each with the line in which it starts."""
    name, start, size = str(file), 1, 0

    def bounded() -> Iterator[str]:
        nonlocal size
        for line in lines(file):
            if (size := size + len(line)) > limits.ROW + 1:
                raise limits.too_long(f"{name}, line {start}", limits.ROW)
            yield line

    reader = layout.reader(bounded())
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield f"{name}, line {start}", cells
            start, size = reader.line_num + 1, 0
    except csv.Error as error:
        raise ParedownError(
            f'{name}, line {start} has a quote that does not end with its cell. Put the cell in quotes, and write "" '
            "for each quote in it."
        ) from error
