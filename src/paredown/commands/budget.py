"""How many tokens each stage gets, and the time that this will take."""

import math
from dataclasses import dataclass, replace

from paredown.checkpoint.source import Source
from paredown.commands.resources import Pace, most_calibration
from paredown.data.corpus import OWN_SHARE, Corpus
from paredown.data.writing import most_rows
from paredown.hardware import Hardware
from paredown.options import DistillOptions, JobOptions, PruneOptions

VALIDATION_TOKENS = 3000
# The time for one token, in forward passes of the original.
_WRITE, _CALIBRATE, _TRAIN, _SCORE = 2.0, 2.4, 3.4, 1.5
_OWN_PASSES = 1.25  # writing costs nearly as much as training, but a second reading teaches far less than the first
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
    pace: Pace
    writing_rows: int
    max_time: float | None = None
    batch_tokens: int = 0
    most_steps: int = 0

    @property
    def written(self) -> int:
        return self.own + self.own_held_out + self.own_validation

    @property
    def stages(self) -> dict[str, tuple[int, float]]:
        """(tokens, seconds) by stage."""
        token, least = self.pace.token, self.pace.least
        writing_steps = max(80, 1.5 * self.written / self.writing_rows)  # rows that end early leave their batch
        stages = {
            "write": (self.written, self.written * _WRITE * token + writing_steps * least),
            "prune": (self.calibration, self.calibration * _CALIBRATE * token),
            "distil": (self.training, self.training * _TRAIN * token),
            "evaluate": (self.scoring, self.scoring * _SCORE * token + self.answer_tokens * 3 * least),
        }
        return {name: stage for name, stage in stages.items() if stage[0]}

    @property
    def answer_tokens(self) -> int:
        """The length of the report's sample answers."""
        return 96 if self.training else 24

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.stages.values())


def default_eval_tokens(options: JobOptions, hardware: Hardware) -> int:
    if options.eval_tokens or not hardware.is_cpu:
        return int(options.eval_tokens or 32_768)
    return 4096 if isinstance(options, DistillOptions) else 2048


def make_budget(
    options: JobOptions, source: Source, corpus: Corpus, hardware: Hardware, pace: Pace, length: int
) -> Budget:
    trains, parameters = isinstance(options, DistillOptions), source.structure.count()
    max_time = _max_time(options, parameters) if isinstance(options, DistillOptions) else None
    calibration = 0
    if isinstance(options, PruneOptions):
        width = source.structure.size("mlp")  # the regressions have this many unknowns
        calibration = max(2048, width * ((24 if trains else 12) if hardware.is_cpu else 64))
        if max_time:
            calibration = min(
                calibration, max(4 * width, round(0.2 * max_time / _CALIBRATE / pace.token / 1000) * 1000)
            )
        calibration = int(options.calibration_tokens or min(calibration, most_calibration(source, hardware)))
    eval_tokens, mixes = default_eval_tokens(options, hardware), options.own_tokens != 0
    own_held_out = (eval_tokens // 2 if mixes else 0) if corpus.held_out else eval_tokens
    own_validation = (VALIDATION_TOKENS // 4 if mixes else 0) if corpus.validation else VALIDATION_TOKENS
    models, fixed_own = 2 + trains, None if options.own_tokens is None else int(options.own_tokens)

    rows = most_rows(source.structure.config, hardware)

    def costing(training: int) -> Budget:
        wanted = max(calibration, training / _OWN_PASSES)
        own = min(_MOST_OWN, round(max(OWN_SHARE * wanted, wanted - corpus.load(wanted))))
        own = own if fixed_own is None else fixed_own
        scoring = models * (eval_tokens * len(corpus.held_out) + own_held_out)
        return Budget(own, own_held_out, own_validation * trains, calibration, training, scoring, pace, rows, max_time)

    if not isinstance(options, DistillOptions):
        return costing(0)
    least_batch = int(options.batch_tokens or max(1024, length))
    asked = int(options.tokens or (options.steps or 0) * least_batch)
    if options.epochs:
        user = corpus.load(math.inf)
        own = round(user * OWN_SHARE / (1 - OWN_SHARE)) or max(calibration, 32_000)
        fixed_own = own if fixed_own is None else fixed_own
        asked = round(options.epochs * (user + fixed_own))
    # Given a time alone, use it. Given nothing, stop where a model of this size has little left to gain.
    most = asked or (10**12 if options.max_time else max(16_000, parameters // 20))
    training = min(most, int(max_time / _TRAIN / pace.token)) if max_time else most
    while max_time and training > 4096 and costing(training).seconds > 0.93 * max_time:
        training = int(training * 0.97)
    budget = costing(training)
    if not asked:
        most = min(most, _MOST_PASSES * (budget.own + corpus.load(training)))
    training = min(training, most)
    batch = least_batch if options.steps or options.batch_tokens else max(least_batch, _best_batch(training))
    return replace(budget, training=training, batch_tokens=batch, most_steps=options.steps or math.ceil(most / batch))


def _max_time(options: DistillOptions, parameters: int) -> float | None:
    if options.max_time or options.tokens or options.steps or options.epochs:
        return float(options.max_time) if options.max_time else None
    return 60.0 * round(8 * max(1, parameters / 150e6) ** 0.5)


def _best_batch(tokens: int) -> int:
    """The best batch grows with the root of the length of training."""
    return 1024 * 2 ** min(5, max(0, round(math.log2(max(tokens, 1) / 250_000) / 2)))
