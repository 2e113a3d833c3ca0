"""UPop (Shi et al., 2023) and its baselines: masks on heads and MLPs, and which of their entries go."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from paredown.errors import ParedownError
from paredown.family import Branch, Tower
from paredown.options import PruneOptions, settings
from paredown.plan import Plan, block_key
from paredown.pruning.shapes import check_prunable, size_of, unreachable
from paredown.sizes import parse_share
from paredown.structure import Structure
from paredown.taps import Site, Tap

Ratios = Sequence[float] | None  # the share that goes from each mask. None: all are ranked together
_GRID = 0.6, 1.0, 1.4  # what attention loses for each share that the MLPs lose; and the first tower against the others
_ROUNDS = 4  # of iterative pruning


@dataclass(frozen=True)
class Mask:
    """One vector over an MLP's neurons, or over the channels of a head, which all heads of that module share."""

    tower: Tower
    block: int
    branch: Branch
    entries: slice  # among those of all masks
    cost: int  # the parameters that go with one entry

    @property
    def size(self) -> int:
        return self.entries.stop - self.entries.start

    @property
    def readers(self) -> list[str]:
        return [self.tower.prefix(self.block) + reader for reader in self.branch.readers]

    def times(self, values: Tensor, tensor: Tensor, axis: int = -1) -> Tensor:
        units = tensor.movedim(axis, -1).unflatten(-1, (-1, self.size))
        return (units * values[self.entries].to(tensor)).flatten(-2).movedim(-1, axis)


