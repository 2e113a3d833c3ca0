"""What a pruning method decides: the indices that are kept."""

from dataclasses import dataclass, field
from typing import Any

from paredown.structure import Structure, Tower

VERSION = 1


@dataclass(frozen=True)
class Plan:
    """Zero-based indices into the source model, ascending. Whatever is not named is kept whole."""

    layers: dict[str, list[int]] = field(default_factory=dict)  # by tower
    indices: dict[str, list[int]] = field(default_factory=dict)  # by dimension, or by `block_key`

    def __post_init__(self) -> None:
        for name, kept in (*self.layers.items(), *self.indices.items()):
            assert kept and kept == sorted(set(kept)), f"{name}: indices must ascend without repeats"

    def kept_layers(self, structure: Structure, tower: Tower) -> list[int]:
        return self.layers.get(tower.name, list(range(structure.depth(tower))))

    def shape(self, structure: Structure) -> dict[str, int]:
        """The value of each config field after the cut."""
        sizes: dict[str, set[int]] = {}
        for tower in structure.family.towers:
            sizes.setdefault(tower.depth, set()).add(len(self.kept_layers(structure, tower)))
        for weight in structure.weights.values():
            if weight.tower is None or weight.block in self.kept_layers(structure, weight.tower):
                for dim in weight.dims:
                    kept = self.kept(structure, dim, weight.tower, weight.block)
                    size = structure.size(dim) if kept is None else len(kept)
                    sizes.setdefault(structure.family.dims[dim].field, set()).add(size)
        assert all(len(values) == 1 for values in sizes.values()), f"a config cannot hold uneven sizes: {sizes}"
        return {name: values.pop() for name, values in sizes.items()}

    def kept(self, structure: Structure, dim: str, tower: Tower | None, block: int) -> list[int] | None:
        per_block = dim in structure.family.dims and structure.family.dims[dim].per_block
        return self.indices.get(block_key(tower, block, dim) if tower and per_block else dim)

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, "layers": self.layers, "indices": self.indices}


def block_key(tower: Tower, block: int, dim: str) -> str:
    return f"{tower.name}.{block}.{dim}"
