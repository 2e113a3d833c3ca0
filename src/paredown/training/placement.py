"""Puts an objective on its device, or on those of several processes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from paredown.processes import ALONE, Team
from paredown.training.objective import Objective


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype  # of products
    team: Team = ALONE
    shard: bool = False  # each process holds a part of the weights (FSDP), and not all of them (DDP)
    offload: bool = False  # of one process: the fp32 weights and the optimiser's state are in RAM

    @property
    def home(self) -> torch.device:
        """Where the fp32 weights are."""
        return torch.device("cpu") if self.offload else self.device


def place(objective: Objective, placement: Placement) -> None:
    """Trained parameters become fresh fp32 tensors. Block by block, so that no device ever holds what it shards."""
    for module in (*objective.blocks(), objective):
        _convert(module, placement)
        if placement.team.size > 1:
            _distribute(module, placement)
    if placement.team.size > 1:
        for name in objective.entries:
            torch.distributed.fsdp.register_fsdp_forward_method(objective, name)


def whole(tensor: Any) -> Tensor:
    """All of a tensor that may be sharded. Every process must call this."""
    return tensor.full_tensor() if _is_distributed(tensor) else tensor


def _is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")  # importing its class takes a second


def _convert(root: nn.Module, placement: Placement) -> None:
    """Buffers keep their precision: rotary frequencies need it."""
    for parameter in root.parameters():
        if not _is_distributed(parameter):
            trained = parameter.requires_grad
            target = (placement.home, torch.float32) if trained else (placement.device, placement.dtype)
            parameter.data = parameter.data.to(*target, copy=trained)
    for module in root.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(placement.device))


def _distribute(module: nn.Module, placement: Placement) -> None:
    """On a mesh of (replicas, shards), one call serves both ways, and in both it sums bf16 gradients in fp32."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    precision = MixedPrecisionPolicy(placement.dtype, torch.float32, cast_forward_inputs=False)
    fully_shard(module, mesh=placement.team.mesh(placement.device.type, placement.shard), mp_policy=precision)
