"""What `fit` trains."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from paredown.training.optimizers import adamw


@dataclass(frozen=True)
class Phase:
    """One update within every step: its own parameters, moved by its own optimiser."""

    name: str
    parameters: list[nn.Parameter]
    learning_rate: float
    optimizer: Callable[[Sequence[Tensor], float], torch.optim.Optimizer] = adamw
    repeats: int = 1  # updates in each step, of which the history has the last
    sparse: Container[int] = ()  # the places of the parameters whose zeros stay zero
    steady: bool = False  # its rate follows no schedule


class Objective(nn.Module):
    """Holds every trained parameter. `fit` places or shards it, and computes losses through `forward` alone.

    A step is a list of batches. An objective whose loss couples its rows is given one batch a step.
    """

    keeps: Literal["best", "last"] = "best"
    entries: ClassVar[tuple[str, ...]] = ()  # methods besides `forward` that use the parameters

    def __init__(self) -> None:
        super().__init__()
        self.memory: dict[str, Any] = {}  # as JSON: what a resumed run needs besides the parameters

    def phases(self) -> list[Phase]:
        """Called once the parameters are placed, since sharding replaces them."""
        raise NotImplementedError

    def blocks(self) -> Sequence[nn.Module]:
        """The parts that are gathered one at a time when the parameters are sharded."""
        return ()

    def statistics(self) -> dict[str, Tensor]:
        """Tensors that change without a gradient, and belong to the weights of their step: those of batch norms."""
        return {}

    def stores(self) -> dict[str, Tensor]:
        """Further ones that a resumed run needs."""
        return {}

    def kind(self, batch: Any) -> str:
        """Batches of one kind use the same parameters. Validation must have one of each kind."""
        return ""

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
