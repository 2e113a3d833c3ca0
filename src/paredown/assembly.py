"""Builds a model from a config and named tensors, without allocating or initialising any weight."""

import copy
from collections.abc import Mapping
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from paredown.errors import ParedownError
from paredown.families import family_of
from paredown.family import Family, Shape, Tower
from paredown.hardware import Hardware
from paredown.structure import UNEVEN, Structure, block_shapes, sized_config, tower_config


def outline(kind: Any, config: Any) -> Any:
    """A model of the class `kind`, all on the meta device."""
    with torch.device("meta"):
        model = kind(copy.deepcopy(config))
        if hasattr(config, UNEVEN):
            _make_uneven(model)
    return model


def skeleton(kind: Any, config: Any) -> Any:
    """A model of the class `kind` in eval mode. Its parameters are on the meta device, and its buffers are real."""
    model = outline(kind, config)
    for path, module in model.named_modules():
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, buffer in buffers.items():
                setattr(module, name, torch.empty_like(buffer, device="cpu"))
            while not hasattr(owner := model.get_submodule(path), "_init_weights"):  # a tower may be a model itself
                path = path.rpartition(".")[0]
            with torch.no_grad():
                owner._init_weights(module)  # how transformers itself recomputes rotary frequencies and positions
    return model.eval()


def _make_uneven(model: Any) -> None:
    family = family_of(model.config.model_type, type(model).__name__, type(model).__name__)
    for tower in family.towers:
        blocks = model.get_submodule(tower.blocks)
        for number, shape in zip(range(len(blocks)), block_shapes(family, model.config)[tower.name], strict=True):
            if tower.resizable:
                resize(blocks[number], family, tower, shape)
            else:
                own = tower_config(sized_config(family, model.config, shape), tower)
                numbered = "layer_idx" in signature(type(blocks[number])).parameters
                blocks[number] = type(blocks[number])(own, *[number] * numbered)


def resize(block: nn.Module, family: Family, tower: Tower, shape: Shape) -> None:
    """Give the branches of a block on the meta device other sizes."""

    def size(dim: str) -> int:
        return shape[family.dims[tower.scope + dim].field]

    for branch in tower.branches:
        width = size(branch.dim) * (size(branch.head_dim) if branch.head_dim else 1)
        for name in (*branch.readers, branch.output):
            old: Any = block.get_submodule(name)
            fused = tower.weights[f"{name}.weight"].count("+") + 1
            inputs, outputs = (width, old.out_features) if name == branch.output else (old.in_features, fused * width)
            block.set_submodule(name, nn.Linear(inputs, outputs, bias=old.bias is not None, device="meta").eval())
        if branch.resize and branch.head_dim:
            branch.resize(block.get_submodule(branch.modules[0]), size(branch.dim), size(branch.head_dim))


def assemble(kind: Any, config: Any, tensors: Mapping[str, Tensor]) -> Any:
    """A model that holds these very tensors."""
    model = skeleton(kind, config)
    if strays := sorted(tensors.keys() ^ dict(model.named_parameters()).keys()):
        raise ParedownError(f"The model's config and its tensors disagree about {strays[0]}. Make them agree first.")
    fill(model, tensors)
    model.config.dtype = model.dtype
    return model


def fill(module: nn.Module, tensors: Mapping[str, Tensor], trained: bool = True) -> None:
    """Make these tensors the module's parameters. Those that were tied stay tied."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for name, old in list(module.named_parameters(remove_duplicate=False)):
        if old not in made:
            assert tensors[name].shape == old.shape, f"{name} is {tensors[name].shape}, not {old.shape}"
            made[old] = nn.Parameter(tensors[name], requires_grad=trained)
        parent, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(parent), leaf, made[old])


def stand_in(structure: Structure, shape: Shape, hardware: Hardware) -> Any:
    """A model of some shape to time. Tensors of one size share their memory, so it needs room for only one block."""
    config = structure.resized(shape, {tower.name: range(shape[tower.depth]) for tower in structure.family.towers})
    config.pad_token_id = None  # it may lie beyond a trimmed vocabulary
    shared: dict[torch.Size, Tensor] = {}
    tensors = {}
    for name, parameter in skeleton(structure.kind, config).named_parameters():
        if parameter.shape not in shared:
            shared[parameter.shape] = torch.full(parameter.shape, 1e-3, dtype=hardware.dtype, device=hardware.device)
        tensors[name] = shared[parameter.shape]
    return assemble(structure.kind, config, tensors).to(hardware.device)
