"""The default generator. It paints one batch for a few steps, starts anew, and leaves every stage in a pool."""

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paredown.classifiers.dafl import overridden, published_losses
from paredown.classifiers.images import Pool, random_shapes, random_views
from paredown.classifiers.subject import POOLED, Subject
from paredown.classifiers.supply import COLLAPSED, Examples, Synthetic
from paredown.hardware import lower_precision
from paredown.losses import forward_kl, log_probabilities
from paredown.training.objective import Phase
from paredown.training.optimizers import adamw

_CODE_RATE = 50  # times that of the painter, which all rounds share
_MOST_URGENCY = 32
_RECENT = 20  # rounds by which a collapse is judged


@dataclass(frozen=True)
class Settings:
    statistics_weight: float
    disagreement_weight: float
    images: int  # that are painted together
    round_steps: int = 16
    one_hot_weight: float = 0.3
    activation_weight: float = 0
    balance_weight: float = 0
    generator_rate: float = 4e-3

    @classmethod
    def of(cls, teacher: Subject, options: Any, batch: int) -> "Settings":
        """Batch norms remember the data, and are the better guide. Without them, the student's mistakes are."""
        remembers = bool(teacher.norms)
        return overridden(cls(150.0 * remembers, 1.0 * (not remembers), max(8, batch // (2 - remembers))), options)


class Replay(Synthetic):
    """Each image has a code of its own, which is trained with the painter. Random shapes fill a third of the pool, and
    are what it paints over: on a flat grey, a teacher may have no gradient at all.

    Classes are asked for in the order of their need. While too few are covered, the wish gains weight.
    """

    wanted: Tensor
    canvas: Tensor
    repeats = 4

    def __init__(self, teacher: Subject, student: Subject | None, settings: Settings, pool: Pool) -> None:
        super().__init__(teacher, _RECENT * settings.images)
        self.student, self.settings, self.pool = student, settings, pool
        channels, height, width = self.pixels.shape
        levels = min(4, max(2, round(math.log2(min(height, width) / 8))))
        sizes = [(-(-height // 2**level), -(-width // 2**level)) for level in range(levels, -1, -1)]
        widths = [max(8, (32 if channels == 1 else 64) >> level) for level in range(levels + 1)]
        layers: list[nn.Module] = [nn.BatchNorm2d(widths[0])]
        for size, (inputs, outputs) in zip(sizes[1:], itertools.pairwise(widths), strict=True):
            layers += nn.Upsample(size), nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)
            layers.append(nn.LeakyReLU(0.2, inplace=True))
        self.codes = nn.Parameter(torch.zeros(settings.images, widths[0], *sizes[0]))
        self.painter = nn.Sequential(*layers, nn.Conv2d(widths[-1], channels, 3, padding=1))
        self.register_buffer("wanted", torch.zeros(settings.images, dtype=torch.long))
        self.register_buffer("canvas", torch.zeros(settings.images, *self.pixels.shape))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.memory |= {"urgency": 1, "corrections": 0}

    def phases(self) -> list[Phase]:
        parameters = [*self.parameters()]
        optimizer = partial(
            adamw, scales=[_CODE_RATE if each is self.codes else 1 for each in parameters], momentum=0.5
        )
        return [Phase("generator", parameters, self.settings.generator_rate, optimizer, steady=True)]

    def forward(self, batch: int, phase: str | None) -> dict[str, Tensor]:
        settings, stage = self.settings, batch % self.settings.round_steps
        if stage == 0:
            self._start_round()
        with lower_precision(self.device, self.teacher.hardware.dtype):
            images = (self.canvas + self.painter(self.codes)).sigmoid()
        self.pool.add(images)
        self.pool.add(random_shapes(len(images) // 2, self.pixels.shape, self.device))
        inputs, pooled = self.pixels.inputs(random_views(images)), {POOLED} & self.teacher.sites.keys()
        taught = self.teacher(inputs, pooled, surprise=bool(settings.statistics_weight))
        if stage == settings.round_steps - 1:
            self.count(taught.logits)
        losses = {k: self.memory["urgency"] * v for k, v in published_losses(taught, self.wanted, settings).items()}
        if taught.surprises:
            losses["generator statistics"] = settings.statistics_weight * torch.stack(taught.surprises).mean()
        if self.student and settings.disagreement_weight:
            with self.student.frozen():
                gap = forward_kl(log_probabilities(self.student(inputs).logits), log_probabilities(taught.logits))
            losses["generator disagreement"] = -settings.disagreement_weight * gap.clamp(min=0).log1p().mean()
        return losses or {"generator none": 0 * images.mean()}

    def examples(self, count: int) -> Examples:
        return Examples(self.pixels.inputs(random_views(self.pool.draw(count)[0])))

    def latest(self, count: int) -> Tensor:
        """From the ends of rounds."""
        each, steps = self.settings.images + self.settings.images // 2, self.settings.round_steps
        made = int(self.pool.added) // each
        ends = [*range(made // steps * steps - 1, made - len(self.pool) // each, -steps)] or [made - 1]
        places = (end * each + image for end in ends for image in range(self.settings.images))
        return self.pool.images[[place % len(self.pool.images) for place in itertools.islice(places, count)]]

    @torch.no_grad()
    def _start_round(self) -> None:
        lacking = bool(self.balance.any()) and self.coverage < (1 + COLLAPSED) / 2
        self.memory["urgency"] = min(_MOST_URGENCY, max(1, self.memory["urgency"] * (2 if lacking else 0.5)))
        self.memory["corrections"] += lacking
        self.codes.normal_()
        self.canvas.copy_(random_shapes(len(self.canvas), self.pixels.shape, self.device).logit(1e-3))
        need = 1 / (self.balance + self.balance.mean() / 2 + 0.1)
        self.wanted.copy_(need.multinomial(len(self.wanted), replacement=len(need) < 2 * len(self.wanted)))
