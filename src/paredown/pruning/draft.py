"""One block while it is being cut and refitted."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paredown.assembly import fill
from paredown.family import Shape
from paredown.hardware import Hardware
from paredown.plan import Plan
from paredown.structure import Part
from paredown.surgery import cut


class Draft:
    """Its tensors stay in the source's precision, so that those which are never refitted are never rounded."""

    def __init__(
        self,
        part: Part,
        number: int,
        tensors: dict[str, Tensor],
        hardware: Hardware,
        templates: Callable[[Shape], list[nn.Module]],
    ) -> None:
        """`templates` gives all the blocks of a model of some shape, on the meta device."""
        self.part, self.number, self.tensors = part, number, tensors
        self.hardware, self.templates = hardware, templates
        self.prefix, self.shape = part.tower.prefix(number), dict(part.shape)

    def __getitem__(self, local: str) -> Tensor:
        return self.tensors[self.prefix + local].to(self.hardware.device, torch.float32)

    def store(self, tensors: Mapping[str, Tensor]) -> None:
        for local, tensor in tensors.items():
            self.tensors[self.prefix + local] = tensor.to(self.tensors[self.prefix + local]).contiguous()

    def has_bias(self, linear: str) -> bool:
        return f"{self.prefix}{linear}.bias" in self.tensors

    def matrix(self, linear: str, bias: bool = True) -> Tensor:
        """(outputs, inputs), with its bias as the weight of one more input that is always 1."""
        weight = self._oriented(linear, self[f"{linear}.weight"])
        return torch.cat([weight, self[f"{linear}.bias"][:, None]], 1) if bias and self.has_bias(linear) else weight

    def store_matrix(self, linear: str, matrix: Tensor, bias: bool = True) -> None:
        if bias and self.has_bias(linear):
            self.store({f"{linear}.bias": matrix[:, -1]})
            matrix = matrix[:, :-1]
        self.store({f"{linear}.weight": self._oriented(linear, matrix)})

    def cut(self, plan: Plan, sizes: Shape) -> None:
        self.tensors = cut(self.part.whole, plan, self.tensors)
        self.shape = {**self.shape, **sizes}

    def module(self) -> Any:
        """A stock block of the present shape, frozen, on the device."""
        block, device, dtype = (
            copy.deepcopy(self.templates(self.shape)[self.number]),
            self.hardware.device,
            self.hardware.dtype,
        )
        tensors = {name.removeprefix(self.prefix): t.to(device, dtype, copy=True) for name, t in self.tensors.items()}
        fill(block, tensors, trained=False)
        return block

    def _oriented(self, linear: str, weight: Tensor) -> Tensor:
        module = self.templates(self.part.shape)[self.number].get_submodule(linear)
        return weight if isinstance(module, nn.Linear) else weight.T
