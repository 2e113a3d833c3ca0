"""The only code that cuts weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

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
            if (basis := plan.bases.get(axis[0][0])) is not None:
                tensor = transform(tensor.movedim(position, -1), basis).movedim(-1, position)
            elif (index := _kept_along(structure, plan, weight, axis)) is not None:
                tensor = tensor.index_select(position, index.to(tensor.device))
        result[name] = _at_the_same_scale(structure, plan, weight, tensor)
    return result


def transform(tensor: Tensor, matrix: Tensor) -> Tensor:
    """tensor @ matrix, in fp32 on the matrix's device. Some rows at a time, since an embedding may be huge."""
    result = tensor.new_empty(*tensor.shape[:-1], matrix.shape[1])
    for rows, target in zip(*(torch.atleast_2d(whole).split(4096) for whole in (tensor, result)), strict=True):
        target.copy_(rows.to(matrix) @ matrix)
    return result


def _kept_along(structure: Structure, plan: Plan, weight: Weight, axis: Axis) -> Tensor | None:
    """None if all is kept."""
    pieces, offset = [], 0
    for segment in axis:
        index, length = torch.zeros(1, dtype=torch.long), 1
        for dim in segment:
            size, kept = structure.size(dim), plan.kept(structure, dim, weight.tower, weight.block)
            index = (index[:, None] * size + (torch.arange(size) if kept is None else torch.tensor(kept))).flatten()
            length *= size
        pieces.append(index + offset)
        offset += length
    return torch.cat(pieces) if sum(map(len, pieces)) < offset else None


def _at_the_same_scale(structure: Structure, plan: Plan, weight: Weight, tensor: Tensor) -> Tensor:
    """Attention divides its scores by the root of the head size. Where that shrinks, the queries make up for it."""
    tower, branch = weight.tower, weight.branch
    if not (tower and branch and branch.head_dim and weight.local.startswith(f"{branch.readers[0]}.")):
        return tensor
    dim = tower.scope + branch.head_dim
    if len(kept := plan.kept(structure, dim, tower, weight.block) or ()) in (0, structure.size(dim)):
        return tensor
    queries, *others = tensor.chunk(len(weight.axes[0]))
    return torch.cat([queries * (len(kept) / structure.size(dim)) ** 0.5, *others])
