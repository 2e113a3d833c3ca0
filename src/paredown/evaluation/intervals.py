"""95% confidence intervals. They say how much a figure would move on other samples like these."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

Intervals = dict[str, list[float]]
_Z = 1.96


def of_share(share: float, count: int) -> list[float]:
    """Wilson's, which is not empty at 0 or 1."""
    pull = _Z**2 / count
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return [max(0.0, (share + pull / 2 - half) / (1 + pull)), min(1.0, (share + pull / 2 + half) / (1 + pull))]


def of_ratio(sums: Tensor, counts: Tensor) -> list[float] | None:
    """For `sums.sum() / counts.sum()`, from each sample's part: the tokens of one text are not independent."""
    if (free := len(sums) - 1) < 2 or not counts.any():
        return None
    ratio = (sums.sum() / counts.sum()).item()
    error = ((sums - ratio * counts).norm() / counts.sum()).item() * math.sqrt(len(sums) / free)
    quantile = _Z + 2.372 / free + 2.823 / free**2 + 2.556 / free**3 + 1.59 / free**4  # Student's, as a series
    return [max(0.0, ratio - quantile * error), ratio + quantile * error]


def means(values: Mapping[str, Sequence[float]]) -> tuple[dict[str, float], Intervals]:
    """Of scores between 0 and 1, one for each sample."""
    figures, intervals = {key: sum(scores) / len(scores) for key, scores in values.items()}, {}
    for key, scores in values.items():
        if {*scores} <= {0, 1}:
            intervals[key] = of_share(figures[key], len(scores))
        elif found := of_ratio(torch.tensor(scores), torch.ones(len(scores))):
            intervals[key] = [found[0], min(1.0, found[1])]
    return figures, intervals
