"""`inspect`: a model's structure, from its config alone."""

from typing import Any

from torch import nn

from paredown.checkpoint.source import Source
from paredown.hardware import dtype_name
from paredown.options import ShapeOptions
from paredown.pruning.shapes import candidates


def inspect(source: Source, options: ShapeOptions) -> dict[str, Any]:
    structure = source.structure
    family = structure.family
    meanings = {tower.depth: f"layers in the {tower.name} tower" for tower in family.towers}
    meanings |= {dim.field: dim.meaning for dim in family.dims.values()}
    shapes = candidates(structure, options, source.dtype.itemsize) if options.asks_for_shape else []
    return {
        "name": source.name,
        "model_type": structure.config.model_type,
        "dtype": dtype_name(source.dtype),
        "parameters": structure.count(),
        "bytes": structure.count() * source.dtype.itemsize,
        "parts": structure.parts(),
        "tied": structure.tied,
        "shape": structure.shape,
        "meanings": meanings,
        "modules": _tree(type(source.skeleton).__name__, source.skeleton),
        "candidates": [
            {"num_hidden_layers": shape.depth, "intermediate_size": shape.width, "parameters": shape.parameters}
            for shape in shapes
        ],
    }


def _tree(name: str, module: nn.Module) -> dict[str, Any]:
    children = list(module.named_children())
    if isinstance(module, nn.ModuleList):  # a tower's blocks are all alike
        children = [(f"0-{len(module) - 1}, each", module[0])]
    return {
        "name": name,
        "class": type(module).__name__,
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "weights": {key: list(value.shape) for key, value in module.named_parameters(recurse=False)},
        "children": [_tree(*child) for child in children],
    }
