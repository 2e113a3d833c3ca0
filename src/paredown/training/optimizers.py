"""The optimisers that phases choose from."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor


def adamw(
    parameters: Sequence[Tensor],
    learning_rate: float,
    decay: float = 0.0,
    scales: Sequence[float] = (),
    momentum: float = 0.9,
) -> torch.optim.Optimizer:
    """Only matrices decay. Each parameter's rate is multiplied by its scale."""
    return torch.optim.AdamW(_groups(parameters, decay, scales), lr=learning_rate, betas=(momentum, 0.95), fused=True)


def _groups(parameters: Sequence[Tensor], decay: float, scales: Sequence[float]) -> list[dict[str, Any]]:
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for parameter, scale in zip(parameters, scales or [1.0] * len(parameters), strict=True):
        groups.setdefault((scale, decay * (parameter.ndim > 1)), []).append(parameter)
    return [{"params": group, "scale": key[0], "weight_decay": key[1]} for key, group in groups.items()]


class Muon(torch.optim.AdamW):
    """Moves the `matrices` along their momentum with all its singular values made alike, and the rest as AdamW does.

    After Jordan et al. (2024), with steps scaled to the size of AdamW's (Liu et al., 2025). Unlike torch's own, it
    takes convolutions.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        learning_rate: float,
        matrices: Container[int],
        decay: float = 0.0,
        scales: Sequence[float] = (),
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`matrices` has their places, and `dtype` is that of their products. Otherwise as `adamw`."""
        self.matrices, self.dtype = {id(each) for place, each in enumerate(parameters) if place in matrices}, dtype
        super().__init__(_groups(parameters, decay, scales), lr=learning_rate, betas=(0.9, 0.99), fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group, weight in [(each, weight) for each in self.param_groups for weight in each["params"]]:
            if id(weight) not in self.matrices or weight.grad is None:
                continue
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            ahead = weight.grad.lerp(self.state[weight]["momentum"].lerp_(weight.grad, 0.1), 0.9).flatten(1)
            change, weight.grad = _orthogonal(ahead.to(self.dtype)).reshape(weight.shape), None
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(change, alpha=-0.2 * group["lr"] * max(ahead.shape) ** 0.5)
        return super().step(closure)


def _orthogonal(matrix: Tensor) -> Tensor:
    """Nearly so, by five Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
