"""What the device can do with one model: how fast it goes, and how much it can hold."""

import math
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from paredown.assembly import stand_in
from paredown.checkpoint.source import Source
from paredown.data.samples import Sample, count_tokens
from paredown.data.subjects import blank_picture
from paredown.data.writing import most_rows
from paredown.errors import ParedownError
from paredown.hardware import Hardware
from paredown.losses import chunks
from paredown.machine import free_ram
from paredown.pruning.method import SURVEYED_TALK
from paredown.sizes import format_bytes
from paredown.tasks.sight import Views, remembered

_SMALL = 1e9  # bytes. On a CPU, a larger model is read block by block: that costs little, since files are cached
_LOGITS = 1_500_000_000  # bytes of one chunk of logits on a GPU, and of their softmax
_PAGED_CACHE = 4e8  # bytes of keys and values while such a model writes


@dataclass(frozen=True)
class Pace:
    """Seconds for a forward pass of the original."""

    token: float  # for each token of a large pass
    least: float  # for the smallest pass, which bounds the speed of writing
    image: float = 0  # for a vision tower that looks at each image only once, and is not in the other two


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
def measure_pace(model: Any, source: Source, room: Room, rough: bool = False, images: Sequence[Any] = ()) -> Pace:
    """A `rough` one takes a tenth of the time, and is good only for telling the user. `images`: one of each kind."""
    structure, hardware, task, scale = source.structure, room.hardware, source.task, 1.0
    if (rough or not room.whole) and not images:
        shape = structure.shape | {structure.tower.depth: 1}
        model, scale = stand_in(structure, shape, hardware), structure.flops(1) / structure.flops(1, shape)
    sight = images[0].eye.sight if task.talks else None

    def fastest(run: Callable[[], Tensor], trials: int) -> float:
        """The first trial pays for warming up, and reading a value waits for the device."""
        return min(timeit.repeat(lambda: run().flatten()[0].item(), number=1, repeat=trials)) * scale

    def seconds(tokens: int, trials: int) -> tuple[float, int]:
        length = min(tokens, 256, source.context)
        scored = (True,) * length if task.generates else (False, True) + (False,) * (length - 2)
        if images:
            batches = task.batches([*images] * max(1, tokens // count_tokens(images)), hardware)
        else:
            batches = task.batches([Sample((0,) * length, scored)] * (tokens // length), hardware)[:1]
        batches = [remembered(batch, sight) for batch in batches]

        def run() -> Tensor:
            for batch in batches:
                for rows in chunks(features := task.features(model, batch)):
                    logits = task.head(model, batch.kind)(features[rows])
            return logits

        return fastest(run, trials), sum(batch.tokens for batch in batches)

    one = torch.zeros(1, 1, dtype=torch.long, device=hardware.device)
    least = fastest(lambda: model(one).logits, 3) if task.talks else seconds(2, trials=3)[0]
    affordable = int((7e10 if hardware.is_cpu else 1e14) * (0.25 if rough else scale) / structure.count())
    large, tokens = seconds(min(hardware.pass_tokens, max(32, affordable)), trials=2 if rough else 4)
    views = sight and Views([blank_picture()], images[0].eye, hardware)
    return Pace(large / tokens, least, fastest(lambda: views.states(model), 2) if views else 0)


def fit_memory(
    source: Source, student_parameters: int, cuts: bool, trains: bool, has_data: bool, hardware: Hardware
) -> Room:
    """For every stage but training. `has_data`: the model need not write, so it is not held whole for that alone."""
    structure, size, total = source.structure, hardware.dtype.itemsize, hardware.memory()
    if source.opaque:
        return Room(hardware, 4 * (structure.count() + student_parameters), 0, 0, whole=True, writes=False)
    mlp, hidden = map(structure.part().size, ("mlp", "hidden"))
    weights = both = (structure.count() + student_parameters) * size
    # Two matrices of neurons by neurons; and one block's weights with Adam's moments, or else the survey's matrices.
    solver = 4 * (2 * mlp**2 + 10 * mlp * hidden + 4 * hidden**2) * cuts
    whole = (trains or source.size <= _SMALL or not hardware.is_cpu) and weights + solver < 0.7 * total
    if not (whole := whole or source.task.sees):  # a tower's gradient may have to pass through another
        weights = 2 * structure.largest_group() * max(size, source.dtype.itemsize)
    fixed = weights + (0 if hardware.is_cpu else _LOGITS) + solver
    activations = (4 * mlp + 16 * hidden) * size  # for each token
    fixed += structure.part().depth * activations * SURVEYED_TALK * (cuts and source.task.talks)
    while hardware.pass_tokens > 512 and fixed + activations * hardware.pass_tokens > 0.7 * total:
        hardware = replace(hardware, pass_tokens=hardware.pass_tokens // 2)
    if (needed := fixed + activations * hardware.pass_tokens) > total:
        raise ParedownError(
            f"This needs about {format_bytes(needed)} of memory, and the device ({hardware}) has "
            f"{format_bytes(total)} for it. Use a larger device, or raise any --max-memory."
        )
    shelf = min(_SMALL * whole, 0.2 * (total - needed)) if hardware.is_cpu else 0.4 * free_ram()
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
