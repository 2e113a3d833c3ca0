"""What the device can do with one model: how fast it goes, and how much it can hold."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from paredown.assembly import stand_in
from paredown.checkpoint.source import Source
from paredown.data.samples import Sample
from paredown.data.writing import most_rows
from paredown.errors import ParedownError
from paredown.hardware import Hardware
from paredown.losses import chunks
from paredown.sizes import format_bytes

_SMALL = 1e9  # bytes. On a CPU, a larger model is read block by block: that costs little, since files are cached
_LOGITS = 1_500_000_000  # bytes of one chunk of logits on a GPU, and of their softmax
_PAGED_CACHE = 4e8  # bytes of keys and values while such a model writes


@dataclass(frozen=True)
class Pace:
    """Seconds for a forward pass of the original."""

    token: float  # for each token of a large pass
    least: float  # for the smallest pass, which bounds the speed of writing


@dataclass(frozen=True)
class Room:
    """How the stages of a job, other than training, fit on the device."""

    hardware: Hardware  # with passes that are small enough
    memory: int  # bytes that it is expected to need, besides the shelf
    shelf: int  # bytes of activations that may wait in RAM; more go to disk
    device_shelf: int  # and before that, on a GPU
    whole: bool  # whole models are held, and not one block at a time
    writes: bool  # the model can write text, which reads all of its weights for every token


@torch.no_grad()
def measure_pace(model: Any, source: Source, room: Room, rough: bool = False, image: Sample | None = None) -> Pace:
    """A `rough` one takes a tenth of the time, and is good only for telling the user."""
    structure, hardware, scale = source.structure, room.hardware, 1.0
    if (rough or not room.whole) and not image:
        shape = structure.shape | {structure.tower.depth: 1}
        model, scale = stand_in(structure, shape, hardware), structure.flops(1) / structure.flops(1, shape)

    def seconds(tokens: int, trials: int) -> tuple[float, int]:
        length = min(tokens, 256, source.context)
        scored = (True,) * length if source.task.generates else (False, True) + (False,) * (length - 2)
        samples = (
            [image] * max(1, tokens // len(image)) if image else [Sample((0,) * length, scored)] * (tokens // length)
        )
        batches, times = source.task.batches(samples, hardware)[: None if image else 1], []
        for _ in range(trials):  # the first pays for warming up
            start = time.perf_counter()
            for features in (source.task.features(model, batch) for batch in batches):
                for rows in chunks(features):
                    source.task.head(model)(features[rows])[0, 0].item()  # reading a value waits for the device
            times.append(time.perf_counter() - start)
        return min(times) * scale, sum(batch.tokens for batch in batches)

    least, _ = seconds(2, trials=3)
    affordable = int((7e10 if hardware.is_cpu else 1e14) * (0.25 if rough else scale) / structure.count())
    large, tokens = seconds(min(hardware.pass_tokens, max(32, affordable)), trials=2 if rough else 4)
    return Pace(large / tokens, least)


def fit_memory(
    source: Source, student_parameters: int, cuts: bool, trains: bool, has_data: bool, hardware: Hardware
) -> Room:
    """For every stage but training. `has_data`: the model need not write, so it is not held whole for that alone."""
    structure, size, total = source.structure, hardware.dtype.itemsize, hardware.memory()
    mlp, hidden = map(structure.part().size, ("mlp", "hidden"))
    weights = both = (structure.count() + student_parameters) * size
    # Two matrices of neurons by neurons; and one block's weights with Adam's moments, or else the survey's matrices.
    solver = 4 * (2 * mlp**2 + 10 * mlp * hidden + 4 * hidden**2) * cuts
    whole = (trains or source.size <= _SMALL or not hardware.is_cpu) and weights + solver < 0.7 * total
    if not (whole := whole or source.task.sees):  # a tower's gradient may have to pass through another
        weights = 2 * structure.largest_group() * max(size, source.dtype.itemsize)
    fixed = weights + (0 if hardware.is_cpu else _LOGITS) + solver
    activations = (4 * mlp + 16 * hidden) * size  # for each token
    while hardware.pass_tokens > 512 and fixed + activations * hardware.pass_tokens > 0.7 * total:
        hardware = replace(hardware, pass_tokens=hardware.pass_tokens // 2)
    if (needed := fixed + activations * hardware.pass_tokens) > total:
        raise ParedownError(
            f"This needs about {format_bytes(needed)} of memory, and the device ({hardware}) has "
            f"{format_bytes(total)}. Use a larger device."
        )
    ram = psutil.virtual_memory().available
    shelf = min(_SMALL * whole, 0.2 * (total - needed)) if hardware.is_cpu else 0.4 * ram
    free = min(total, torch.cuda.mem_get_info(hardware.device)[0]) if hardware.device.type == "cuda" else 0
    # Block by block, each written token maps every file. That is cheap if they are cached and need no conversion.
    mapped = hardware.is_cpu and source.dtype == hardware.dtype and source.size + needed < 0.8 * total
    if not (whole or mapped or has_data) and both + needed < total:
        whole, needed = True, both + needed
    return Room(
        hardware,
        needed,
        int(shelf),
        max(0, int(0.7 * (free - needed))),
        whole,
        source.task.generates and (whole or mapped),
    )


def writing_rows(source: Source, hardware: Hardware, whole: bool) -> int:
    room = min(hardware.memory() // 5, math.inf if whole else _PAGED_CACHE)
    return most_rows(source.structure.cache_values(1) * hardware.dtype.itemsize, int(room), hardware)


def no_data(source: Source) -> ParedownError:
    if source.task.generates:
        return ParedownError(
            f"{source.name} ({format_bytes(source.size)}) is too large to write its own data on this device. "
            "Give --data with text like that which the model will see, and ask for no written text."
        )
    return ParedownError(
        f"{source.name} is a classifier, and cannot write its own data. Give --data: a text file with one example a "
        "line, or a table with the column text (or sentence1 and sentence2) and, to measure accuracy, label."
    )
