"""What the device can do with one model: how fast it goes, and how much it can hold."""

import time
from dataclasses import dataclass, replace
from typing import Any

import torch

from paredown.checkpoint.source import Source
from paredown.data.samples import Sample
from paredown.errors import ParedownError
from paredown.hardware import Hardware
from paredown.losses import chunks
from paredown.sizes import format_bytes

_STREAM_SHARE = 0.1  # of the memory, at most


@dataclass(frozen=True)
class Pace:
    """Seconds for a forward pass of the original."""

    token: float  # for each token of a large pass
    least: float  # for the smallest pass, which bounds the speed of writing


@torch.no_grad()
def measure_pace(model: Any, source: Source, hardware: Hardware) -> Pace:
    def seconds(tokens: int, trials: int) -> tuple[float, int]:
        length = min(tokens, 256, source.context)
        batch = source.task.batches([Sample((0,) * length, (True,) * length)] * (tokens // length), hardware)[0]
        times = []
        for _ in range(trials):  # the first pays for warming up
            start = time.perf_counter()
            features = source.task.features(model, batch)
            for rows in chunks(features):
                source.task.head(model)(features[rows])[0, 0].item()  # reading a value waits for the device
            times.append(time.perf_counter() - start)
        return min(times), batch.tokens

    least, _ = seconds(2, trials=3)
    affordable = int((7e10 if hardware.is_cpu else 1e14) / source.structure.count())
    large, tokens = seconds(min(hardware.pass_tokens, max(32, affordable)), trials=2)
    return Pace(large / tokens, least)


def most_calibration(source: Source, hardware: Hardware) -> int:
    """Tokens for which the original's and the pruned model's streams can stay on the device."""
    return int(_STREAM_SHARE * hardware.memory() / (2 * source.structure.size("hidden") * hardware.dtype.itemsize))


def fit_memory(source: Source, student_parameters: int, trains: bool, hardware: Hardware) -> tuple[Hardware, int]:
    """The hardware with passes that are small enough for its memory, and the bytes that the job is expected to need."""
    structure, size = source.structure, hardware.dtype.itemsize
    weights = (structure.count() + student_parameters) * size
    if hardware.is_cpu and source.dtype != hardware.dtype:  # the stored tensors stay beside the converted ones
        weights += (structure.count() + student_parameters) * source.dtype.itemsize
    # fp32 weights, gradients and two moments; on a CPU the best step's weights too.
    optimiser = student_parameters * (20 if hardware.is_cpu else 16) * trains
    blocks = sum(map(structure.depth, structure.family.towers))
    activations = blocks * (4 * structure.size("mlp") + 16 * structure.size("hidden")) * size  # for each token
    streams = min(_STREAM_SHARE * hardware.memory(), 2 * 64 * structure.size("mlp") * structure.size("hidden") * size)
    fixed = weights + max(optimiser, int(streams) + 6 * 4 * structure.size("mlp") ** 2)
    while hardware.pass_tokens > 512 and fixed + activations * hardware.pass_tokens > 0.7 * hardware.memory():
        hardware = replace(hardware, pass_tokens=hardware.pass_tokens // 2)
    if (needed := fixed + activations * hardware.pass_tokens) > hardware.memory():
        fix = "Use a larger device, a smaller size, or `prune` alone" if trains else "Use a larger device"
        raise ParedownError(
            f"This needs about {format_bytes(needed)} of memory, and the device ({hardware}) has "
            f"{format_bytes(hardware.memory())}. {fix}."
        )
    return hardware, needed
