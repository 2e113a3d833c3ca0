"""The processes that torchrun has started for one command. A command that runs alone is a team of one."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import distributed

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on this machine
    local_size: int = 1
    group: Any = None  # for messages; tensors use torch's default group

    @property
    def is_chief(self) -> bool:
        """The chief does everything but training, and writes every file but the others' parts of a checkpoint."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value. Each waits here for all."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

    def share(self, value: T) -> T:
        """The chief's value."""
        return self.gather(value)[0]

    def part(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Each process does its part, and gets all results."""
        parts = self.gather([function(item) for item in self.part(items)])
        return [parts[index % self.size][index // self.size] for index in range(len(items))]

    @cache  # noqa: B019 (a team lasts as long as its process)
    def mesh(self, device_type: str, shard: bool) -> Any:
        """Its processes as (replicas, shards)."""
        shape = (1, self.size) if shard else (self.size, 1)
        return distributed.device_mesh.init_device_mesh(device_type, shape, mesh_dim_names=("replicas", "shards"))


ALONE = Team()


@cache
def join_team() -> Team:
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1 or "MASTER_ADDR" not in os.environ:
        return ALONE
    if not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    # The others wait on this group while the chief prunes, which may take hours.
    group = distributed.new_group(backend="gloo", timeout=timedelta(days=30))
    local = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return Team(distributed.get_rank(), size, *local, group)
