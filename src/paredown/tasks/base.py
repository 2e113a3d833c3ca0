"""What calibration, training and evaluation need to know of a kind of model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from paredown.data.samples import Encoder, count_tokens
from paredown.family import Tower
from paredown.hardware import Hardware


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Tensor]  # the model's keyword arguments
    real: Tensor  # (rows, positions): not padding
    scored: Tensor  # (rows, positions): the prediction made here counts
    labels: Tensor  # the right class of each prediction that counts; negative where it is not known
    samples: Sequence[Any] = ()  # what its rows were made from
    towers: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # with images: each one's two masks
    embeds: bool = False  # its features are embeddings, which no head reads
    kind: str = ""  # batches of different kinds use different parts of the model, and have losses of their own

    @cached_property  # reading it waits for the device
    def tokens(self) -> int:
        return count_tokens(self.samples) if self.towers else int(torch.count_nonzero(self.real))

    @property
    def row_weights(self) -> Tensor:
        """For embeddings: the images together count as much as the texts."""
        rows, images = len(self.labels), len(self.samples)
        return rows / 2 / torch.where(torch.arange(rows, device=self.labels.device) < images, images, rows - images)

    def passes(self, tower: Tower) -> bool:
        return not self.towers or tower.name in self.towers

    def within(self, tower: Tower) -> "Batch":
        """With the masks of the tokens that pass through one tower."""
        if not self.towers:
            return self
        real, scored = self.towers[tower.name]
        return replace(self, real=real, scored=scored, towers={})


class Task(Protocol):
    loader: Any  # transformers' Auto class
    classes: Any  # its model classes, by config class
    generates: bool  # it predicts the next token, and so can write its own data
    sees: bool  # it reads images
    talks: bool  # and chats about them
    draws: bool

    def encoder(self, model: Any, length: int) -> Encoder:
        """For a model as a source has it: with its `structure`, `tokenizer`, `processor` and `ends`."""
        ...

    def batches(self, samples: Sequence[Any], hardware: Hardware) -> list[Batch]:
        """All samples, in batches that each suit one forward pass."""
        ...

    def packed(self, rows: Sequence[Sequence[Any]], width: int, hardware: Hardware) -> list[Batch]:
        """The same for training, from groups of samples that have at most `width` tokens each."""
        ...

    def features(self, model: Any, batch: Batch) -> Tensor:
        """(predictions, hidden): what the head reads, for the predictions that count."""
        ...

    def head(self, model: Any, kind: str = "") -> nn.Module:
        """From the features of a batch of that kind to the model's real logits."""
        ...
