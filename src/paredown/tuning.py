"""Ways round torch's slow paths. None changes what is computed."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_STRIP, _LONGEST = 128, 1024  # the backward pass keeps the attention weights, whose size is quadratic
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def tuned() -> Iterator[None]:
    """The settings that every command runs under."""
    # cuDNN's attention builds a plan for each new shape, and shapes change with every batch and every written token.
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]
    with sdpa_kernel(kernels), _reusing_memory():
        yield


@contextmanager
def _reusing_memory() -> Iterator[None]:
    """Stop glibc from handing freed activations back to the kernel, only to fault them in again for the next batch."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)  # these two values are where glibc's own adjustment ends up
        libc.malloc_trim(0)


def release_memory(needed: int) -> None:
    """Hand freed memory back before a large allocation, which cannot reuse it. For a small one it does not pay."""
    if needed > 16 << 20 and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def strip_attention(model: Any) -> Iterator[None]:
    """Compute causal attention as plain matrix products, in a third of the time of torch's fused bf16 CPU kernel.

    Scores are rounded as in transformers' eager attention. Reported figures are never measured this way.
    """
    before = model.config._attn_implementation
    with attention(model, "paredown_strips" if model.device.type == "cpu" and before == "sdpa" else before):
        yield


@contextmanager
def attention(model: Any, implementation: str) -> Iterator[None]:
    before = model.config._attn_implementation
    model.set_attn_implementation(implementation)
    try:
        yield
    finally:
        model.set_attn_implementation(before)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    rows, heads, length, width = query.shape
    plain = getattr(module, "is_causal", False) and not options.get("dropout")
    if not plain or length != key.shape[2] or length > _LONGEST:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    group = heads // key.shape[1]
    # (rows * kv_heads, positions * group, width): the queries that share a key head become rows of one product.
    query = (query * options["scaling"]).unflatten(1, (-1, group)).transpose(2, 3).reshape(-1, length * group, width)
    key, value = key.flatten(0, 1), value.flatten(0, 1)
    future = query.new_full((_STRIP, _STRIP), -torch.inf).triu(1).repeat_interleave(group, 0)
    outputs = []
    for start, strip in zip(range(0, length, _STRIP), query.split(_STRIP * group, 1), strict=True):
        end = min(start + _STRIP, length)  # later keys are hidden from the whole strip
        scores = strip @ key[:, :end].mT.contiguous()
        if attention_mask is None:
            scores.detach()[:, :, start:] += future[: strip.shape[1], : end - start]
        else:
            scores.detach().view(rows, -1, end - start, group, end).add_(attention_mask[:, :, start:end, None, :end])
        outputs.append(scores.softmax(-1) @ value[:, :end].contiguous())
    output = torch.cat(outputs, 1).view(rows, -1, length, group, width)
    return output.transpose(1, 2).reshape(rows, length, heads, width), None


def _added_mask(dtype: torch.dtype, **options: Any) -> Tensor | None:
    """Adding a mask is several times faster than filling by one."""
    seen = sdpa_mask(**options)
    return None if seen is None else torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)


AttentionInterface.register("paredown_strips", _attend)
AttentionMaskInterface.register("paredown_strips", _added_mask)
