"""Attention and RMS norm from torch's fastest CPU operations, and backward passes that keep little."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from paredown.losses import exact_dtype

STRIPS = "paredown_strips"  # the name of the attention, for transformers
_STRIP = 128  # queries
_MOST_PATCHES = 1100  # whose attention weights are all held at once


def rms_norm(stream: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Of the last axis. On a CPU, torch's own is a chain of six operations that keeps two fp32 copies."""
    if stream.is_cpu:
        return _RMSNorm.apply(stream.reshape(-1, len(gain)), gain, eps).view(stream.shape)
    return nn.functional.rms_norm(stream, gain.shape, gain, eps)


class _RMSNorm(torch.autograd.Function):
    """Batch norm's kernel scales each row in one pass, and layer norm's backward pass differs only by a mean."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, gain: Tensor, eps: float) -> Tensor:
        squares = torch.linalg.vector_norm(rows, dim=1, dtype=exact_dtype(rows)).square_().div_(len(gain))
        ctx.save_for_backward(rows, gain, scales := squares.add_(eps).rsqrt_())
        return _scaled(rows, gain, scales)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (rows, gain, scales), slopes = ctx.saved_tensors, upstream[0].contiguous()
        wanted = [True, ctx.needs_input_grad[1], False]
        by_rows, by_gain, _ = torch.ops.aten.native_layer_norm_backward(
            slopes, rows, gain.shape, torch.zeros_like(scales), scales, gain.to(scales), None, wanted
        )
        return by_rows.add_(((slopes @ gain) * scales / len(gain)).to(rows)[:, None]), by_gain, None


def _scaled(rows: Tensor, gain: Tensor, scales: Tensor) -> Tensor:
    zeros, ones = torch.zeros_like(scales), torch.ones_like(scales)
    return torch.batch_norm(rows[None], scales, None, zeros, ones, False, 0, 0, False)[0].mul_(gain)


def lean_backward() -> torch.autograd.graph.saved_tensors_hooks:
    """Within this, no result of a norm, an activation or a gate is kept for the backward pass.

    Each is computed again from its inputs, which are kept anyway. That saves two fifths of the activations.
    """

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        node: Any = tensor.grad_fn
        while node is not None and node.name() == "ViewBackward0":
            node = node.next_functions[0][0]
        name, shape = node and node.name(), tensor.shape
        # A product with a constant keeps only the constant.
        if name in _AGAIN and (name != "MulBackward0" or all(source for source, _ in node.next_functions)):
            return lambda: _AGAIN[name](node).view(shape)
        kept = tensor.detach()
        return lambda: kept

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda compute: compute())


_AGAIN: dict[str, Callable[[Any], Tensor]] = {
    "_RMSNormBackward": lambda node: _scaled(*node.saved_tensors),
    "SiluBackward0": lambda node: nn.functional.silu(node._saved_self),
    "GeluBackward0": lambda node: nn.functional.gelu(node._saved_self, approximate=node._saved_approximate),
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
}


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    rows, heads, length, width = query.shape
    causal = options.get("is_causal") or getattr(module, "is_causal", False)
    if not causal and attention_mask is None and length <= _MOST_PATCHES and not options.get("dropout"):
        scores = (query * options["scaling"]).contiguous() @ key.contiguous().mT
        return (scores.softmax(-1) @ value.contiguous()).transpose(1, 2), None
    if not getattr(module, "is_causal", False) or options.get("dropout") or length != key.shape[2]:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # (rows, kv_heads, positions, group, width): the queries that share a key head become rows of one product.
    grouped = query.unflatten(1, (key.shape[1], -1)).transpose(2, 3)
    output = _Strips.apply(grouped, key * options["scaling"], value, attention_mask)
    return output.view(rows, length, heads, width), None


class _Strips(torch.autograd.Function):
    """Causal attention for a strip of queries at a time. The backward pass computes each strip's weights again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """The result is (rows, positions, kv_heads, group, width)."""
        output = query.new_empty(query.transpose(1, 2).shape)
        for here, _, _, weights in _strips(query, key, mask):
            part = weights @ value[:, :, : here.stop].contiguous()
            output[:, here] = part.unflatten(2, (-1, query.shape[3])).transpose(1, 2)
        ctx.save_for_backward(query, key, value, mask)
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, mask = ctx.saved_tensors
        by_query, by_key, by_value = torch.empty_like(query), *torch.zeros(2, *key.shape, dtype=exact_dtype(key))
        for here, queries, keys, weights in _strips(query, key, mask):
            slopes = upstream[0][:, here].transpose(1, 2).flatten(2, 3).contiguous()
            by_value[:, :, : here.stop] += weights.mT @ slopes
            by_weights = slopes @ value[:, :, : here.stop].mT.contiguous()
            by_scores = torch._softmax_backward_data(by_weights, weights, -1, weights.dtype)
            by_query[:, :, here] = (by_scores @ keys).unflatten(2, (-1, query.shape[3]))
            by_key[:, :, : here.stop] += by_scores.mT @ queries
        return by_query, by_key, by_value, None


def _strips(query: Tensor, key: Tensor, mask: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Each strip's positions, queries, keys and weights. Later keys are hidden from the whole strip."""
    length, group = query.shape[2:4]
    future = query.new_full((_STRIP, _STRIP), -torch.inf).triu(1)[:, None]
    for start in range(0, length, _STRIP):
        end = min(start + _STRIP, length)
        queries, keys = query[:, :, start:end].flatten(2, 3).contiguous(), key[:, :, :end].contiguous()
        scores = queries @ keys.mT.contiguous()
        if mask is None:
            scores.unflatten(2, (-1, group))[..., start:] += future[: end - start, :, : end - start]
        else:
            scores.unflatten(2, (-1, group)).add_(mask[:, :, start:end, None, :end])
        yield slice(start, end), queries, keys, scores.softmax(-1)


def _added_mask(dtype: torch.dtype, **options: Any) -> Tensor | None:
    """Adding a mask is several times faster than filling by one."""
    seen = sdpa_mask(**options)
    return None if seen is None else torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)


AttentionInterface.register(STRIPS, _attend)
AttentionMaskInterface.register(STRIPS, _added_mask)
