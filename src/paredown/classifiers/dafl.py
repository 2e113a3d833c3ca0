"""DAFL as published (Chen et al., 2019): the student learns from each batch on which the generator has just trained."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from paredown.classifiers.subject import POOLED, Seen, Subject
from paredown.classifiers.supply import Examples, Synthetic
from paredown.hardware import lower_precision
from paredown.training.objective import Phase

_RECENT = 20  # batches by which a collapse is judged


@dataclass(frozen=True)
class Settings:
    """Each but the last has the name of the option that overrides it."""

    one_hot_weight: float
    balance_weight: float
    activation_weight: float
    generator_rate: float
    latent_size: int
    batch_size: int
    learning_rate: float
    student_optimizer: Any

    @classmethod
    def of(cls, teacher: Subject, options: Any) -> "Settings":
        """Those for MNIST, CIFAR-10 or CIFAR-100, whichever is nearest."""
        if teacher.pixels.shape[0] == 1:
            usual = cls(1, 5, 0.1, 0.2, 100, 512, 2e-3, torch.optim.Adam)
        else:
            weights = (0.05, 5, 0.01) if teacher.classes < 32 else (0.5, 20, 0.1)
            usual = cls(*weights, 0.02, 1000, 1024, 0.1, _sgd)
        area = max(1, teacher.pixels.shape[1] * teacher.pixels.shape[2] // 32**2)  # larger images would not fit
        return overridden(replace(usual, batch_size=max(16, usual.batch_size // area)), options)


def overridden(settings: Any, options: Any) -> Any:
    given = {field.name: getattr(options, field.name, None) for field in fields(settings)}
    return replace(settings, **{name: value for name, value in given.items() if value is not None})


class Dafl(Synthetic):
    """With all three weights at zero, the generator stays as it was initialised."""

    def __init__(self, teacher: Subject, settings: Settings) -> None:
        super().__init__(teacher, _RECENT * settings.batch_size)
        channels, height, width = self.pixels.shape
        sizes = [(-(-height // part), -(-width // part)) for part in (4, 2, 1)]
        self.settings, self.made = settings, list[Examples]()
        self.generator = nn.Sequential(
            nn.Linear(settings.latent_size, 128 * sizes[0][0] * sizes[0][1]),
            nn.Unflatten(1, (128, *sizes[0])),
            nn.BatchNorm2d(128),
            *(nn.Upsample(sizes[1]), nn.Conv2d(128, 128, 3, padding=1), nn.BatchNorm2d(128, 0.8), nn.LeakyReLU(0.2)),
            *(nn.Upsample(sizes[2]), nn.Conv2d(128, 64, 3, padding=1), nn.BatchNorm2d(64, 0.8), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(64, channels, 3, padding=1), nn.Tanh(), nn.BatchNorm2d(channels, affine=False)),
        )
        self.generator.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def phases(self) -> list[Phase]:
        settings = self.settings
        trains = settings.one_hot_weight or settings.balance_weight or settings.activation_weight
        phase = Phase("generator", [*self.parameters()], settings.generator_rate, torch.optim.Adam, steady=True)
        return [phase] if trains else []

    def forward(self, batch: Any, phase: str | None) -> dict[str, Tensor]:
        inputs, taught = self._generate(self.settings.batch_size)
        known = Seen(taught.logits.detach(), {grid: features.detach() for grid, features in taught.features.items()})
        self.made = [Examples(inputs.detach(), taught=known)]
        return published_losses(taught, taught.logits.argmax(1), self.settings)

    def examples(self, count: int) -> Examples:
        if self.made:
            return self.made.pop()
        with torch.no_grad():
            inputs, taught = self._generate(count)
        return Examples(inputs, taught=taught)

    def _generate(self, count: int) -> tuple[Tensor, Seen]:
        with lower_precision(self.device, self.teacher.hardware.dtype):
            inputs = self.generator(torch.randn(count, self.settings.latent_size, device=self.device)).float()
        self.count((taught := self.teacher(inputs, self.teacher.sites)).logits)
        return inputs, taught


def published_losses(taught: Seen, classes: Tensor, weights: Any) -> dict[str, Tensor]:
    """Those of the three whose weight is not zero. A teacher without a linear head has its logits for features."""
    losses = {
        "one-hot": lambda: nn.functional.cross_entropy(taught.logits, classes),
        "activation": lambda: -taught.features.get(POOLED, taught.logits).float().abs().mean(),
        "balance": lambda: balance_loss(taught.logits),
    }
    weighted = zip(
        losses.items(), (weights.one_hot_weight, weights.activation_weight, weights.balance_weight), strict=True
    )
    return {f"generator {name}": weight * loss() for (name, loss), weight in weighted if weight}


def balance_loss(logits: Tensor) -> Tensor:
    """The negative entropy, to base 10, of the batch's mean prediction."""
    mean = logits.softmax(1).mean(0)
    return (mean * mean.clamp(min=1e-30).log10()).sum()


def _sgd(parameters: Any, rate: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=5e-4)
