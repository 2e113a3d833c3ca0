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
        shape = {tower.depth: len(self.kept_layers(structure, tower)) for tower in structure.family.towers}
        blocks: dict[int, dict[str, int]] = {}
        sizes: dict[str, set[int]] = {}
        for weight in structure.weights.values():
            if weight.tower is None or weight.block in self.kept_layers(structure, weight.tower):
                for dim in sorted(weight.dims):
                    kept, name = self.kept(structure, dim, weight.tower, weight.block), structure.family.dims[dim].field
                    size = self.bases[dim].shape[1] if dim in self.bases else len(kept or range(structure.size(dim)))
                    sizes.setdefault(name, set()).add(size)
                    if structure.family.dims[dim].per_block:
                        blocks.setdefault(weight.block, {})[name] = size
        shape |= {name: max(values) for name, values in sizes.items()}
        uneven = any(len(values) > 1 for values in sizes.values())
        return structure.resized(shape, self.layers, list(blocks.values()) if uneven else ())

    def to_json(self) -> dict[str, Any]:
        """A basis is too large for it, and is named as the file that holds it."""
        bases = {dim: f"{dim}_basis.npy" for dim in self.bases}
        return {"version": VERSION, "layers": self.layers, "indices": self.indices, "bases": bases}


def block_key(tower: Tower, block: int, dim: str) -> str:
    return f"{tower.name}.{block}.{dim}"
