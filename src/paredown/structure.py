"""What follows from a family's description for one model."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

from torch import nn

from paredown.errors import ParedownError
from paredown.family import Branch, Dim, Family, Shape, Tower

Axis = tuple[tuple[str, ...], ...]  # concatenated segments, each a product of dimensions
Uneven = Mapping[str, Sequence[Shape]]  # each block's own sizes, by tower
UNEVEN = "paredown_uneven"  # the config key under which each block has sizes of its own
UNEVEN_VERSION = 1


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

    @property
    def branch(self) -> Branch | None:
        """The one in whose modules it is. Norms are in none."""
        branches = self.tower.branches if self.tower else ()
        return next((b for b in branches if self.local.startswith(tuple(f"{name}." for name in b.modules))), None)


class Structure:
    """A family's description, checked against one model. The model may be on the meta device."""

    def __init__(self, family: Family, model: Any) -> None:
        self.family, self.config, self.kind = family, model.config, type(model)
        self.uneven = block_shapes(family, model.config)
        self.spare = 0  # parameters that its checkpoint has besides, in parts that are never called
        self.weights: dict[str, Weight] = {}  # every name, tied ones too
        self.tied: dict[str, str] = {}  # name -> the earlier name of the same tensor
        owners: dict[int, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self.weights[name] = self._describe(name, parameter.shape)
            if (expected := self.tensor_shape(name)) != tuple(parameter.shape):
                raise ParedownError(
                    f"The parameter {name} has shape {tuple(parameter.shape)}, but the model's config implies "
                    f"{expected}. Start from a checkpoint whose config matches its weights."
                )
            if (owner := owners.setdefault(id(parameter), name)) != name:
                self.tied[name] = owner

    @cached_property
    def shape(self) -> dict[str, int]:
        """The present value of every config field that sizes a weight; the largest, where blocks differ."""
        shape = {tower.depth: _get(self.config, tower.depth) for tower in self.family.towers}
        for dim in self.family.dims.values():
            value = _get(self.config, dim.key or dim.field)
            shape[dim.field] = dim.default(self.config) if value is None and dim.default else value
        return shape

    @property
    def tower(self) -> Tower:
        """The main one."""
        assert self.main
        return self.main

    @property
    def main(self) -> Tower | None:
        return next((tower for tower in self.family.towers if not tower.scope), None)

    def field(self, dim: str) -> str:
        return self.family.dims[dim].field

    def part(self, tower: Tower | None = None) -> "Part":
        """By default that of the main tower or else the widest, by which memory is planned."""
        if tower := tower or self.main:
            return Part(self, tower)
        return max(map(self.part, self.family.towers), key=lambda part: part.size("mlp") * part.size("hidden"))

    def size(self, dim: str, shape: Shape | None = None) -> int:
        return int(dim) if dim.isdigit() else (shape or self.shape)[self.family.dims[dim].field]

    def depth(self, tower: Tower) -> int:
        return self.shape[tower.depth]

    def names(self, tower: Tower | None = None, block: int = 0) -> list[str]:
        """The unique parameters of one block, or else those outside the towers."""
        own = (name for name, weight in self.weights.items() if weight.tower is tower and weight.block == block)
        return [name for name in own if name not in self.tied]

    def groups(self) -> list[list[str]]:
        """All unique parameters, in portions that are small enough to be in memory one at a time."""
        blocks = [self.names(tower, block) for tower in self.family.towers for block in range(self.depth(tower))]
        frozen = list(filter(self.family.is_frozen, self.names()))
        return [[name] for name in self.names() if not self.family.is_frozen(name)] + [frozen] * bool(frozen) + blocks

    @property
    def matrices(self) -> list[str]:
        """The weights of the linear layers in all blocks."""
        return [name for name, weight in self.weights.items() if weight.tower and len(weight.axes) == 2]

    def largest_group(self) -> int:
        """Its parameters."""
        return max(sum(math.prod(self.tensor_shape(name)) for name in group) for group in self.groups())

    def tensor_shape(self, name: str) -> tuple[int, ...]:
        weight = self.weights[name]
        return self._sized(weight, self.block_shape(weight.tower, weight.block) if weight.tower else self.shape)

    def block_shape(self, tower: Tower, block: int) -> Shape:
        return {**self.shape, **self.uneven[tower.name][block]} if self.uneven else self.shape

    def count(self, shape: Shape | None = None) -> int:
        """Unique parameters of this model, or of one like it with another shape."""
        return sum(self.parts(shape).values())

    def parts(self, shape: Shape | None = None) -> dict[str, int]:
        """Unique parameters by part: the vocabulary matrices, each branch of each tower, and the rest."""
        whole = {**self.shape, **(shape or {})}
        parts: dict[str, int] = {}
        for part, weight in self._kinds:
            count = math.prod(self._sized(weight, whole))
            if weight.tower and self.uneven and shape is None:
                count = sum(math.prod(self._sized(weight, {**whole, **own})) for own in self.uneven[weight.tower.name])
            elif weight.tower:
                count *= whole[weight.tower.depth]
            parts[part] = parts.get(part, 0) + count
        return parts

    def cache_values(self, context: int, shape: Shape | None = None) -> int:
        """Keys and values that decoding holds for one sequence. A sliding layer holds only its window."""
        shape = {**self.shape, **(shape or {})}
        heads = self.size("kv_heads" if "kv_heads" in self.family.dims else "heads", shape)
        return 2 * heads * self.size("head_dim") * self._attended(context, shape)

    def layers(self) -> dict[str, list[dict[str, int]]]:
        """The parameters of each branch, by tower and block."""
        found = {t.name: [{b.name: 0 for b in t.branches} for _ in range(self.depth(t))] for t in self.family.towers}
        for name, weight in self.weights.items():
            if weight.tower and (branch := weight.branch):
                found[weight.tower.name][weight.block][branch.name] += math.prod(self.tensor_shape(name))
        return found

    def flops(self, context: int, shape: Shape | None = None, head: bool = True) -> int:
        """For one token that attends to `context` others: two for each weight of a product, and attention's own."""
        shape = {**self.shape, **(shape or {})}
        products = self._products(self.tower, shape) + (head and self.size("vocab", shape) * self.size("hidden", shape))
        return 2 * products + 4 * self.size("heads", shape) * self.size("head_dim") * self._attended(context, shape)

    def sample_flops(self, context: int, shape: Shape | None = None) -> int:
        """The same in the blocks of all towers, for one image and a text of `context` tokens. No cross-attention."""
        shape, total = {**self.shape, **(shape or {})}, 0
        for tower in self.family.towers:
            tokens = tower.tokens(self.config) if tower.tokens else context
            width = self.size(f"{tower.scope}heads", shape) * self.size(f"{tower.scope}head_dim")
            total += tokens * (2 * self._products(tower, shape) + 4 * width * tokens * shape[tower.depth])
        return total

    def resized(self, shape: Shape, layers: Mapping[str, Sequence[int]], uneven: Uneven | None = None) -> Any:
        """A copy of the config with new sizes, and with its per-layer lists cut to the kept layers."""
        config = sized_config(self.family, self.config, {**self.shape, **shape})
        for tower in self.family.towers:
            for field in tower.per_layer if tower.name in layers else ():
                if values := _get(config, field):
                    _set(config, field, [values[block] for block in layers[tower.name]])
        if uneven:
            setattr(config, UNEVEN, {"version": UNEVEN_VERSION, "layers": stored_shapes(uneven)})
        return config

    def blocks(self, model: nn.Module, tower: Tower) -> list[nn.Module]:
        return list(model.get_submodule(tower.blocks).children())

    @cached_property
    def _kinds(self) -> list[tuple[str, Weight]]:
        unique = (weight for name, weight in self.weights.items() if name not in self.tied and weight.block == 0)
        return [(self._part_of(weight), weight) for weight in unique]

    def _products(self, tower: Tower, shape: Shape) -> int:
        matrices = (weight for _, weight in self._kinds if weight.tower is tower and len(weight.axes) == 2)
        return shape[tower.depth] * sum(math.prod(self._sized(weight, shape)) for weight in matrices)

    def _attended(self, context: int, shape: Shape) -> int:
        """Summed over the layers."""
        config = self.part(self.tower).own_config
        depth, window = shape[self.tower.depth], getattr(config, "sliding_window", None) or context
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * depth
        return sum(min(window, context) if kind == "sliding_attention" else context for kind in kinds[:depth])

    def _describe(self, name: str, sizes: Sequence[int]) -> Weight:
        if name in self.family.weights:
            return Weight(_parse(self.family.weights[name], sizes), name)
        if self.family.opaque or self.family.is_frozen(name):
            return Weight(_parse(",".join("?" * len(sizes)), sizes), name)
        for tower in self.family.towers:
            block, _, local = name.removeprefix(tower.blocks + ".").partition(".")
            if block.isdigit() and local in tower.weights:
                return Weight(_parse(tower.weights[local], sizes), local, tower, int(block))
        raise ParedownError(
            f"The parameter {name} is not part of a stock {self.config.model_type} model, so it cannot be cut safely. "
            "Merge or remove it first."
        )

    def _sized(self, weight: Weight, shape: Shape) -> tuple[int, ...]:
        return tuple(sum(math.prod(self.size(dim, shape) for dim in part) for part in axis) for axis in weight.axes)

    def _part_of(self, weight: Weight) -> str:
        if "vocab" in weight.dims:
            return "embeddings"
        if weight.tower and weight.branch:
            return f"{weight.tower.name} " * (len(self.family.towers) > 1) + weight.branch.name
        return "image tokenizer" if self.family.is_frozen(weight.local) else "other"


class Part:
    """One tower, in the words of a model that has no other: "mlp" and "intermediate_size" mean its own."""

    def __init__(self, whole: Structure, tower: Tower) -> None:
        self.whole, self.tower, self.family, self.config = whole, tower, whole.family, whole.config
        self.shape = self.own(whole.shape)
        self.dims: dict[str, Dim] = {
            name.removeprefix(tower.scope): replace(dim, field=dim.field.removeprefix(tower.config))
            for name, dim in self.family.dims.items()
            if dim.field.startswith(tower.config)
        }

    @property
    def own_config(self) -> Any:
        return tower_config(self.config, self.tower)

    def own(self, shape: Shape) -> dict[str, int]:
        """This tower's sizes in a shape of the whole model."""
        start = self.tower.config
        return {field.removeprefix(start): size for field, size in shape.items() if field.startswith(start)}

    def qualified(self, shape: Shape) -> dict[str, int]:
        return {self.tower.config + field: size for field, size in shape.items()}

    def size(self, dim: str, shape: Shape | None = None) -> int:
        return int(dim) if dim.isdigit() else (shape or self.shape)[self.dims[dim.removeprefix(self.tower.scope)].field]

    def count(self, shape: Shape | None = None) -> int:
        """The parameters of the whole model. Towers that share a config change together."""
        return self.whole.count(shape and self.qualified(shape))

    def block_count(self, shape: Shape) -> int:
        """The parameters of one block."""
        weights, whole = self.whole.weights, self.whole.shape | self.qualified(shape)
        return sum(math.prod(self.whole._sized(weights[name], whole)) for name in self.whole.names(self.tower))

    @property
    def depth(self) -> int:
        return self.whole.depth(self.tower)

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return self.whole.blocks(model, self.tower)


def block_shapes(family: Family, config: Any) -> Uneven:
    """Empty for a stock model."""
    if (stored := getattr(config, UNEVEN, None)) is None:
        return {}
    if stored.get("version") != UNEVEN_VERSION:
        raise ParedownError(f"This uneven model has format version {stored.get('version')}. Upgrade paredown.")
    return stored["layers"] if len(family.towers) > 1 else {family.towers[0].name: stored["layers"]}


def stored_shapes(uneven: Uneven) -> Any:
    """As JSON. A single tower goes without its name."""
    towers = {name: list(map(dict, blocks)) for name, blocks in uneven.items()}
    return towers if len(towers) > 1 else next(iter(towers.values()))


def sized_config(family: Family, config: Any, shape: Shape) -> Any:
    """A copy with these sizes spelt out, so that none is derived anew from the others."""
    config, keys = copy.deepcopy(config), {dim.field: dim.key for dim in family.dims.values()}
    for field, value in shape.items():
        if (key := keys.get(field, "")) is not None:
            _set(config, key or field, value)
    for dim in family.dims.values():
        if dim.write and dim.field in shape:
            dim.write(config, shape[dim.field])
    return config


def tower_config(config: Any, tower: Tower) -> Any:
    return _get(config, tower.config[:-1]) if tower.config else config


def _get(config: Any, field: str) -> Any:
    return reduce(lambda parent, name: getattr(parent, name, None), field.split("."), config)


def _set(config: Any, field: str, value: Any) -> None:
    parent, _, leaf = field.rpartition(".")
    setattr(_get(config, parent) if parent else config, leaf, value)


def _parse(shape: str, sizes: Sequence[int]) -> tuple[Axis, ...]:
    axes = filter(None, shape.replace(" ", "").split(","))
    known = (str(sizes[position]) if axis == "?" else axis for position, axis in enumerate(axes))
    return tuple(tuple(tuple(segment.split("*")) for segment in axis.split("+")) for axis in known)
