"""Losses over a model's output distribution, computed without ever holding all logits."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Head = Callable[[Tensor], Tensor]  # features (rows, hidden) -> logits (rows, classes)
RowLoss = Callable[[Tensor, slice], Tensor]  # some rows, and which they are -> their losses


def forward_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """KL(teacher || student) for each row, from log-probabilities."""
    return (teacher.exp() * (teacher - student)).sum(-1)


def reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    return forward_kl(teacher, student)


def jsd(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """beta KL(teacher || m) + (1 - beta) KL(student || m), where m = beta teacher + (1 - beta) student."""
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * forward_kl(mixture, teacher) + (1 - beta) * forward_kl(mixture, student)


def log_probabilities(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """In fp32 at least, whatever the model computes in."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return torch.log_softmax(logits if temperature == 1 else logits.to(dtype) / temperature, -1, dtype=dtype)


def divergence(
    student_logits: Tensor, teacher_logits: Tensor, name: str = "forward_kl", temperature: float = 1, beta: float = 0.5
) -> Tensor:
    """The named divergence for each row, times temperature squared so that gradients keep their scale (Hinton)."""
    student, teacher = log_probabilities(student_logits, temperature), log_probabilities(teacher_logits, temperature)
    if name == "jsd":
        return jsd(student, teacher, beta) * temperature**2
    return {"forward_kl": forward_kl, "reverse_kl": reverse_kl}[name](student, teacher) * temperature**2


def draw(weights: Tensor, generator: torch.Generator) -> Tensor:
    """One column for each row, in proportion to `weights`. Far faster than torch.multinomial on wide rows."""
    edges = weights.cumsum(-1)
    points = torch.rand(len(weights), 1, generator=generator).to(edges) * edges[:, -1:]
    return torch.searchsorted(edges, points)[:, 0].clamp(max=weights.shape[-1] - 1)


def chunks(rows: Tensor, size: int | None = None) -> Iterator[slice]:
    """Row ranges that are long enough for a fast matrix product, and whose logits are still cheap to hold."""
    size = size or (128 if rows.is_cpu else 1024)
    return (slice(start, start + size) for start in range(0, len(rows), size))


def cached_rows(logits: Tensor) -> int:
    """How many rows to put through a softmax at once. On a CPU, staying in the cache is several times faster."""
    return max(2, (400_000 if logits.is_cpu else 2**25) // logits.shape[1])


def output_loss(features: Tensor, head: Head, loss_for: Callable[[slice], RowLoss]) -> Tensor:
    """The sum over rows of a loss on `head(features)`. The gradient reaches `features` only.

    `loss_for(rows)` gives the loss of one chunk, as a function of some of its logits and of their place in the chunk.
    """

    def chunk_loss(chunk: Tensor, rows: slice) -> Tensor:
        logits = head(chunk)
        return _ChunkedSum.apply(logits, loss_for(rows), cached_rows(logits), logits.requires_grad)

    return _ChunkedSum.apply(features, chunk_loss, None, features.requires_grad and torch.is_grad_enabled())


class _ChunkedSum(torch.autograd.Function):
    """Each chunk is differentiated at once, so what it allocates is freed before the next and never recomputed."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, loss: RowLoss, size: int | None, differentiate: bool) -> Tensor:
        total = inputs.new_zeros((), dtype=torch.promote_types(inputs.dtype, torch.float32))
        gradient = torch.empty_like(inputs)
        for rows in chunks(inputs, size):
            with torch.set_grad_enabled(differentiate):
                chunk = inputs[rows].detach().requires_grad_(differentiate)
                value = loss(chunk, rows).sum()
            if differentiate:
                gradient[rows] = torch.autograd.grad(value, chunk)[0]
            total += value.detach()
        ctx.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * upstream[0], None, None, None
