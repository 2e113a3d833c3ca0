"""What calibration, training and evaluation need to know of a kind of model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from paredown.hardware import Hardware
from paredown.losses import Head


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Tensor]  # the model's keyword arguments
    real: Tensor  # (rows, positions): not padding
    scored: Tensor  # (rows, positions): the prediction made here counts
    labels: Tensor  # the right class of each prediction that counts
    samples: Sequence[Any] = ()  # what its rows were made from

    @cached_property  # reading it waits for the device
    def tokens(self) -> int:
        return int(torch.count_nonzero(self.real))


class Task(Protocol):
    loader: Any  # transformers' Auto class

    def batches(self, samples: Sequence[Any], hardware: Hardware) -> list[Batch]:
        """All samples, in batches that each suit one forward pass."""
        ...

    def features(self, model: Any, batch: Batch) -> Tensor:
        """(predictions, hidden): what the head reads, for the predictions that count."""
        ...

    def head(self, model: Any) -> Head:
        """From features to the model's real logits."""
        ...
