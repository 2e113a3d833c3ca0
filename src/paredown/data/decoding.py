"""Token-by-token generation for a batch of prompts."""

from collections.abc import Callable, Collection, Iterator, Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from paredown.losses import draw

_TOP_K = 64
_PIECE = {True: 512, False: 2048}  # tokens of each prompt that are read at once, by whether it is a CPU


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    ends = model.generation_config.eos_token_id
    return {end for end in (*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id) if end is not None}


class Context:
    """Prompts, padded on the left, and the keys and values of all that a model has read of them and after them."""

    def __init__(self, model: Any, prompts: Sequence[Sequence[int]], limits: Sequence[int]) -> None:
        width, device = max(map(len, prompts)), model.device
        self.ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=device)
        pads = torch.tensor([width - len(prompt) for prompt in prompts], device=device)
        self.positions = torch.arange(room := width + max(limits), device=device) - pads[:, None]  # negative on padding
        self.last = max(len(prompt) + most for prompt, most in zip(prompts, limits, strict=True)) - 1
        self.cache, self.length = DynamicCache(config=model.config), 0
        self.cache.layers = [_Reserved(room) if type(layer) is DynamicLayer else layer for layer in self.cache.layers]
        self.argument = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"

    def read(self, tokens: int) -> dict[str, Any]:
        """The model's arguments for so many further tokens of each row. Rows that have ended may linger."""
        start, self.length = self.length, self.length + tokens
        return {
            "attention_mask": self.positions[:, : self.length] >= 0,
            "position_ids": self.positions[:, start : self.length].clamp(0, self.last),
            "use_cache": True,
            self.argument: self.cache,
        }

    def select(self, rows: Tensor) -> None:
        self.cache.batch_select_indices(rows)
        self.positions = self.positions[rows]


@torch.no_grad()
def decode(
    model: Any,
    prompts: Sequence[Sequence[int]],
    ends: Collection[int],
    limit: int | Sequence[int],
    temperature: float = 0,
    seed: int = 0,
    classes: int | None = None,
    embed: Callable[[Tensor], Tensor] | None = None,
) -> Iterator[dict[int, int]]:
    """Yield {prompt number: next token} until each has written an end token or its `limit`. 0 is greedy.

    Unlike transformers' `generate`, this stops computing the rows that have ended, and never copies the cache to grow
    it. Both matter for the wide batches in which a model writes its own data. `embed` reads prompts that hold images.
    """
    limits = [limit] * len(prompts) if isinstance(limit, int) else limit
    context, generator = Context(model, prompts, limits), torch.Generator().manual_seed(seed)
    ids, rows, running = context.ids, list(range(len(prompts))), set(range(len(prompts)))
    # Some ropes turn all positions by factors that depend on the last one, and so must read a prompt whole.
    whole = embed or (getattr(model.config, "rope_parameters", None) or {}).get("rope_type") in ("longrope", "dynamic")
    while not whole and ids.shape[1] > (piece := _PIECE[ids.is_cpu]):  # so that activations and masks stay small
        model.base_model(input_ids=ids[:, :piece], **context.read(piece))
        ids = ids[:, piece:]
    for count in range(1, max(limits) + 1):
        logits = model(
            **{"inputs_embeds": embed(ids)} if embed and count == 1 else {"input_ids": ids},
            **context.read(ids.shape[1]),
            logits_to_keep=torch.tensor([-1]),  # a slice is not contiguous, and torch then copies the head for each row
        ).logits[:, -1, :classes]
        ids = choose(logits, temperature, generator)
        written = {row: token for row, token in zip(rows, ids[:, 0].tolist(), strict=True) if row in running}
        yield written
        running -= {row for row, token in written.items() if token in ends or count >= limits[row]}
        if not running:
            return
        if len(running) < 0.85 * len(rows):  # dropping rows copies the cache, so let a few gather first
            kept = torch.tensor([index for index, row in enumerate(rows) if row in running], device=model.device)
            context.select(kept)
            ids, rows = ids[kept], sorted(running)


def complete(steps: Iterator[dict[int, int]]) -> list[list[int]]:
    """All that `decode` writes, by prompt."""
    written: dict[int, list[int]] = {}
    for step in steps:
        for row, token in step.items():
            written.setdefault(row, []).append(token)
    return list(written.values())


def choose(logits: Tensor, temperature: float, generator: torch.Generator, most: int = _TOP_K) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    best = logits.float().topk(min(most, logits.shape[-1]))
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
