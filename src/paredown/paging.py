"""A model on the device, whole or one block at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paredown.assembly import fill, skeleton
from paredown.hardware import Hardware
from paredown.structure import Structure
from paredown.taps import Site, tap
from paredown.tuning import release_memory


@contextmanager
def placed(
    structure: Structure, read: Callable[[Iterable[str]], dict[str, Tensor]], hardware: Hardware, whole: bool
) -> Iterator[Any]:
    """A frozen model in the hardware's precision.

    Unless it is `whole`, a block or vocabulary matrix is read when it is called, and displaces the one before. So
    whoever calls one block for all batches before the next reads each block once.
    """
    model = skeleton(structure.kind, structure.config)
    absent = torch.full((), torch.nan, dtype=hardware.dtype, device=hardware.device)
    fill(model, {name: absent.expand(p.shape) for name, p in model.named_parameters()}, trained=False)
    model.to(hardware.device)
    parts: dict[str, list[str]] = {}  # by the module that needs them
    for name, weight in structure.weights.items():
        if not whole and (weight.tower or "vocab" in weight.dims):
            module = weight.tower.prefix(weight.block)[:-1] if weight.tower else name.rpartition(".")[0]
            parts.setdefault(module, []).append(structure.tied.get(name, name))
    parameters = dict(model.named_parameters())
    present: list[str] = []

    def load(names: Iterable[str]) -> None:
        for name, tensor in read(names).items():
            # A mapped tensor may be misaligned, which slows its products. That is worth a copy only if it stays.
            parameters[name].data = tensor.to(hardware.device, hardware.dtype, copy=whole)

    def swap(names: list[str], _: Tensor) -> None:
        if names != present:
            for parameter in map(parameters.__getitem__, present):
                parameter.data = absent.expand(parameter.shape)
            present[:] = names
            release_memory(max((parameters[name].nbytes for name in names), default=0) // 4)
            load(names)

    for group in structure.groups():
        if not any(group[0] in names for names in parts.values()):
            load(group)
    with tap(model, {Site(module, "input"): partial(swap, names) for module, names in parts.items()}):
        yield model
    swap([], absent)  # hooks leave cycles behind, which would keep the last part alive
