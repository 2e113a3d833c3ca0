"""Carries calibration data through a tower one block at a time, and sums statistics on the way."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paredown.taps import intercept
from paredown.tasks import Batch, Task


@dataclass(frozen=True)
class Call:
    """How the model calls its blocks on one batch."""

    real: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, block: nn.Module, stream: Tensor) -> Tensor:
        return block(stream, *self.args, **self.kwargs)


def enter(model: Any, first_block: nn.Module, task: Task, batches: Sequence[Batch]) -> tuple[list[Call], list[Tensor]]:
    """Run each batch as far as the first block: the masks and positions that the model passes to it, and the stream."""
    calls, streams = [], []
    for batch in batches:
        (stream, *args), kwargs = intercept(first_block, partial(task.features, model, batch))
        calls.append(Call(batch.real, tuple(args), kwargs))
        streams.append(stream)
    return calls, streams


def token_weights(stream: Tensor, real: Tensor) -> Tensor:
    """(rows, positions, 1): zero on padding, else the inverse of the stream's norm.

    The next norm layer divides by that, so errors matter relative to it. Unweighted, the huge activations of each
    sample's first token would outweigh all others.
    """
    norm = torch.linalg.vector_norm(stream, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.where(real[..., None] & (norm > 0), 1 / norm, 0)


class Gram:
    """The running sum of X'X in fp32. Only the upper triangle is computed."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.upper = torch.zeros(size, size, device=device)
        self.strip = max(384, size // 8)

    def add(self, rows: Tensor) -> None:
        wide = rows.float() if rows.is_cpu else rows
        for start in range(0, rows.shape[1], self.strip):
            end = start + self.strip
            self.upper[start:end, start:] += product(wide[:, start:end], wide[:, start:], rows.dtype)

    def matrix(self) -> Tensor:
        return self.upper.triu() + self.upper.triu(1).T


def product(left: Tensor, right: Tensor, precision: torch.dtype) -> Tensor:
    """left' right in fp32. Values of bf16 `precision` are multiplied by the bf16 instructions, which loses nothing."""
    if precision == torch.bfloat16 and left.is_cuda:
        return torch.mm(left.T, right, out_dtype=torch.float32)
    # On a CPU, a bf16 product would round its result. oneDNN can instead read fp32 operands as bf16.
    setting: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = setting.fp32_precision
    setting.fp32_precision = "bf16" if precision == torch.bfloat16 else before
    try:
        return left.float().T @ right.float()
    finally:
        setting.fp32_precision = before
