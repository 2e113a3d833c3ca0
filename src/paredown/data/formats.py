"""The rows of a data file of any format, each with its place."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from paredown.data.csv_rows import csv_rows
from paredown.data.folders import TEXTS, File, Skipped, ending
from paredown.data.json_rows import json_rows
from paredown.data.parquet_rows import parquet_rows
from paredown.data.streams import chunks, lines
from paredown.errors import ParedownError, first_line

Rows = Iterator[tuple[str, Any]]  # where it stands, and the row

_TEXT_PIECE = 2_000_000  # characters of a text file in one document
# zipfile raises RuntimeError for a password, and for a method that it lacks.
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, MemoryError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def file_rows(
    file: File, skipped: Skipped, column: str | None = None, by_line: bool = False, kind: str | None = None
) -> Rows:
    """`column` helps to find a table's header. `kind` is the ending to read it by, if not its own."""
    kind = kind or ending(file)
    try:
        if kind in TEXTS and by_line:
            yield from ((f"{file}, line {n}", line) for n, line in enumerate(lines(file), 1) if line.strip())
        elif kind in TEXTS:
            yield from ((str(file), piece) for piece in chunks(file, _TEXT_PIECE))
        elif kind in (".csv", ".tsv"):
            yield from csv_rows(file, column, skipped)
        else:
            yield from parquet_rows(file) if kind == ".parquet" else json_rows(file)
    except ParedownError:
        raise
    except _DAMAGE as error:
        reason = "a row of it does not fit in memory" if isinstance(error, MemoryError) else first_line(error)
        raise ParedownError(f"{file} cannot be read: {reason}. Mend or remove it.") from error


def file_lines(file: File) -> list[str]:
    """Those that are not blank."""
    return [line.strip() for _, line in file_rows(file, Skipped(), by_line=True)]
