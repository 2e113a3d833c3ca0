"""Carries calibration data through a tower one block at a time, and sums statistics on the way."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from paredown.family import Branch, Tower
from paredown.shelf import Shelf
from paredown.taps import bypass, intercept
from paredown.tasks import Batch, Task

_MOST_LIFT = 8.0
_Call = tuple[tuple[Any, ...], dict[str, Any]]


class Calibration:
    """Some batches, and named streams of them that wait on a shelf between blocks.

    The last `held_out` batches are for checking, and must stay out of all statistics. Batches are known by their
    number among all that were given, of which only those that pass through the tower are kept.
    """

    def __init__(
        self,
        task: Task,
        tower: Tower,
        batches: Sequence[Batch],
        shelf: Shelf,
        held_out: int = 0,
        towers: Sequence[Tower] = (),
    ) -> None:
        """`towers` are all of the model's. The others are skipped wherever that changes nothing."""
        self.task, self.tower, self.shelf, self.others = task, tower, shelf, [t for t in towers if t is not tower]
        self.inputs = {index: batch for index, batch in enumerate(batches) if batch.passes(tower)}
        self.batches = {index: batch.within(tower) for index, batch in self.inputs.items()}
        self.prose = task.generates or (task.talks and not tower.tokens)  # it is a language model
        self.visual = task.sees and not self.prose  # it meets nothing that is unlike its calibration data
        self.emphasis = 1.0  # how many times the weight of another token has one that a head reads
        self.all = list(self.batches)
        self.learning = [index for index in self.all if index < len(batches) - held_out]
        self.held_out = self.all[len(self.learning) :]
        self.tokens = sum(self.batches[index].tokens for index in self.learning)
        self.earlier: Mapping[str, Calibration] = {}  # of towers whose streams have passed their last block
        self.calls: dict[
            Hashable, dict[int, list[_Call]]
        ] = {}  # masks and positions, by entered stream, batch and block

    def __getitem__(self, key: tuple[Hashable, int]) -> Tensor:
        return self.shelf[id(self), *key]

    def __setitem__(self, key: tuple[Hashable, int], stream: Tensor) -> None:
        self.shelf[id(self), *key] = stream

    def copy(self, *key: Hashable) -> Tensor:
        return self.shelf.copy((id(self), *key))

    def discard(self, *streams: Hashable) -> None:
        for stream in streams:
            for index in self.all:
                self.shelf.discard((id(self), stream, index))

    def enter(self, model: Any, stream: Hashable) -> None:
        """Start a stream at the model's first block. What it takes from `earlier` towers is their stream of that name.

        Where it takes nothing, the first model to enter says how blocks are called.
        """
        made = {}
        for index, batch in self.inputs.items():
            passed = {name: earlier for name, earlier in self.earlier.items() if index in earlier.inputs}
            given = {name: passed[name][stream, index] for name in self.tower.follows if name in passed}
            with (
                self._skipping(model, self.tower.follows, given),
                bypass(model.get_submodule(self.tower.blocks)) as calls,
            ):
                self.task.features(model, batch)
            self[stream, index] = calls[0][0][0]
            made[index] = [(args[1:], kwargs) for args, kwargs in calls]
        self.calls[stream] = made if self.tower.follows else next(iter(self.calls.values()), made)

    def call(self, block: nn.Module, number: int, stream: Tensor, index: int, entered: Hashable = None) -> Tensor:
        args, kwargs = (self.calls[entered] if entered else next(iter(self.calls.values())))[index][number]
        return block(stream, *args, **kwargs)

    def call_until(self, block: nn.Module, number: int, name: Hashable, index: int, branch: Branch) -> Tensor:
        """A stream that was entered, as it reaches one of the block's branches."""
        run = partial(self.call, block, number, self[name, index], index, name)
        return intercept(block.get_submodule(branch.entry), run)[0][0]

    def advance(self, block: nn.Module, number: int, stream: Hashable, into: Hashable | None = None) -> None:
        for index in self.all:
            self[stream if into is None else into, index] = self.call(block, number, self[stream, index], index)

    def leave(self, model: Any, stream: Tensor, index: int) -> Tensor:
        """What the model's head would read if its last block gave this stream."""
        needed = [tower.name for tower in self.others if self.tower.name in tower.follows]
        with self._skipping(model, needed, {}), bypass(model.get_submodule(self.tower.blocks), stream):
            return self.task.features(model, self.inputs[index])

    def balance(self, indices: Sequence[int]) -> dict[str, float]:
        """For each kind of batch, the weight of one prediction: all of one kind together weigh 1."""
        counts = Counter[str]()
        for index in indices:
            counts[self.inputs[index].kind] += len(self.inputs[index].labels)
        return {kind: 1 / max(1, count) for kind, count in counts.items()}

    def counted(self, index: int) -> Tensor:
        """(rows, positions): the root of each token's weight. Few answers are lifted to the weight of many codes."""
        batch, lift = self.batches[index], max(self.emphasis, self._rarity)
        if lift == 1:
            return batch.real
        if batch.kind:
            return batch.real * (lift / self._rarity) ** 0.5
        return torch.where(batch.scored, lift**0.5, batch.real * (lift / self.emphasis) ** 0.5)

    @cached_property
    def _rarity(self) -> float:
        balance = self.balance(self.all)
        return min(balance.get("", 0) / min(balance.values(), default=1), _MOST_LIFT) or 1.0

    @contextmanager
    def _skipping(self, model: Any, needed: Collection[str], given: Mapping[str, Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for tower in self.others:
                if tower.name in given or tower.name not in needed:
                    stack.enter_context(bypass(model.get_submodule(tower.blocks), given.get(tower.name)))
            yield


def run_branch(block: nn.Module, branch: Branch, stream: Tensor) -> Tensor:
    """The stream after a branch that treats each position alone."""
    added = stream
    for name in filter(None, (branch.norm, *branch.modules, branch.output_norm)):
        added = block.get_submodule(name)(added)
    return block.get_submodule(branch.sum_norm)(stream + added) if branch.sum_norm else stream + added


def token_weights(stream: Tensor, real: Tensor) -> Tensor:
    """(rows, positions, 1): zero on padding, else the inverse of the stream's norm.

    The next norm layer divides by that, so errors matter relative to it. Unweighted, the huge activations of each
    sample's first token would outweigh all others.
    """
    norm = torch.linalg.vector_norm(stream, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.where((real[..., None] > 0) & (norm > 0), real[..., None] / norm, 0)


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
        """Mirrored in place: for a wide layer, a copy is a large part of all memory."""
        for start in range(self.strip, len(self.upper), self.strip):
            self.upper[start : start + self.strip, :start] = self.upper[:start, start : start + self.strip].T
        return self.upper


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
