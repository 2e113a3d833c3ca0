"""Tensors that are put aside between passes: on the device while there is room, and then on disk."""

import tempfile
from collections.abc import Hashable
from pathlib import Path

import torch
from torch import Tensor


class Shelf:
    """A mapping from any key to a tensor. Putting one of the same size under the same key reuses its room."""

    def __init__(self, room: int, folder: Path | None = None) -> None:
        self.room = room  # bytes
        self.held: dict[Hashable, Tensor] = {}
        self.spilled: dict[Hashable, tuple[int, Tensor, torch.device]] = {}  # offset, a meta tensor like it, its device
        self.free: dict[int, list[int]] = {}  # offsets, by size
        # Plain reads and writes: the pages of a mapped file would count as this process's memory.
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def __setitem__(self, key: Hashable, tensor: Tensor) -> None:
        self.discard(key)
        if tensor.nbytes <= self.room:
            self.held[key] = tensor
            self.room -= tensor.nbytes
            return
        free = self.free.get(tensor.nbytes)
        offset = self.file.seek(free.pop()) if free else self.file.seek(0, 2)
        self.file.write(as_bytes(tensor.cpu().contiguous()))
        self.spilled[key] = offset, tensor.to("meta"), tensor.device

    def __getitem__(self, key: Hashable) -> Tensor:
        if key in self.held:
            return self.held[key]
        offset, like, device = self.spilled[key]
        tensor = torch.empty(like.shape, dtype=like.dtype)
        self.file.seek(offset)
        self.file.readinto(as_bytes(tensor))
        return tensor.to(device)

    def discard(self, key: Hashable) -> None:
        if key in self.held:
            self.room += self.held.pop(key).nbytes
        elif key in self.spilled:
            offset, like, _ = self.spilled.pop(key)
            self.free.setdefault(like.nbytes, []).append(offset)

    def close(self) -> None:
        self.held.clear()
        self.file.close()


def as_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    return tensor.detach().view(-1).view(torch.uint8).numpy().data
