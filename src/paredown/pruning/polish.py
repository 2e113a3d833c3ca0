"""Gradient steps on one block's MLP. They turn the neurons that stay, which least squares cannot do."""

import itertools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from paredown.calibration import Calibration, run_branch, token_weights
from paredown.family import Branch
from paredown.training.fit import fit
from paredown.training.objective import Objective, Phase
from paredown.training.placement import Placement
from paredown.training.schedule import Schedule

_RATE = 0.025  # times the size (RMS) of each weight
_PASSES = {False: 1.2, True: 2.0}  # by whether the tower serves images
_POOL = 16_384  # tokens that are shuffled together

Rows = tuple[Tensor, Tensor]  # the stream as it enters the MLP, and as it should leave


class Reconstruction(Objective):
    """The squared error of a branch's output, relative to the stream's norm and weighed by `metric`."""

    def __init__(self, block: nn.Module, branch: Branch, metric: Tensor) -> None:
        super().__init__()
        self.block, self.branch, self.metric, self.scale = block, branch, metric, 1.0

    def phases(self) -> list[Phase]:
        return [Phase("mlp", [weight for weight in self.block.parameters() if weight.requires_grad], _RATE, _adam)]

    def before_training(self, loss: float) -> None:
        self.scale = 1 / max(loss, 1e-12)  # Adam's epsilon and the clipping expect a loss near 1

    def counts(self, batch: Rows) -> dict[str, int]:
        return {"error": len(batch[0])}

    def forward(self, batch: Rows, phase: str | None) -> dict[str, Tensor]:
        stream, goal = batch
        weights = token_weights(goal, goal.new_ones((), dtype=torch.bool)).to(goal.dtype)
        error = ((run_branch(self.block, self.branch, stream) - goal) * weights) @ self.metric.T
        return {"error": error.square().sum(dtype=torch.float32) * (self.scale if phase else 1)}


def polish(
    block: nn.Module, branch: Branch, metric: Tensor, streams: Calibration, generator: torch.Generator
) -> dict[str, Tensor]:
    """Train the branch to turn the "pruned" stream into the "goal". Returns its tensors if the held-out error fell."""
    modules = tuple(f"{name}." for name in (*branch.modules, branch.closing_norm) if name)
    trained = {name: weight for name, weight in block.named_parameters() if name.startswith(modules)}
    some = next(block.parameters())
    placement = Placement(some.device, some.dtype)
    for weight in trained.values():
        weight.requires_grad_()

    def rows(indices: Iterable[int]) -> Rows:
        pairs = []
        for index in indices:  # a token that counts more comes more often
            times = streams.counted(index).float().square().round().long().flatten()
            pairs.append(
                [streams[name, index].flatten(0, 1).repeat_interleave(times, 0) for name in ("pruned", "goal")]
            )
        entering, goal = map(torch.cat, zip(*pairs, strict=True))
        return entering, goal

    size = min(max(1024, streams.tokens // 256), streams.tokens // 16)

    def updates(_: int) -> Iterator[list[Rows]]:
        turns = (torch.randperm(len(streams.learning), generator=generator).tolist() for _ in itertools.count())
        order = (streams.learning[place] for turn in turns for place in turn)
        while True:
            entering, goal = rows(
                itertools.islice(order, math.ceil(len(streams.learning) * min(1, _POOL / streams.tokens)))
            )
            chosen = torch.randperm(len(goal), generator=generator).split(size)
            yield from ([(entering[part], goal[part])] for part in chosen[:-1] or chosen)

    validation = [rows([index]) for index in streams.held_out]
    steps = round(_PASSES[streams.visual] * streams.tokens / size)
    with torch.enable_grad():
        objective = Reconstruction(block, branch, metric.to(placement.dtype))
        history = fit(objective, updates, validation, Schedule(steps), placement)
    return {name: weight.detach() for name, weight in trained.items()} if history.kept_step else {}


def _adam(parameters: Iterable[Tensor], rate: float) -> torch.optim.Optimizer:
    """Biases and gains move more slowly: each of their entries acts on every token alike."""
    groups = [
        {"params": [p], "scale": p.square().mean().sqrt().item() * (1 if p.ndim > 1 else 0.2)} for p in parameters
    ]
    return torch.optim.Adam(groups, lr=rate, betas=(0.8, 0.95), eps=1e-12, fused=True)
