"""The samples of each step. They follow from the seed alone, so a resumed run finds its place by drawing them again."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

from paredown.data.corpus import Choice, Corpus
from paredown.data.packing import Row, join, shuffled_rows
from paredown.data.samples import count_tokens

_LONG_SHARE = 1 / 32  # of the tokens


@dataclass(frozen=True)
class Lesson:
    rows: list[Row]
    width: int

    @property
    def tokens(self) -> int:
        return sum(map(count_tokens, self.rows))


@dataclass(frozen=True)
class Lessons:
    corpus: Corpus
    seed: int
    width: int
    batch_tokens: int
    long_len: int = 0
    own_share: float | None = None
    seen: int = 0  # tokens that calibration has used
    chosen: tuple[Choice, Choice] | None = None

    def __iter__(self) -> Iterator[Lesson]:
        samples = self.corpus.endless(self.seed, self.own_share, self.seen, self.chosen)
        views = random.Random(f"views {self.seed}")
        samples = (sample and sample.varied(views) for sample in samples)
        rows = shuffled_rows(samples, self.width, random.Random(self.seed))
        count, joined = max(1, round(self.batch_tokens / self.width)), self.long_len // self.width
        long_rows = max(1, self.batch_tokens // max(1, self.long_len))
        period = round(long_rows * joined / count / _LONG_SHARE)
        for step in itertools.count(1):
            if period and step % period == 0:
                long = [[join(list(itertools.islice(rows, joined)))] for _ in range(long_rows)]
                yield Lesson(long, joined * self.width)
            else:
                yield Lesson(list(itertools.islice(rows, count)), self.width)

    def steps_for(self, tokens: float, looked_at: int) -> int:
        """Exact up to `looked_at` tokens, and in proportion beyond."""
        given = steps = 0
        lessons = iter(self)
        while given < min(tokens, looked_at):
            given, steps = given + next(lessons).tokens, steps + 1
        return max(1, steps, math.ceil(steps * tokens / max(given, 1)))
