"""Losses over a model's output distribution, with gradients in closed form, and without ever holding all logits."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

# Some rows of logits, and which they are -> each term's sum over them, and the gradient of all terms together.
RowLoss = Callable[[Tensor, slice], tuple[Tensor, Tensor]]
# The divergence of two embeddings is this times (1 - their cosine), as for two von Mises-Fisher distributions.
CONCENTRATION = 8.0


def forward_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """KL(teacher || student) for each row, from log-probabilities."""
    return (teacher.exp() * (teacher - student)).sum(-1)


def log_probabilities(logits: Tensor) -> Tensor:
    return torch.log_softmax(logits, -1, dtype=exact_dtype(logits))


def exact_dtype(tensor: Tensor) -> torch.dtype:
    """fp32 at least, whatever the model computes in."""
    return torch.promote_types(tensor.dtype, torch.float32)


def divergence(
    student_logits: Tensor, teacher_logits: Tensor, name: str = "forward_kl", temperature: float = 1, beta: float = 0.5
) -> tuple[Tensor, Tensor]:
    """The named divergence of each row, and its gradient by the student's logits.

    It is multiplied by the temperature squared, so that gradients keep their scale (Hinton). p is the teacher's
    distribution and q the student's. jsd is beta KL(p || m) + (1 - beta) KL(q || m), where m = beta p + (1 - beta) q.
    """
    ours, theirs = _softened(student_logits, temperature), _softened(teacher_logits, temperature)
    if name == "forward_kl":  # log p is the logit less a constant, which the likeliest class shows. That spares an exp
        q, p = ours.softmax(-1), theirs.softmax(-1)
        constants = theirs.amax(-1) - ours.amax(-1) + (q.amax(-1) / p.amax(-1)).log()
        value, gradient = theirs.sub_(ours).sub_(constants[:, None]).mul_(p).sum(-1), q.sub_(p)
    elif name == "reverse_kl":
        value, gradient = _student_kl(ours.log_softmax(-1), theirs.log_softmax(-1))
    else:  # the terms that pass through m add up to nothing
        log_q, log_p = ours.log_softmax(-1), theirs.log_softmax(-1)
        log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
        value, gradient = _student_kl(log_q, log_m)
        value, gradient = beta * forward_kl(log_m, log_p) + (1 - beta) * value, (1 - beta) * gradient
    return (value, gradient) if temperature == 1 else (value * temperature**2, gradient.mul_(temperature))


def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The loss of each row, and its gradient. Both are zero where the label is not one of the classes."""
    log_q = log_probabilities(logits)
    known = ((labels >= 0) & (labels < logits.shape[1]))[:, None]
    index = labels[:, None] * known
    value = -(log_q.gather(1, index) * known)[:, 0]
    return value, log_q.exp_().scatter_add_(1, index, log_q.new_full(index.shape, -1)).mul_(known)


def taught_loss(
    logits: Tensor, target: Tensor, labels: Tensor, options: Any, temperature: float
) -> tuple[Tensor, Tensor]:
    """The weighted sums of those of the soft and the hard loss that the options ask for, and their one gradient."""
    parts = []
    if options.soft_weight:
        parts.append((options.soft_weight, *divergence(logits, target, options.loss, temperature, options.jsd_beta)))
    if options.hard_weight:
        parts.append((options.hard_weight, *cross_entropy(logits, labels)))
    first, *others = (gradient if weight == 1 else gradient.mul_(weight) for weight, _, gradient in parts)
    return torch.stack([weight * values.sum() for weight, values, _ in parts]), sum(others, first)


def _softened(logits: Tensor, temperature: float) -> Tensor:
    copy = logits.to(exact_dtype(logits), copy=True)
    return copy if temperature == 1 else copy.div_(temperature)


def _student_kl(log_q: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """KL(q || other), and its gradient q (log q - other - KL)."""
    q, ratio = log_q.exp(), log_q - other
    value = (q * ratio).sum(-1, keepdim=True)
    return value[:, 0], ratio.sub_(value).mul_(q)


def draw(weights: Tensor, generator: torch.Generator) -> Tensor:
    """One column for each row, in proportion to `weights`. Far faster than torch.multinomial on wide rows."""
    edges = weights.cumsum(-1)
    points = torch.rand(len(weights), 1, generator=generator).to(edges) * edges[:, -1:]
    return torch.searchsorted(edges, points)[:, 0].clamp(max=weights.shape[-1] - 1)


def chunk_rows(is_cpu: bool) -> int:
    """Enough for a fast matrix product, and few enough that their logits are cheap to hold."""
    return 256 if is_cpu else 1024


def chunks(rows: Tensor, size: int | None = None) -> Iterator[slice]:
    size = size or chunk_rows(rows.is_cpu)
    return (slice(start, start + size) for start in range(0, len(rows), size))


def cached_rows(logits: Tensor) -> int:
    """How many rows to put through a softmax at once. On a CPU, staying in the cache is several times faster."""
    return max(2, (400_000 if logits.is_cpu else 2**25) // logits.shape[1])


def output_loss(
    features: Tensor, head: nn.Module, loss_for: Callable[[slice], RowLoss], classes: int | None = None
) -> Tensor:
    """The terms of a loss on the first `classes` of `head(features)`, each summed over the rows.

    `loss_for(rows)` gives the loss of one chunk. The terms share one gradient, which the first of them carries: they
    must all be added with the same weight.
    """
    weights = [weight for weight in head.parameters() if weight.requires_grad]
    return _OutputLoss.apply(head, loss_for, classes, torch.is_grad_enabled(), features, *weights)


class _OutputLoss(torch.autograd.Function):
    """Each chunk is differentiated at once, so what it allocates is freed before the next and never recomputed."""

    @staticmethod
    def forward(
        ctx: Any, head: nn.Module, loss_for: Any, classes: int | None, differentiate: bool, *inputs: Tensor
    ) -> Tensor:
        (features, *weights), terms = inputs, []
        gradient = torch.empty_like(features)
        sums = [torch.zeros_like(w, dtype=exact_dtype(w)) for w in weights * differentiate]
        for rows in chunks(features):
            with torch.set_grad_enabled(differentiate):
                chunk = features[rows].detach().requires_grad_(differentiate)
                logits = head(chunk)
            loss = loss_for(rows)
            # A linear head's backward pass does not read its output, so the gradient can take the logits' place.
            slopes = logits.detach() if isinstance(head, nn.Linear) else logits.detach().clone()
            slopes[:, classes or slopes.shape[1] :] = 0
            for at in chunks(slopes, cached_rows(slopes)):
                values, slopes[at, :classes] = loss(slopes[at, :classes], at)
                terms.append(values)
            if differentiate:
                gradient[rows], *parts = torch.autograd.grad(logits, [chunk, *weights], slopes)
                for total, part in zip(sums, parts, strict=True):
                    total += part
            del logits, slopes, loss
        ctx.save_for_backward(gradient, *sums)
        return torch.stack(terms).sum(0)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *(gradient * upstream[0].flatten()[0] for gradient in ctx.saved_tensors)


def embedding_divergence(ours: Tensor, theirs: Tensor) -> Tensor:
    """For each row, about the KL divergence that a turned embedding causes in a choice among texts or images."""
    ours, theirs = (nn.functional.normalize(each.to(exact_dtype(each)), dim=-1) for each in (ours, theirs))
    return CONCENTRATION / 2 * (ours - theirs).square().sum(-1)
