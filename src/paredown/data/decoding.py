"""Token-by-token generation for a batch of prompts."""

from collections.abc import Collection, Iterator, Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from paredown.losses import draw

_TOP_K = 64


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    ends = model.generation_config.eos_token_id
    return {end for end in (*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id) if end is not None}


@torch.no_grad()
def decode(
    model: Any,
    prompts: Sequence[Sequence[int]],
    ends: Collection[int],
    limit: int | Sequence[int],
    temperature: float = 0,
    seed: int = 0,
    classes: int | None = None,
) -> Iterator[dict[int, int]]:
    """Yield {prompt number: next token} until each has written an end token or its `limit`. 0 is greedy.

    Unlike transformers' `generate`, this stops computing the rows that have ended, and never copies the cache to grow
    it. Both matter for the wide batches in which a model writes its own data.
    """
    limits = [limit] * len(prompts) if isinstance(limit, int) else limit
    width, limit = max(map(len, prompts)), max(limits)
    last = max(len(prompt) + most for prompt, most in zip(prompts, limits, strict=True)) - 1  # ended rows may linger
    ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=model.device)
    pads = torch.tensor([width - len(prompt) for prompt in prompts], device=model.device)
    positions = torch.arange(width + limit, device=model.device) - pads[:, None]  # negative on the padding
    cache = DynamicCache(config=model.config)
    cache.layers = [_Reserved(width + limit) if type(layer) is DynamicLayer else layer for layer in cache.layers]
    cache_argument = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    generator = torch.Generator().manual_seed(seed)
    rows, running = list(range(len(prompts))), set(range(len(prompts)))
    for length in range(width, width + limit):
        logits = model(
            input_ids=ids,
            attention_mask=positions[:, :length] >= 0,
            position_ids=positions[:, length - ids.shape[1] : length].clamp(0, last),
            use_cache=True,
            logits_to_keep=torch.tensor([-1]),  # a slice is not contiguous, and torch then copies the head for each row
            **{cache_argument: cache},
        ).logits[:, -1, :classes]
        ids = _choose(logits, temperature, generator)
        written = {row: token for row, token in zip(rows, ids[:, 0].tolist(), strict=True) if row in running}
        yield written
        running -= {row for row, token in written.items() if token in ends or length + 1 - width >= limits[row]}
        if not running:
            return
        if len(running) < 0.85 * len(rows):  # dropping rows copies the cache, so let a few gather first
            kept = torch.tensor([index for index, row in enumerate(rows) if row in running], device=model.device)
            cache.batch_select_indices(kept)
            ids, positions, rows = ids[kept], positions[kept], sorted(running)


def complete(steps: Iterator[dict[int, int]]) -> list[list[int]]:
    """All that `decode` writes, by prompt."""
    written: dict[int, list[int]] = {}
    for step in steps:
        for row, token in step.items():
            written.setdefault(row, []).append(token)
    return list(written.values())


def _choose(logits: Tensor, temperature: float, generator: torch.Generator) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    best = logits.float().topk(min(_TOP_K, logits.shape[-1]))
    return best.indices.gather(-1, draw((best.values / temperature).softmax(-1), generator)[:, None])


class _Reserved(DynamicLayer):
    """A layer's cache that reserves its room once, and shows attention only the filled part."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity, self.filled = capacity, 0
        self.room: list[Tensor] = []  # keys and values, each (rows, heads, capacity, head_dim)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.room:
            self.lazy_initialization(keys, values)
            self.room = [new.new_empty(*new.shape[:2], self.capacity, new.shape[3]) for new in (keys, values)]
        start, self.filled = self.filled, self.filled + keys.shape[2]
        self.room[0][:, :, start : self.filled], self.room[1][:, :, start : self.filled] = keys, values
        self.keys, self.values = (room[:, :, : self.filled] for room in self.room)
        return self.keys, self.values

    def batch_select_indices(self, indices: Tensor) -> None:
        for room in self.room:
            room[: len(indices), :, : self.filled] = room[indices, :, : self.filled]
        self.room = [room[: len(indices)] for room in self.room]
