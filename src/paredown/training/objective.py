"""What `fit` trains."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn


def adamw(parameters: Iterable[Tensor], learning_rate: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=learning_rate, betas=(0.9, 0.98), weight_decay=0.0, fused=True)


@dataclass(frozen=True)
class Phase:
    """One update within every step: its own parameters, moved by its own optimiser."""

    name: str
    parameters: list[nn.Parameter]
    learning_rate: float
    optimizer: Callable[[Iterable[Tensor], float], torch.optim.Optimizer] = adamw


class Objective(nn.Module):
    """Holds every trained parameter, in fp32. `fit` computes losses through `forward` alone.

    A step is a list of batches. An objective whose loss couples its rows is given one batch a step.
    """

    keeps: Literal["best", "last"] = "best"

    def phases(self) -> list[Phase]:
        raise NotImplementedError

    def counts(self, batch: Any) -> dict[str, int]:
        """What each loss's sum is to be divided by. Known before `forward`, so that any split gives one gradient."""
        raise NotImplementedError

    def forward(self, batch: Any, phase: str | None) -> dict[str, Tensor]:
        """Each weighted loss, summed over the batch. `phase` is None in validation."""
        raise NotImplementedError

    def before_training(self, loss: float) -> None:
        """Called with the first validation loss."""

    def after_step(self, step: int, steps: int) -> None:
        """Called when all phases of a step are done."""
