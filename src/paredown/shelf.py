"""Tensors that are put aside between passes: on the device while there is room, then in RAM, then on disk."""

import tempfile
from collections.abc import Hashable
from pathlib import Path

import torch
from torch import Tensor


class Shelf:
    """A mapping from any key to a tensor. Putting one of the same size under the same key reuses its room."""

    def __init__(self, ram: int, folder: Path | None = None, accelerator: int = 0) -> None:
        self.room = {True: ram, False: accelerator}  # bytes, by whether they are on the CPU
        self.held: dict[Hashable, tuple[Tensor, torch.device]] = {}
        self.spilled: dict[Hashable, tuple[int, Tensor, torch.device]] = {}  # offset, a meta tensor like it, its device
        self.free: dict[int, list[int]] = {}  # offsets, by size
        # Plain reads and writes: the pages of a mapped file would count as this process's memory.
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def __setitem__(self, key: Hashable, tensor: Tensor) -> None:
        self.discard(key)
        for on_cpu in (tensor.is_cpu, True):
            if tensor.nbytes <= self.room[on_cpu]:
                self.held[key] = tensor.cpu() if on_cpu else tensor, tensor.device
                self.room[on_cpu] -= tensor.nbytes
                return
        free = self.free.get(tensor.nbytes)
        offset = self.file.seek(free.pop()) if free else self.file.seek(0, 2)
        self.file.write(as_bytes(tensor.cpu().contiguous()))
        self.spilled[key] = offset, tensor.to("meta"), tensor.device

    def __getitem__(self, key: Hashable) -> Tensor:
        if key in self.held:
            tensor, device = self.held[key]
            return tensor.to(device)
        offset, like, device = self.spilled[key]
        tensor = torch.empty(like.shape, dtype=like.dtype)
        self.file.seek(offset)
        self.file.readinto(as_bytes(tensor))
        return tensor.to(device)

    def copy(self, key: Hashable) -> Tensor:
        """One that may be changed."""
        return self.held[key][0].to(self.held[key][1], copy=True) if key in self.held else self[key]

    def discard(self, key: Hashable) -> None:
        if key in self.held:
            tensor, _ = self.held.pop(key)
            self.room[tensor.is_cpu] += tensor.nbytes
        elif key in self.spilled:
            offset, like, _ = self.spilled.pop(key)
            self.free.setdefault(like.nbytes, []).append(offset)

    def close(self) -> None:
        self.held.clear()
        self.file.close()


def as_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    return tensor.detach().view(-1).view(torch.uint8).numpy().data
