"""A classifier's training with all its defaults settled."""

import math
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from typing import Any

from paredown.classifiers import dafl, replay
from paredown.classifiers.images import Pool
from paredown.classifiers.objective import Teaching
from paredown.classifiers.subject import Subject
from paredown.classifiers.supply import Noise, Real, Supply
from paredown.options import DistillOptions, StudentOptions, TrainOptions, given
from paredown.training.schedule import Schedule

_HINTS = 100.0
_FRESH_RATE, _RATE_PER_WEIGHT = 0.02, 0.05
_REPLAYED = {True: (50_000, 300e6), False: (500_000, 4e9)}  # the most images and bytes, by whether it is a CPU


class Course:
    """`images` is the number of real ones. A `fresh` student has nothing to lose."""

    def __init__(
        self, student: Subject, teacher: Subject, options: TrainOptions, fresh: bool, images: int, labels: bool
    ) -> None:
        self.student, self.teacher, self.images, self.labels = student, teacher, images, labels
        self.fresh = fresh or student.looks_random
        self.method = options.method if isinstance(options, StudentOptions) else "replay"
        if not isinstance(options, DistillOptions):
            shared = {option.name: getattr(options, option.name) for option in fields(TrainOptions)}
            options = DistillOptions(**shared, soft_weight=0, hard_weight=1, hidden_weight=0)
        self.published = dafl.Settings.of(teacher, options)
        usual: dict[str, Any] = {"hidden_weight": bool(options.soft_weight) * _HINTS / (1 if teacher.norms else 10)}
        usual |= {"batch_size": self._batch(), "learning_rate": self._rate(options.batch_size or self._batch())}
        usual["learning_rate"] /= 1 if options.needs_teacher else 3  # for AdamW
        self.clip = options.max_grad_norm
        if self.method == "dafl":
            usual = {"hidden_weight": 0}
            usual |= {"batch_size": self.published.batch_size, "learning_rate": self.published.learning_rate}
            self.clip = self.clip if given(options, ["max_grad_norm"]) else math.inf
        self.options = replace(options, **{key: value for key, value in usual.items() if getattr(options, key) is None})
        self.batch = max(2, self.options.batch_size or 0)

    def objective(self, shots: Callable[[], Iterable[Any]], schedule: Schedule) -> Teaching:
        teacher = self.teacher if self.options.needs_teacher else None
        optimizer = self.published.student_optimizer if self.method == "dafl" else None
        options = replace(self.options, batch_size=self.batch)
        return Teaching(self.student, teacher, self._supply(shots), options, schedule, self.fresh, optimizer)

    def _supply(self, shots: Callable[[], Iterable[Any]]) -> Supply:
        teacher, hardware, shape = self.teacher, self.teacher.hardware, self.teacher.pixels.shape
        if self.method == "dafl":
            return dafl.Dafl(teacher, replace(self.published, batch_size=self.batch))
        if self.method == "noise":
            return Noise(teacher, 20 * self.batch)
        if self.images:
            pool = Pool(min(self.images, max(self.batch, hardware.memory() // 8 // math.prod(shape))), shape)
            return Real(shots, self.images, pool, teacher, None if self.options.no_augment else not self.labels)
        images, size = _REPLAYED[hardware.is_cpu]
        capacity = max(32 * self.batch, min(images, int(min(size, hardware.memory() / 8) / math.prod(shape))))
        settings = replay.Settings.of(teacher, self.options, self.batch)
        return replay.Replay(teacher, self.student, settings, Pool(capacity, shape))

    def _batch(self) -> int:
        """The smallest that keeps the device busy, since many small steps teach more than a few large ones."""
        flops = self.teacher.flops + self.student.flops
        return (128 if flops < 2e7 else 32 if flops < 2e9 else 8) * (1 if self.teacher.hardware.is_cpu else 8)

    def _rate(self, batch: int) -> float:
        if self.fresh:
            return _FRESH_RATE if self.student.norms else _FRESH_RATE / 2
        sizes = sorted(weight.square().mean().sqrt().item() for weight in self.student.matrices.values())
        caution = min(1, batch / self.teacher.classes)  # whatever a batch does not show may be forgotten
        return float(f"{_RATE_PER_WEIGHT * caution * sizes[len(sizes) // 2]:.2g}")