class Masks:
    """All of one model's. Creating one checks that the size can be reached, and needs no weights."""

    def __init__(self, structure: Structure, options: PruneOptions, bytes_each: int) -> None:
        check_prunable(structure, options)
        self.structure, self.shrink = structure, options.shrink
        self.all: list[Mask] = []
        for tower in structure.family.towers:
            part = structure.part(tower)
            for block, branch in itertools.product(range(part.depth), tower.branches):
                dim, start = branch.head_dim or branch.dim, self.all[-1].entries.stop if self.all else 0
                cost = part.block_count({}) - part.block_count({part.dims[dim].field: part.size(dim) - 1})
                self.all.append(Mask(tower, block, branch, slice(start, start + part.size(dim)), cost))
        self.costs = self._each([mask.cost for mask in self.all])
        self.attends = self._each([mask.branch.head_dim is not None for mask in self.all])
        total, self.parameters = structure.count(), size_of(structure, options, bytes_each)
        self.removed = total - self.parameters
        ways = self._allocations(options)
        self.allocations = {name: ratios for name, ratios in ways.items() if self._most(ratios) >= self.removed}
        if not self.allocations:
            how = "at these ratios" if options.ratio else "since UPop keeps every layer and the embeddings"
            raise unreachable(options.keep, total - max(map(self._most, ways.values())), total, how)

    @property
    def learnt(self) -> bool:
        """The baselines train their masks, and remove the entries that end nearest to zero."""
        return self.shrink in ("one-shot", "iterative")

    def progress(self, step: int, steps: int) -> float:
        """p_t / p: the share of all that goes which is chosen after a step, counted from 1."""
        done = (step - 1) / (steps - 1) if step < steps else 1.0
        if self.learnt:
            rounds = _ROUNDS if self.shrink == "iterative" else 1
            return step * rounds // steps / rounds
        return math.sqrt((1 - math.cos(math.pi * done)) / 2) if self.shrink == "cosine" else done

    def select(self, scores: Tensor, share: float, ratios: Ratios, gone: Tensor | None = None) -> Tensor:
        """Which entries go: those that are `gone` already, and then those of the highest scores."""
        standard, chosen = torch.empty_like(scores), torch.zeros_like(self.attends)
        for pool in (self.attends, ~self.attends):
            standard[pool] = (scores[pool] - scores[pool].mean()) / scores[pool].std().clamp(min=1e-30)
        if gone is not None:
            standard[gone] = torch.inf
        if ratios is not None:
            for mask, ratio in zip(self.all, ratios, strict=True):
                chosen[mask.entries][standard[mask.entries].topk(_count(mask, ratio * share)).indices] = True
            return chosen
        for mask in self.all:  # each keeps an entry
            standard[mask.entries][standard[mask.entries].argmin()] = -torch.inf
        order = standard.argsort(descending=True, stable=True)
        chosen[order] = self.costs[order].cumsum(0) - self.costs[order] < math.ceil(self.removed * share)
        return chosen

    def taps(self, values: Tap) -> dict[Site, Tap]:
        """Each multiplies queries, keys, values or neurons by its part of what `values` gives for them."""

        def masked(mask: Mask, output: Tensor) -> Tensor:
            return mask.times(values(output), output)  # type: ignore[arg-type]

        return {Site(reader, "output"): partial(masked, mask) for mask in self.all for reader in mask.readers}

    def plan(self, values: Tensor) -> Plan:
        """It keeps the entries that are not zero."""
        keys = (block_key(mask.tower, mask.block, mask.branch.head_dim or mask.branch.dim) for mask in self.all)
        return Plan(
            indices={key: values[m.entries].nonzero()[:, 0].tolist() for key, m in zip(keys, self.all, strict=True)}
        )

    def folded(self, values: Tensor, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The weights that do without the masks what these did with them."""
        masks = {reader: mask for mask in self.all for reader in mask.readers}
        found = ((name, tensor, masks.get(name.rpartition(".")[0])) for name, tensor in tensors.items())
        return {name: mask.times(values, tensor, 0) if mask else tensor for name, tensor, mask in found}

    def _each(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values).repeat_interleave(torch.tensor([mask.size for mask in self.all]))

    def _most(self, ratios: Ratios) -> int:
        return sum(
            m.cost * _count(m, ratio) for m, ratio in zip(self.all, ratios or [1.0] * len(self.all), strict=True)
        )

    def _allocations(self, options: PruneOptions) -> dict[str, Ratios]:
        """By a description of each."""
        if options.allocation == "unified" and not options.ratio:
            return {"unified": None}
        fixed, towers = self._by_hand(options.ratio), self.structure.family.towers
        if options.allocation != "grid":
            return {"by hand" if fixed else "equal": self._spread([1.0] * len(self.all), fixed)}
        return {
            f"attention x{attention}" + f", {towers[0].name} x{first}" * (len(towers) > 1): self._spread(
                [(attention if m.branch.head_dim else 1) * (first if m.tower is towers[0] else 1) for m in self.all],
                fixed,
            )
            for attention, first in itertools.product(_GRID, _GRID if len(towers) > 1 else [1.0])
        }

    def _by_hand(self, given: Sequence[str]) -> dict[int, float]:
        """The share that goes, by the number of each mask that is named. The more exact name prevails."""
        shares = {key: 1 - parse_share(text, "--ratio") for key, text in settings(given, "--ratio", "mlp=40%").items()}
        names = [(f"{m.tower.name}.{m.branch.name}", m.branch.name, m.tower.name) for m in self.all]
        if unknown := shares.keys() - (known := dict.fromkeys(itertools.chain(*names))):
            raise ParedownError(f"--ratio {min(unknown)} names no component. This model has {', '.join(known)}.")
        found = ([shares[name] for name in own if name in shares] for own in names)
        return {number: own[0] for number, own in enumerate(found) if own}

    def _spread(self, weights: Sequence[float], fixed: Mapping[int, float]) -> list[float]:
        """The least ratios in proportion to the `weights` that meet the size, beside the `fixed` ones."""

        def ratios(scale: float) -> list[float]:
            return [fixed.get(number, min(1.0, scale * weight)) for number, weight in enumerate(weights)]

        low, high = 0.0, 1 / min(weights)
        for _ in range(30):
            middle = (low + high) / 2
            low, high = (low, middle) if self._most(ratios(middle)) >= self.removed else (middle, high)
        return ratios(high)


def _count(mask: Mask, ratio: float) -> int:
    return min(mask.size - 1, round(ratio * mask.size))
