"""From lessons to this process's batches, in rounds of several steps where that makes writing or teaching cheap."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from paredown.data.packing import pack
from paredown.data.samples import Sample
from paredown.data.writing import rows_of_length
from paredown.distillation.lessons import Lesson, Lessons
from paredown.distillation.objective import Distillation, Learning
from paredown.hardware import Hardware
from paredown.processes import Team
from paredown.tasks import Batch

_ROUND_TOKENS = {True: 16_000, False: 256_000}  # by whether it is a CPU: enough to be worth reading all blocks for
_MOST_MASKS = 2**28  # bytes of attention masks in a round
_MOST_STALE = 16  # steps for which the student's attempts are made at once
_OPENING, _ATTEMPT = 32, 128  # tokens of a text that the student is given, and the most that it writes


@dataclass(frozen=True)
class Feed:
    lessons: Lessons
    objective: Learning
    hardware: Hardware
    most_steps: int
    writers: Team  # who share the writing of attempts. Sharded processes must all write the same
    writing_rows: int

    def __call__(self, done: int) -> Iterator[list[Batch]]:
        objective, hardware, lessons = self.objective, self.hardware, iter(self.lessons)
        first, size = 1, 1
        while True:  # rounds start small, so that the timing of the first steps includes their cost
            some = list(itertools.islice(lessons, size))
            if first + size > done + 1:
                if isinstance(objective, Distillation) and objective.options.on_policy:
                    some = self._with_attempts(objective, some, first)
                some = some[max(0, done + 1 - first) : self.most_steps + 1 - first]
                steps = [objective.task.packed(hardware.team.part(each.rows), each.width, hardware) for each in some]
                if isinstance(objective, Distillation):
                    objective.teacher.prepare([batch for step in steps for batch in step])
                yield from steps
            first, size = first + size, min(2 * size, self._round())

    def _round(self) -> int:
        objective, lessons, team = self.objective, self.lessons, self.hardware.team
        if isinstance(objective, Distillation) and objective.options.on_policy:
            return _MOST_STALE
        if isinstance(objective, Distillation) and objective.teacher.shelf:
            tokens = min(_ROUND_TOKENS[self.hardware.is_cpu], _MOST_MASKS // lessons.width)
            return max(1, tokens * team.size // lessons.batch_tokens)
        return 1

    def _with_attempts(self, objective: Distillation, lessons: list[Lesson], first: int) -> list[Lesson]:
        """A share of the samples end as the student would end them. What it wrote is part of any checkpoint."""
        rng, width = random.Random(f"{self.lessons.seed} {first}"), self.lessons.width
        samples = [sample for lesson in lessons if lesson.width == width for row in lesson.rows for sample in row]
        chosen = [sample for sample in samples if rng.random() < float(objective.options.on_policy or 0)]
        chosen.sort(key=_opening)
        if objective.memory.get("round") != first:
            prompts = [sample.ids[: _opening(sample)] for sample in chosen]
            objective.memory |= {"round": first, "attempts": self._write(objective, prompts, rng)}
        attempts = {}
        for sample, written in zip(chosen, objective.memory["attempts"], strict=True):
            start = _opening(sample)
            ids, scored = (*sample.ids[:start], *written), sample.scored[:start] + (True,) * len(written)
            attempts[id(sample)] = replace(sample, ids=ids, scored=scored, attempt=True)
        return [
            Lesson(pack((attempts.get(id(s), s) for row in lesson.rows for s in row), lesson.width), lesson.width)
            for lesson in lessons
        ]

    @torch.no_grad()
    def _write(self, objective: Distillation, prompts: Sequence[Sequence[int]], rng: random.Random) -> list[list[int]]:
        """`prompts` ascend in length."""
        groups: list[tuple[list[Sequence[int]], int]] = []
        for prompt in prompts:
            if not groups or len(groups[-1][0]) >= rows_of_length(self.writing_rows, len(prompt) + _ATTEMPT):
                groups.append(([], rng.getrandbits(32)))
            groups[-1][0].append(prompt)

        def write(group: tuple[list[Sequence[int]], int]) -> list[list[int]]:
            some, seed = group
            return objective.attempt(some, [min(_ATTEMPT, self.lessons.width - len(prompt)) for prompt in some], seed)

        return [written for part in self.writers.map(write, groups) for written in part]


def _opening(sample: Sample) -> int:
    """The tokens before a chat's last answer, or the first few of a text."""
    starts = [at for at in range(1, len(sample)) if sample.scored[at] and not sample.scored[at - 1]]
    return starts[-1] if starts else max(1, min(_OPENING, len(sample) // 2))
