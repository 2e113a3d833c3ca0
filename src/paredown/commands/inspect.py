"""`inspect`: a model's structure, from its config alone."""

from typing import Any

from torch import nn

from paredown.checkpoint.source import Source
from paredown.commands.trimming import kept_tokens
from paredown.errors import ParedownError
from paredown.family import Shape
from paredown.hardware import dtype_name
from paredown.options import InspectOptions
from paredown.pruning.shapes import Shapes


def inspect(source: Source, options: InspectOptions) -> dict[str, Any]:
    structure = source.structure
    family, generates = structure.family, source.task.generates
    meanings = {tower.depth: f"layers in the {tower.name} tower" for tower in family.towers}
    meanings |= {dim.field: dim.meaning for dim in family.dims.values()}
    context = int(
        options.context or min(1024 if source.task.talks else 16 if source.task.sees else 4096, source.context)
    )
    each, shapes = source.dtype.itemsize, []
    if context > source.context:
        raise ParedownError(f"--context {context} is more than the {source.context} tokens that {source.name} holds.")
    if options.asks_for_shape and not source.opaque:  # whose shape is chosen from its weights
        tokens = kept_tokens(source, options, [])
        shapes = [candidate.shape for candidate in Shapes(structure, options, len(tokens or ())).candidates(each)]

    def costs(shape: Shape | None) -> dict[str, int]:
        return {
            "parameters": (count := structure.count(shape)),
            "bytes": count * each,
            "flops": structure.sample_flops(context, shape)
            if source.task.sees
            else structure.flops(context, shape, generates),
            "kv_cache_bytes": structure.cache_values(context, shape) * each if source.writes else 0,
        }

    return {
        "name": source.name,
        "model_type": structure.config.model_type,
        "dtype": dtype_name(source.dtype),
        "context": context,
        "reads_images": source.task.sees,
        **costs(None),
        "parts": structure.parts(),
        "tied": structure.tied,
        "shape": structure.shape,
        "meanings": meanings,
        "modules": _tree(type(source.skeleton).__name__, source.skeleton),
        "candidates": [shape | costs(shape) for shape in shapes],
    }


def _tree(name: str, module: nn.Module) -> dict[str, Any]:
    children = list(module.named_children())
    if isinstance(module, nn.ModuleList) and len({repr(child) for child in module}) == 1:
        children = [(f"0-{len(module) - 1}, each", module[0])]
    return {
        "name": name,
        "class": type(module).__name__,
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "weights": {key: list(value.shape) for key, value in module.named_parameters(recurse=False)},
        "children": [_tree(*child) for child in children],
    }
