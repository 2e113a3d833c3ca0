"""Where a student's images come from. A supply that trains a generator is an objective of its own."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paredown.classifiers.images import Pool, random_views
from paredown.classifiers.subject import Seen, Subject
from paredown.tasks.images import Shot
from paredown.training.objective import Objective, Phase

_FAIR_SHARE = 0.1  # of an even share, from which a class counts as covered
COLLAPSED = 0.8  # the coverage below which a generator has collapsed


@dataclass(frozen=True)
class Examples:
    inputs: Tensor
    labels: Tensor | None = None
    taught: Seen | None = None  # what the teacher makes of them, if that is known already


class Supply(Objective):
    repeats = 1  # batches that the student learns from in one step

    def phases(self) -> list[Phase]:
        return []

    def counts(self, batch: Any) -> dict[str, int]:
        return {}

    def stores(self) -> dict[str, Tensor]:
        return {f"supply.{name}": buffer for name, buffer in self.named_buffers()}

    def examples(self, count: int) -> Examples:
        raise NotImplementedError


class Real(Supply):
    """Each image is decoded once if all fit into the pool. Otherwise they pass through it, as fast as they are used."""

    def __init__(
        self, shots: Callable[[], Iterable[Any]], count: int, pool: Pool, teacher: Subject, views: bool | None
    ):
        """`views` says whether they may be mirrored. None gives whole images."""
        super().__init__()
        self.shots, self.count, self.pool, self.views = shots, count, pool, views
        self.pixels, self.device = teacher.pixels, teacher.hardware.device
        self.waiting: Iterator[Shot] | None = None

    def examples(self, count: int) -> Examples:
        added = int(self.pool.added)
        if wanted := count if self.count > len(self.pool.images) else min(count, self.count - added):
            passes = (shot for _ in itertools.count() for shot in itertools.islice(self.shots(), self.count))
            self.waiting = self.waiting or itertools.islice(passes, added % self.count, None)
            examples = real_examples(list(itertools.islice(self.waiting, wanted)), self.device)
            self.pool.add(self.pixels.as_bytes(examples.inputs), examples.labels)
        images, labels = self.pool.draw(count)
        return Examples(self.pixels.inputs(images if self.views is None else random_views(images, self.views)), labels)


def real_examples(shots: list[Any], device: torch.device) -> Examples:
    inputs = shots[0].eye.processed([shot.scene.images[0].rgb() for shot in shots])
    return Examples(inputs.to(device), torch.tensor([shot.label for shot in shots], device=device))


class Synthetic(Supply):
    """It counts the classes that the teacher sees in its images, over about the last `horizon` of them."""

    balance: Tensor
    keeps = "last"

    def __init__(self, teacher: Subject, horizon: int) -> None:
        super().__init__()
        self.teacher, self.pixels, self.device = teacher, teacher.pixels, teacher.hardware.device
        self.horizon = max(horizon, 20 * teacher.classes)
        self.register_buffer("balance", torch.zeros(teacher.classes))

    def count(self, logits: Tensor) -> None:
        self.balance.mul_(max(0, 1 - len(logits) / self.horizon))
        self.balance += logits.argmax(1).bincount(minlength=len(self.balance))

    @property
    def coverage(self) -> float:
        return coverage(self.balance)

    def latest(self, count: int) -> Tensor:
        """Some of its present images, as bytes."""
        with torch.no_grad():
            return self.pixels.as_bytes(self.examples(count).inputs)


class Noise(Synthetic):
    """Standard normal inputs, to compare with."""

    def examples(self, count: int) -> Examples:
        inputs = torch.randn(count, *self.pixels.shape, device=self.device)
        with torch.no_grad():
            self.count((taught := self.teacher(inputs, self.teacher.sites)).logits)
        return Examples(inputs, taught=taught)


def coverage(counts: Tensor) -> float:
    """The classes that have a fair share, out of those that so many evenly drawn images would reach."""
    total, classes = counts.sum().item(), len(counts)
    reached = classes * (1 - (1 - 1 / classes) ** max(1, total))
    return min(1.0, (counts > _FAIR_SHARE * total / classes).sum().item() / reached)
