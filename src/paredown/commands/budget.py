"""How many tokens each stage gets, and the time and memory that this will take."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import torch

from paredown.checkpoint.source import Source
from paredown.data.corpus import OWN_SHARE, Corpus
from paredown.data.samples import Sample
from paredown.errors import ParedownError
from paredown.hardware import Hardware
from paredown.losses import chunks
from paredown.options import DistillOptions, JobOptions, PruneOptions
from paredown.sizes import format_bytes

VALIDATION_TOKENS = 3000
# The time for one token, in forward passes of the original.
_WRITE, _CALIBRATE, _TRAIN, _SCORE = 2.3, 2.4, 3.4, 1.8
_OWN_PASSES = 2  # writing costs nearly as much as training, so the model's own text is read more than once
_MOST_PASSES = 4
_MOST_OWN = 20_000_000


@dataclass(frozen=True)
class Budget:
    """Tokens by stage."""

    own: int  # written for calibration and training
    own_held_out: int
    own_validation: int
    calibration: int
    training: int
    scoring: int  # over all models
    pace: float  # seconds for one token's forward pass
    max_time: float | None = None
    batch_tokens: int = 0
    most_steps: int = 0

    @property
    def written(self) -> int:
        return self.own + self.own_held_out + self.own_validation

    @property
    def stages(self) -> dict[str, tuple[int, float]]:
        """(tokens, seconds) by stage."""
        costs = {
            "write": (self.written, _WRITE),
            "prune": (self.calibration, _CALIBRATE),
            "distil": (self.training, _TRAIN),
            "evaluate": (self.scoring, _SCORE),
        }
        return {name: (tokens, tokens * cost * self.pace) for name, (tokens, cost) in costs.items() if tokens}

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.stages.values())

    @property
    def closing_seconds(self) -> float:
        """What training must leave for saving, scoring and sample answers."""
        return self.stages["evaluate"][1] + 25_000 * self.pace


def default_eval_tokens(options: JobOptions, hardware: Hardware) -> int:
    if options.eval_tokens or not hardware.is_cpu:
        return int(options.eval_tokens or 32_768)
    return 4096 if isinstance(options, DistillOptions) else 2048


def make_budget(options: JobOptions, source: Source, corpus: Corpus, hardware: Hardware, pace: float) -> Budget:
    trains, parameters = isinstance(options, DistillOptions), source.structure.count()
    max_time = _max_time(options, parameters) if isinstance(options, DistillOptions) else None
    calibration = 0
    if isinstance(options, PruneOptions):
        width = source.structure.size("mlp")  # the regressions have this many unknowns
        calibration = max(2048, width * ((24 if trains else 12) if hardware.is_cpu else 64))
        if max_time:
            calibration = min(calibration, max(4 * width, round(0.2 * max_time / _CALIBRATE / pace / 1000) * 1000))
        calibration = int(options.calibration_tokens or calibration)
    eval_tokens, mixes = default_eval_tokens(options, hardware), options.own_tokens != 0
    own_held_out = (eval_tokens // 2 if mixes else 0) if corpus.held_out else eval_tokens
    own_validation = (VALIDATION_TOKENS // 4 if mixes else 0) if corpus.validation else VALIDATION_TOKENS
    models, fixed_own = 2 + trains, None if options.own_tokens is None else int(options.own_tokens)

    def costing(training: int) -> Budget:
        wanted = max(calibration, training / _OWN_PASSES)
        own = min(_MOST_OWN, round(max(OWN_SHARE * wanted, wanted - corpus.load(wanted))))
        own = own if fixed_own is None else fixed_own
        scoring = models * (eval_tokens * len(corpus.held_out) + own_held_out)
        return Budget(own, own_held_out, own_validation * trains, calibration, training, scoring, pace, max_time)

    if not isinstance(options, DistillOptions):
        return costing(0)
    asked = int(options.tokens or (options.steps or 0) * int(options.batch_tokens or 1024))
    if options.epochs:
        user = corpus.load(math.inf)
        own = round(user * OWN_SHARE / (1 - OWN_SHARE)) or max(calibration, 32_000)
        fixed_own = own if fixed_own is None else fixed_own
        asked = round(options.epochs * (user + fixed_own))
    # Given a time alone, use it. Given nothing, stop where a model of this size has little left to gain.
    most = asked or (10**12 if options.max_time else max(16_000, parameters // 20))
    training = min(most, int(max_time / _TRAIN / pace)) if max_time else most
    while max_time and training > 4096 and costing(training).seconds > 0.93 * max_time:
        training = int(training * 0.97)
    budget = costing(training)
    if not asked:
        most = min(most, _MOST_PASSES * (budget.own + corpus.load(training)))
    training = min(training, most)
    batch = int(options.batch_tokens or 1024 * (1 if options.steps else _batch_factor(training)))
    return replace(budget, training=training, batch_tokens=batch, most_steps=options.steps or math.ceil(most / batch))


def _max_time(options: DistillOptions, parameters: int) -> float | None:
    if options.max_time or options.tokens or options.steps or options.epochs:
        return float(options.max_time) if options.max_time else None
    return 60.0 * round(8 * max(1, parameters / 150e6) ** 0.5)


def _batch_factor(tokens: int) -> int:
    """The best batch grows with the root of the length of training."""
    return 2 ** min(5, max(0, round(math.log2(max(tokens, 1) / 250_000) / 2)))


@torch.no_grad()
def time_forward(model: Any, source: Source, hardware: Hardware) -> float:
    """Seconds for one token's forward pass, from a trial that takes about a second."""
    tokens = min(hardware.pass_tokens, max(32, int((7e10 if hardware.is_cpu else 1e14) / source.structure.count())))
    length = min(tokens, 256, source.context)
    (batch,) = source.task.batches([Sample((0,) * length, (True,) * length)] * (tokens // length), hardware)
    trials = []
    for _ in range(3):  # the first pays for loading
        start = time.perf_counter()
        features = source.task.features(model, batch)
        for rows in chunks(features):
            source.task.head(model)(features[rows])[0, 0].item()  # reading a value waits for the device
        trials.append((time.perf_counter() - start) / batch.tokens)
    return min(trials)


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
    fixed = weights + max(optimiser, 5 * 4 * structure.size("mlp") ** 2)
    while hardware.pass_tokens > 512 and fixed + activations * hardware.pass_tokens > 0.7 * hardware.memory():
        hardware = replace(hardware, pass_tokens=hardware.pass_tokens // 2)
    if (needed := fixed + activations * hardware.pass_tokens) > hardware.memory():
        fix = "Use a larger device, a smaller size, or `prune` alone" if trains else "Use a larger device"
        raise ParedownError(
            f"This needs about {format_bytes(needed)} of memory, and the device ({hardware}) has "
            f"{format_bytes(hardware.memory())}. {fix}."
        )
    return hardware, needed
