"""Losses over a model's output distribution, computed without ever holding all logits."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Head = Callable[[Tensor], Tensor]  # features (rows, hidden) -> logits (rows, classes)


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


def chunks(features: Tensor) -> Iterator[slice]:
    """Row ranges whose logits are cheap to hold: near the cache on a CPU, enough to fill a GPU."""
    rows = 128 if features.device.type == "cpu" else 1024
    return (slice(start, start + rows) for start in range(0, len(features), rows))


def chunked_sum(features: Tensor, loss: Callable[[Tensor, slice], Tensor]) -> Tensor:
    """The sum of `loss(features[rows], rows)` over all rows. The gradient reaches `features` only.

    Each chunk is differentiated at once, so its logits are freed before the next chunk and never recomputed.
    """
    return _ChunkedSum.apply(features, loss, features.requires_grad and torch.is_grad_enabled())


class _ChunkedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, loss: Callable[[Tensor, slice], Tensor], differentiate: bool) -> Tensor:
        total = features.new_zeros((), dtype=torch.promote_types(features.dtype, torch.float32))
        gradient = torch.empty_like(features)
        for rows in chunks(features):
            with torch.set_grad_enabled(differentiate):
                chunk = features[rows].detach().requires_grad_(differentiate)
                value = loss(chunk, rows).sum()
            if differentiate:
                gradient[rows] = torch.autograd.grad(value, chunk)[0]
            total += value.detach()
        ctx.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * upstream[0], None, None
