"""What a pruning method decides: the indices that are kept, or the basis of a rotated dimension."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from paredown.family import Tower
from paredown.structure import Structure

VERSION = 1


@dataclass(frozen=True)
class Plan:
    """Zero-based indices into the source model, ascending. Whatever is not named is kept whole."""

    layers: dict[str, list[int]] = field(default_factory=dict)  # by tower
    indices: dict[str, list[int]] = field(default_factory=dict)  # by dimension, or by `block_key`
    bases: dict[str, Tensor] = field(default_factory=dict)  # by dimension: (old size, new size)

    def __post_init__(self) -> None:
        for name, kept in (*self.layers.items(), *self.indices.items()):
            assert kept and kept == sorted(set(kept)), f"{name}: indices must ascend without repeats"

    def __or__(self, other: "Plan") -> "Plan":
        return Plan(self.layers | other.layers, self.indices | other.indices, self.bases | other.bases)

    def kept_layers(self, structure: Structure, tower: Tower) -> list[int]:
        return self.layers.get(tower.name, list(range(structure.depth(tower))))

    def kept(self, structure: Structure, dim: str, tower: Tower | None, block: int) -> list[int] | None:
        per_block = dim in structure.family.dims and structure.family.dims[dim].per_block
        return self.indices.get(block_key(tower, block, dim) if tower and per_block else dim)

    def config(self, structure: Structure) -> Any:
        """The config after the cut. Where blocks differ, it has the largest sizes and lists each block's own."""
        family = structure.family
        shape = {tower.depth: len(self.kept_layers(structure, tower)) for tower in family.towers}
        blocks: dict[str, dict[int, dict[str, int]]] = {tower.name: {} for tower in family.towers}
        sizes: dict[str, set[int]] = {}
        shared: dict[str, int] = {}  # what is not a block's own has only the config to give its size
        for weight in structure.weights.values():
            if weight.tower is None or weight.block in self.kept_layers(structure, weight.tower):
                for dim in sorted(weight.dims):
                    kept, name = self.kept(structure, dim, weight.tower, weight.block), family.dims[dim].field
                    size = self.bases[dim].shape[1] if dim in self.bases else len(kept or range(structure.size(dim)))
                    sizes.setdefault(name, set()).add(size)
                    own = blocks[weight.tower.name].setdefault(weight.block, {}) if weight.tower else shared
                    (own if family.dims[dim].per_block else shared)[name] = size
        shape |= {name: max(values) for name, values in sizes.items()} | shared
        resizable = [structure.part(tower) for tower in family.towers if tower.resizable]
        legal = all(rule.holds(part.own(shape), part.config) for part in resizable for rule in family.rules)
        if legal and all(len(values) == 1 for values in sizes.values()):
            return structure.resized(shape, self.layers)
        for part in resizable:  # their blocks are built with the original's attention, and then resized
            dims = (dim for branch in part.tower.branches if branch.head_dim for dim in (branch.dim, branch.head_dim))
            shape |= part.qualified({part.dims[dim].field: part.size(dim) for dim in dims})
        return structure.resized(shape, self.layers, {name: list(own.values()) for name, own in blocks.items()})

    def to_json(self) -> dict[str, Any]:
        """A basis is too large for it, and is named as the file that holds it."""
        bases = {dim: f"{dim}_basis.npy" for dim in self.bases}
        return {"version": VERSION, "layers": self.layers, "indices": self.indices, "bases": bases}


def block_key(tower: Tower, block: int, dim: str) -> str:
    return f"{tower.name}.{block}.{dim.removeprefix(tower.scope)}"
