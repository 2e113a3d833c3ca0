"""Times shapes on the device, for `--prefer speed`."""

import time
from collections.abc import Iterable, Sequence

import torch

from paredown.assembly import stand_in
from paredown.data.decoding import decode
from paredown.data.samples import Sample
from paredown.family import Shape
from paredown.hardware import Hardware
from paredown.structure import Structure
from paredown.tasks import Task

_TOKENS, _ROUNDS = 6, 3


@torch.no_grad()
def seconds(structure: Structure, task: Task, shapes: Sequence[Shape], hardware: Hardware, some: Sample) -> list[float]:
    """For each shape, the least time in which it decodes a token, or else reads a short text or `some` image."""
    times = [torch.inf] * len(shapes)
    batch = task.batches([some if task.sees else Sample((0,) * 32, (False, True) + (False,) * 30)], hardware)[0]
    for _ in range(_ROUNDS):  # in turns, so that a busy moment does not fall on one shape alone
        for index, shape in enumerate(shapes):
            model = stand_in(structure, shape, hardware)
            passes: Iterable[object] = (task.features(model, batch).sum().item() for _ in range(_TOKENS))
            start = time.perf_counter()
            for _ in decode(model, [[0]], set(), _TOKENS) if task.generates else passes:
                times[index], start = min(times[index], time.perf_counter() - start), time.perf_counter()
    return times
