"""The only code that cuts weights."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from paredown.errors import ParedownError
from paredown.plan import Plan
from paredown.structure import Axis, Structure, Weight


def cut(structure: Structure, plan: Plan, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Slice any subset of a model's named tensors, such as one block's. Dropped blocks go; the rest are renumbered."""
    result = {}
    for name, tensor in tensors.items():
        weight = structure.weights[name]
        if tower := weight.tower:
            layers = plan.kept_layers(structure, tower)
            if weight.block not in layers:
                continue
            name = tower.prefix(layers.index(weight.block)) + weight.local
        for position, axis in enumerate(weight.axes):
            index = _kept_along(structure, plan, weight, axis)
            if len(index) < tensor.shape[position]:
                tensor = tensor.index_select(position, index.to(tensor.device))
        result[name] = tensor
    return result


def cut_model(structure: Structure, plan: Plan, model: Any, refitted: Mapping[str, Tensor] | None = None) -> Any:
    """A new stock model of the plan's shape. It shares uncut tensors with `model`, which is left unchanged.

    `refitted` replaces tensors before the cut, so it holds them under the source's names and at the source's shapes.
    """
    tensors = {name: parameter.detach() for name, parameter in model.named_parameters()}
    tensors |= {name: tensor.to(tensors[name]) for name, tensor in (refitted or {}).items()}
    config = structure.resized(plan.shape(structure), plan.layers)
    # A model that is built from its config has no stale layer index, head count or tie.
    smaller, found = type(model).from_pretrained(
        None, config=config, state_dict=cut(structure, plan, tensors), dtype=model.dtype, output_loading_info=True
    )
    if strays := sorted({*found["unexpected_keys"], *found["missing_keys"]}):
        raise ParedownError(f"The model's config and its tensors disagree about {strays[0]}. Make them agree first.")
    if model.can_generate():
        smaller.generation_config = copy.deepcopy(model.generation_config)
    return smaller


def _kept_along(structure: Structure, plan: Plan, weight: Weight, axis: Axis) -> Tensor:
    pieces, offset = [], 0
    for segment in axis:
        index, length = torch.zeros(1, dtype=torch.long), 1
        for dim in segment:
            size, kept = structure.size(dim), plan.kept(structure, dim, weight.tower, weight.block)
            index = (index[:, None] * size + (torch.arange(size) if kept is None else torch.tensor(kept))).flatten()
            length *= size
        pieces.append(index + offset)
        offset += length
    return torch.cat(pieces)
