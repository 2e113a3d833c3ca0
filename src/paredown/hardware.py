"""Where the work runs, in which precision, and roughly how fast."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from paredown.errors import ParedownError
from paredown.machine import ram
from paredown.processes import ALONE, Team


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype  # of matrix products; never fp16, whose range is too small for the activations of many models
    pass_tokens: int  # the most tokens in one forward pass
    context: int = 2**31  # no row is padded beyond this: a model may have no further positions
    most_memory: int | None = None  # the user's limit
    team: Team = ALONE

    def __str__(self) -> str:
        name = str(self.device)
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        elif self.device.type == "cpu":
            name = f"CPU, {torch.get_num_threads()} threads"
        return f"{self.team.size} processes, each on " * (self.team.size > 1) + f"{name}, {dtype_name(self.dtype)}"

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def place_exactly(self, module: nn.Module) -> Any:
        """All in fp32, for a model that computes under `lower_precision`."""
        return replace(self, dtype=torch.float32).place(module).float()

    def memory(self) -> int:
        """Bytes that the device has for this process."""
        total = ram() // self.team.local_size
        if self.device.type == "cuda":
            total = torch.cuda.get_device_properties(self.device).total_memory
        return min(total, self.most_memory or total)

    def place(self, module: nn.Module) -> Any:
        """A frozen copy in eval mode on this device. Tensors that need no conversion are shared with `module`.

        Buffers keep their precision: rotary frequencies need it.
        """
        copies: dict[int, Any] = {id(buffer): buffer.to(self.device, copy=True) for buffer in module.buffers()}
        for parameter in module.parameters():
            copies[id(parameter)] = nn.Parameter(parameter.detach().to(self.device, self.dtype), requires_grad=False)
        return copy.deepcopy(module, copies).eval()


def choose_hardware(device: str | None = None, dtype: str | None = None, team: Team = ALONE) -> Hardware:
    """The GPU if there is one, and bf16 if the device has instructions for it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        chosen = torch.device(device or accelerator or "cpu")
    except RuntimeError as error:
        raise ParedownError(f"--device {device} is not a device. Use cpu, cuda, cuda:1 or mps.") from error
    if team.size > 1 and chosen.type != "cpu":
        if chosen.type != "cuda" or chosen.index is not None or team.local_size > torch.cuda.device_count():
            raise ParedownError(
                f"{team.local_size} processes cannot share {chosen}. Start one for each CUDA GPU, and choose those "
                "with CUDA_VISIBLE_DEVICES; or use --device cpu."
            )
        torch.cuda.set_device(chosen := torch.device("cuda", team.local_rank))
    present = accelerator and chosen.type == accelerator.type and (chosen.index or 0) < torch.accelerator.device_count()
    if chosen.type != "cpu" and not present:
        raise ParedownError(f"--device {device} is not available to this build of torch. Leave it out, or use cpu.")
    dtype = dtype or ("bfloat16" if _has_bf16(chosen) else "float32")
    return Hardware(chosen, getattr(torch, dtype), pass_tokens=1024 if chosen.type == "cpu" else 8192, team=team)


def lower_precision(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """For a model whose weights stay in fp32, as those of batch norms must."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _has_bf16(device: torch.device) -> bool:
    """torch accepts bf16 everywhere, but without these instructions it is emulated and slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # oneDNN, which does the products, may also be held to older instructions than the CPU has.
    usable = device.type == "cpu" and torch.backends.mkldnn.is_available() and _onednn_has_bf16()
    features = torch.cpu.get_capabilities() if usable else {}
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _onednn_has_bf16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
