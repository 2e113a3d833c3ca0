"""Ways round torch's slow paths. None changes what is computed."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from paredown.kernels import STRIPS, rms_norm
from paredown.machine import core_quota

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def tuned() -> Iterator[None]:
    """The settings that every command runs under."""
    # cuDNN's attention builds a plan for each new shape, and shapes change with every batch and every written token.
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]
    with sdpa_kernel(kernels), _reusing_memory(), _within_quota():
        yield


@contextmanager
def _within_quota() -> Iterator[None]:
    """torch starts a thread for each core of the machine, also in a container that gets the time of only a few."""
    before, quota = torch.get_num_threads(), core_quota()
    if quota is None or quota >= before or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    torch.set_num_threads(quota)
    try:
        yield
    finally:
        torch.set_num_threads(before)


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
    """Compute attention as plain matrix products, in a third of the time of torch's fused bf16 CPU kernel.

    Scores are rounded as in transformers' eager attention. Reported figures are never measured this way.
    """
    before = model.config._attn_implementation
    with attention(model, STRIPS if model.device.type == "cpu" and before == "sdpa" else before):
        yield


@contextmanager
def attention(model: Any, implementation: str) -> Iterator[None]:
    before = model.config._attn_implementation
    if implementation == before:  # BLIP has only one, and complains of being asked
        yield
        return
    model.set_attn_implementation(implementation)
    try:
        yield
    finally:
        model.set_attn_implementation(before)


def fuse_norms(model: nn.Module, offset: float) -> None:
    """Make each RMS norm of a working copy one operation. Its gain is its weight plus `offset`."""

    def forward(norm: Any, eps: float, stream: Tensor) -> Tensor:
        return rms_norm(stream, norm.weight + offset if offset else norm.weight, eps)

    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = partial(forward, module, vars(module).get("variance_epsilon") or vars(module)["eps"])


def positions_first(tokens: Tensor) -> Tensor:
    """The same values, laid out for nn.MultiheadAttention. Otherwise it copies a frozen weight for each position."""
    return tokens.transpose(0, 1).contiguous().transpose(0, 1)
