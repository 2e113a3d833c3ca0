"""Steers a student away from answers that loop and never end.

Pruning removes knowledge but leaves the attention heads that copy. Where the student is unsure, its likeliest token is
then the one that repeats the answer so far, and matching the teacher's distribution does not cure that. So on the
model's own chats the teacher's logits are shifted: down for a token that would repeat three tokens, up for the end.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paredown.data.samples import Sample

_REPEAT, _END = -4.0, 2.5  # logits; copying that the teacher is sure of, as in code, has a larger margin
FULL_AT_LOSS = 0.5  # a student that starts closer to its teacher than this is steered less, in proportion


@dataclass(frozen=True)
class Shifts:
    """Amounts to add to some of a batch's logits."""

    predictions: Tensor
    tokens: Tensor
    amounts: Tensor

    def apply(self, logits: Tensor, rows: slice) -> Tensor:
        """`logits` holds the predictions in `rows`, and is changed in place."""
        here = (self.predictions >= rows.start) & (self.predictions < rows.stop) & (self.tokens < logits.shape[1])
        index = self.predictions[here] - rows.start, self.tokens[here]
        return logits.index_put_(index, self.amounts[here].to(logits), accumulate=True)


def shifts(samples: Sequence[Sample], ends: Collection[int], strength: float) -> Shifts:
    predictions: list[int] = []
    tokens: list[int] = []
    amounts: list[float] = []
    done = 0
    for sample in samples:
        answer = [token for token, scored in zip(sample.ids[1:], sample.scored[1:], strict=True) if scored]
        followers: dict[tuple[int, ...], set[int]] = {}
        for position, token in enumerate(answer if sample.own_chat else ()):
            seen = followers.setdefault(tuple(answer[max(0, position - 2) : position]), set())
            changes = dict.fromkeys(seen, _REPEAT) | dict.fromkeys(ends if position else (), _END)
            predictions += [done + position] * len(changes)
            tokens += changes
            amounts += changes.values()
            seen.add(token)
        done += len(answer)
    indices = torch.tensor([predictions, tokens], dtype=torch.long)
    return Shifts(indices[0], indices[1], strength * torch.tensor(amounts))
