"""The rows of Parquet, a few at a time."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from paredown.data import limits
from paredown.data.folders import File, stored_size
from paredown.data.labels import naming_labels
from paredown.data.streams import opened
from paredown.errors import ParedownError

_BATCH = 256  # rows
_BUFFER = 1 << 20  # bytes


def parquet_rows(file: File) -> Iterator[tuple[str, Any]]:
    from pyarrow.parquet import ParquetFile

    with _seekable(file) as stream:
        table, name = ParquetFile(stream, buffer_size=_BUFFER, pre_buffer=False), str(file)
        info = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        for number, row in enumerate(naming_labels(_rows(table, name), info.get("features")), 1):
            yield f"{name}, row {number}", row


@contextmanager
def _seekable(file: File) -> Iterator[IO[bytes]]:
    """Parquet is read from its end. a.parquet.gz is also pandas' name for a file that is compressed only inside."""
    with file.open("rb") as stored:
        bare = stored.read(4) == b"PAR1"
        if isinstance(file, Path) and (bare or file.suffix.lower() == ".parquet"):
            yield stored
            return
    most = limits.PARQUET_GROWTH * stored_size(file)
    with file.open("rb") if bare else opened(file) as packed, tempfile.TemporaryFile() as copy:
        while copy.write(packed.read(_BUFFER)):
            if copy.tell() > most:
                raise ParedownError(
                    f"{file} grows past the limit of {limits.PARQUET_GROWTH} times its size. Unpack it."
                )
        yield copy


def _rows(table: Any, name: str) -> Iterator[dict[str, Any]]:
    done = 0
    for group in range(table.num_row_groups):
        stated = table.metadata.row_group(group)
        if (mean := stated.total_byte_size // max(1, stated.num_rows)) > limits.ROW:  # known without unpacking it
            raise _too_large(f"{name}, row {done + 1}" + " or one after it" * (stated.num_rows > 1))
        for batch in table.iter_batches(max(1, min(_BATCH, limits.ROW // (mean + 1))), [group], use_threads=False):
            for row in range(len(batch) if batch.nbytes > limits.ROW else 0):
                if batch.slice(row, 1).nbytes > limits.ROW:
                    raise _too_large(f"{name}, row {done + row + 1}")
            yield from batch.to_pylist()
            done += len(batch)


def _too_large(where: str) -> ParedownError:
    return ParedownError(f"{where} is larger than the limit of {limits.ROW:,} bytes. Split or remove it.")
