"""Fills rows of one width with whole samples, so that next to nothing is padding."""

import bisect
import random
from collections.abc import Iterable, Iterator, Sequence

from paredown.data.samples import Sample

Row = list[Sample]
_POOL = 48  # rows that are packed together


def pack(samples: Iterable[Sample], width: int) -> list[Row]:
    """Best fit, longest first."""
    rows: list[Row] = []
    free: list[tuple[int, int]] = []  # (room, row), ascending
    for sample in sorted(samples, key=len, reverse=True):
        at = bisect.bisect_left(free, (len(sample), 0))
        room, number = free.pop(at) if at < len(free) else (width, len(rows))
        if number == len(rows):
            rows.append([])
        rows[number].append(sample)
        bisect.insort(free, (room - len(sample), number))
    return rows


def shuffled_rows(stream: Iterable[Sample | None], width: int, rng: random.Random) -> Iterator[Row]:
    """None in the stream marks the end of a pass. All of a pass comes before any of the next."""
    pool: list[Sample] = []
    tokens = 0
    for sample in stream:
        if sample is not None:
            pool.append(sample)
            tokens += len(sample)
        if tokens >= (width if sample is None else _POOL * width):
            rows, pool, tokens = pack(pool, width), [], 0
            yield from rng.sample(rows, len(rows))


def join(rows: Sequence[Row]) -> Sample:
    """One long sample, in which each token sees all that come before it."""
    samples = [sample for row in rows for sample in row]
    ids = tuple(token for sample in samples for token in sample.ids)
    return Sample(ids, tuple(scored for sample in samples for scored in (False, *sample.scored[1:])))
