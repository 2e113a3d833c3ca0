"""How a model family is described, and what follows from a description.

A weight's shape is written in named dimensions: axes are separated by commas, `*` nests dimensions (outermost first)
and `+` concatenates them. A query weight is "heads*head_dim, hidden"; a fused gate and up is "mlp+mlp, hidden".
An axis that is never cut may be given as a number.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

from torch import nn

from paredown.errors import ParedownError

Axis = tuple[tuple[str, ...], ...]  # concatenated segments, each a product of dimensions
Shape = Mapping[str, int]  # config field -> value, for the fields that change


@dataclass(frozen=True)
class Dim:
    """A named dimension. Dimensions with the same config field share a size, but not their kept indices."""

    field: str  # dotted where the config is nested: "text_config.hidden_size"
    meaning: str
    per_block: bool = False  # each block keeps its own indices


@dataclass(frozen=True)
class Branch:
    """A sublayer that adds to the residual stream. Module names are relative to the block."""

    name: str
    dim: str  # the dimension along the input of `output`
    norm: str
    module: str
    output: str  # the linear layer that writes to the stream, and that repair refits
    norm_first: bool = True  # stream + module(norm(stream)), not norm(stream + module(stream))
    reads: str | None = None  # the other tower that it attends to


@dataclass(frozen=True)
class Tower:
    """A stack of equal blocks."""

    name: str
    blocks: str  # path of the ModuleList
    depth: str  # config field with the number of blocks
    weights: Mapping[str, str]  # name inside a block -> shape
    branches: tuple[Branch, ...] = ()
    per_layer: tuple[str, ...] = ()  # config lists with one entry for each block

    def prefix(self, block: int) -> str:
        return f"{self.blocks}.{block}."

    def branch(self, name: str) -> Branch:
        return next(branch for branch in self.branches if branch.name == name)


@dataclass(frozen=True)
class Family:
    """Everything that paredown knows about an architecture. Weights that a config leaves out may be listed."""

    task: str
    dims: Mapping[str, Dim]
    towers: tuple[Tower, ...]
    weights: Mapping[str, str]  # outside the towers


@dataclass(frozen=True)
class Weight:
    """One parameter, placed in its family's description."""

    axes: tuple[Axis, ...]
    local: str  # its name inside its block, or its full name outside the towers
    tower: Tower | None = None
    block: int = 0

    @property
    def dims(self) -> set[str]:
        return {dim for axis in self.axes for segment in axis for dim in segment if not dim.isdigit()}


class Structure:
    """A family's description, checked against one model. The model may be on the meta device."""

    def __init__(self, family: Family, model: Any) -> None:
        self.family = family
        self.config = model.config
        self.weights: dict[str, Weight] = {}  # every name, tied ones too
        self.tied: dict[str, str] = {}  # name -> the earlier name of the same tensor
        owners: dict[int, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self.weights[name] = self._describe(name)
            if (expected := self._shape_of(self.weights[name], {})) != tuple(parameter.shape):
                raise ParedownError(
                    f"The parameter {name} has shape {tuple(parameter.shape)}, but the model's config implies "
                    f"{expected}. Start from a checkpoint whose config matches its weights."
                )
            if (owner := owners.setdefault(id(parameter), name)) != name:
                self.tied[name] = owner

    @cached_property
    def shape(self) -> dict[str, int]:
        """The present value of every config field that sizes a weight."""
        fields = [tower.depth for tower in self.family.towers] + [dim.field for dim in self.family.dims.values()]
        return {field: attrgetter(field)(self.config) for field in fields}

    def size(self, dim: str) -> int:
        return int(dim) if dim.isdigit() else self.shape[self.family.dims[dim].field]

    def depth(self, tower: Tower) -> int:
        return self.shape[tower.depth]

    def count(self, shape: Shape | None = None) -> int:
        """Unique parameters of this model at another shape."""
        return sum(self.parts(shape).values())

    def parts(self, shape: Shape | None = None) -> dict[str, int]:
        """Unique parameters by part: the vocabulary matrices, each branch of each tower, and the rest."""
        shape = {**self.shape, **(shape or {})}
        parts: dict[str, int] = {}
        for name, weight in self.weights.items():
            if name in self.tied or weight.block > 0:
                continue
            copies = shape[weight.tower.depth] if weight.tower else 1
            part = self._part_of(weight)
            parts[part] = parts.get(part, 0) + copies * math.prod(self._shape_of(weight, shape))
        return parts

    def resized(self, shape: Shape, layers: Mapping[str, list[int]]) -> Any:
        """A copy of the config with new sizes, and with its per-layer lists cut to the kept layers."""
        config = copy.deepcopy(self.config)
        changes: dict[str, Any] = dict(shape)
        for tower in self.family.towers:
            for field in tower.per_layer if tower.name in layers else ():
                changes[field] = [attrgetter(field)(config)[block] for block in layers[tower.name]]
        for field, value in changes.items():
            parent, _, leaf = field.rpartition(".")
            setattr(attrgetter(parent)(config) if parent else config, leaf, value)
        return config

    def blocks(self, model: nn.Module, tower: Tower) -> list[nn.Module]:
        return list(model.get_submodule(tower.blocks).children())

    def _describe(self, name: str) -> Weight:
        if name in self.family.weights:
            return Weight(_parse(self.family.weights[name]), name)
        for tower in self.family.towers:
            block, _, local = name.removeprefix(tower.blocks + ".").partition(".")
            if block.isdigit() and local in tower.weights:
                return Weight(_parse(tower.weights[local]), local, tower, int(block))
        raise ParedownError(
            f"The parameter {name} is not part of a stock {self.config.model_type} model, so it cannot be cut safely. "
            "Merge or remove it first."
        )

    def _shape_of(self, weight: Weight, shape: Shape) -> tuple[int, ...]:
        sizes = {dim: shape.get(self.family.dims[dim].field, self.size(dim)) for dim in weight.dims}
        return tuple(
            sum(math.prod(sizes.get(dim) or int(dim) for dim in part) for part in axis) for axis in weight.axes
        )

    def _part_of(self, weight: Weight) -> str:
        if "vocab" in weight.dims:
            return "embeddings"
        if tower := weight.tower:
            for branch in tower.branches:
                if weight.local.startswith(branch.module + "."):
                    return f"{tower.name} {branch.name}" if len(self.family.towers) > 1 else branch.name
        return "other"


def _parse(shape: str) -> tuple[Axis, ...]:
    axes = filter(None, shape.replace(" ", "").split(","))
    return tuple(tuple(tuple(segment.split("*")) for segment in axis.split("+")) for axis in axes)
