"""The copy of a model that is trained, and the way from it back to stored weights."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from paredown.assembly import fill, skeleton
from paredown.checkpoint.source import Source
from paredown.distillation.setup import Setup
from paredown.kernels import lean_backward
from paredown.tasks.language import padded
from paredown.training.placement import whole

# A step of AdamW has the size of the learning rate, so the default follows the size of the weights. Those of published
# models differ tenfold, which no fixed rate serves.
_RATE_PER_WEIGHT = 1.2e-3
_FRESH_RATE, _MOST_FRESH_RATE = 0.4, 3e-3  # random weights have far to go. The first is divided by the width
_LORA_ALPHA = 32  # with this fixed, the best rate hardly depends on the rank


def default_rate(source: Source) -> float:
    structure = source.structure
    if source.fresh:
        return float(f"{min(_MOST_FRESH_RATE, _FRESH_RATE / structure.part().size('hidden')):.2g}")
    matrices = (source.read([name])[name] for name in _matrices(source))
    sizes = [torch.linalg.vector_norm(each, dtype=torch.float32) / math.sqrt(each.numel()) for each in matrices]
    return float(f"{_RATE_PER_WEIGHT * torch.stack(sizes).median().item():.2g}")


def working_copy(source: Source, setup: Setup, seed: int) -> Any:
    """It holds the source's own tensors, which take no memory until `fit` places copies of them."""
    structure = source.structure
    model = skeleton(structure.kind, structure.config)
    fill(model, {name: tensor for group in structure.groups() for name, tensor in source.read(group).items()})
    for parameter in model.parameters():  # torch cannot shard a scalar, such as CLIP's temperature
        parameter.data = torch.atleast_1d(parameter.data)
    unmoved = () if setup.vision else (f"{structure.family.towers[0].root}.",)
    if setup.lora:
        _add_adapters(model, [name for name in _matrices(source) if not name.startswith(unmoved)], setup.lora, seed)
    for name, parameter in model.named_parameters():
        weight = structure.weights.get(name.replace(".base_layer.", "."))
        if name.startswith(unmoved) or structure.family.is_frozen(name):
            parameter.requires_grad_(False)
        elif weight and weight.dims & ({"vocab"} if source.task.sees else {"vocab", "labels"}):
            parameter.requires_grad_(setup.embeddings)
        else:  # adapters, gains and biases are always trained
            parameter.requires_grad_(not (setup.lora and weight and parameter.ndim > 1) or name in source.new)
    return model


def share_frozen(student: Any, teacher: Any) -> None:
    """A student that has its teacher's embeddings, and does not train them, needs no copy of its own."""
    theirs = dict(teacher.named_parameters())
    for name, ours in student.named_parameters():
        same = theirs.get(name)
        if (
            not ours.requires_grad
            and same is not None
            and same.shape == ours.shape
            and torch.equal(ours.to(same), same)
        ):
            ours.data = same.data


def save_memory(source: Source, model: Any, setup: Setup) -> None:
    """A pass that is longer than planned, as that of a long sample is, always uses activation checkpointing."""

    def run(forward: Callable[..., Any], stream: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and (setup.checkpointing or stream.shape[:2].numel() > padded(setup.pass_tokens)):
            return checkpoint(forward, stream, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
        with lean_backward():
            return forward(stream, *args, **kwargs)

    for tower in source.structure.family.towers:
        for block in source.structure.blocks(model, tower):
            block.forward = partial(run, block.forward)


def compile_blocks(source: Source, model: Any, width: int) -> None:
    """All blocks share one graph. Only rows of the usual width take it: each further shape would compile anew."""

    def run(plain: Any, compiled: Any, length: int, stream: Tensor, *args: Any, **kwargs: Any) -> Any:
        usual = padded(stream.shape[1]) == padded(length) and (torch.is_grad_enabled() or not trained)
        return (compiled if usual else plain)(stream, *args, **kwargs)

    trained = any(parameter.requires_grad for parameter in model.parameters())
    for tower in source.structure.family.towers:
        length = tower.tokens(source.structure.config) if tower.tokens else width
        for block in source.structure.blocks(model, tower):
            block.forward = partial(run, block.forward, torch.compile(block.forward), length)


@torch.no_grad()
def finished_tensors(source: Source, model: Any) -> Iterator[dict[str, Tensor]]:
    """The trained model in the source's names and precision, with any adapters merged. Every process must read all."""
    for group in source.structure.groups():
        tensors = source.read(group)
        for name, stored in tensors.items():
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            if (parameter := getattr(module, leaf)).requires_grad:
                tensors[name] = whole(parameter.detach()).to(stored).view_as(stored)
            elif hasattr(module, "get_delta_weight"):
                tensors[name] = (whole(module.get_delta_weight("default")).cpu() + stored).to(stored)
        yield tensors


def _matrices(source: Source) -> list[str]:
    """The pretrained ones in its blocks."""
    return [name for name in source.structure.matrices if name not in source.new]


def _add_adapters(model: Any, matrices: list[str], rank: int, seed: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    layers = [name.removesuffix(".weight") for name in matrices]
    transposed = not isinstance(model.get_submodule(layers[0]), torch.nn.Linear)
    config = LoraConfig(r=rank, lora_alpha=_LORA_ALPHA, target_modules=layers, fan_in_fan_out=transposed)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        inject_adapter_in_model(config, model)
