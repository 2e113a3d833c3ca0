"""Decides how many tokens each stage gets."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from paredown.checkpoint.source import Source
from paredown.commands.budget import CALIBRATE, LEARN, POLISH, WRITE, Budget
from paredown.commands.pictures import unwritten
from paredown.commands.resources import Pace, Room, writing_rows
from paredown.commands.syllabus import Syllabus
from paredown.data.corpus import OWN_SHARE, Corpus
from paredown.data.samples import count_tokens
from paredown.evaluation.talks import drawn_of, questions
from paredown.hardware import Hardware
from paredown.options import DataOptions, DistillOptions, JobOptions, PruneOptions, QuantizeOptions, TrainOptions
from paredown.pruning.method import PATCHES_EACH
from paredown.tasks.talking import LONGEST, rows_at_once

VALIDATION_TOKENS = 3000
_OWN_PASSES = 1.25  # writing costs nearly as much as training, but a second reading teaches far less than the first
_TALK_PASSES = 3  # to draw an image, or to look with a costly tower, takes several times as long as to learn from that
_TALKS = 20_000  # samples, at least, before training ends by itself
_MOST_PASSES, _MOST_VIEWS = 4, 100  # over text, and over images, which are cropped anew each time
_SEARCH_STEPS = {True: 200, False: 2000}  # by whether it is a CPU
_SHORT = 300  # seconds
_PRUNING_SHARE = 0.5  # of a time limit, at most
_PROMPTED_SHARE = 0.5
_TOKENS_EACH = {"fast": 2, "normal": 72}  # of calibration, for each neuron of one MLP
_BEFORE_TRAINING = 48  # the same on a CPU, where training can use the time
_CPU_WORK, _GPU_WORK = 1.15e13, 2.5e15  # the most calibration tokens times parameters
_ROUNDING = {True: 16_000, False: 256_000}  # tokens, at most, by whether it is a CPU
_LEAST_IMAGES = 32  # in calibration
_IMAGE_WORK = 1.5  # times as much: the patches of one image are much alike
_MOST_OWN = 20_000_000


def is_quick(options: JobOptions) -> bool:
    return isinstance(options, PruneOptions) and options.effort == "fast" and not isinstance(options, TrainOptions)


def is_short(options: JobOptions) -> bool:
    """The time limit is such that trials and a long evaluation would take much of it."""
    return isinstance(options, TrainOptions) and float(options.max_time or math.inf) < _SHORT


def default_eval_tokens(options: JobOptions, hardware: Hardware) -> int:
    if options.eval_tokens or not hardware.is_cpu:
        return int(options.eval_tokens or 32_768)
    return 4096 if isinstance(options, TrainOptions) and not is_short(options) else 512 if is_quick(options) else 2048


def own_share(options: JobOptions) -> float | None:
    """Of training, if the options fix it."""
    if not isinstance(options, DistillOptions):
        return None
    return float(options.own_share) if options.own_share is not None else _PROMPTED_SHARE if options.prompts else None


def make_budget(
    options: JobOptions,
    source: Source,
    corpus: Corpus,
    room: Room,
    pace: Pace,
    length: int,
    cuts: bool,
    size: float,
    syllabus: Syllabus,
    search_step: int = 0,
) -> Budget:
    """`cuts`: something is pruned that needs calibration. `size` is the student's, as a share of the source's.

    `search_step` has the tokens of one step in each of UPop's searches together.
    """
    trains, parameters = isinstance(options, TrainOptions), source.structure.count()
    max_time = time_limit(options, parameters) if isinstance(options, TrainOptions) else None
    fixed_own, share = _fixed_own(options, source, corpus, room), own_share(options)
    calibration, search, sweep = 0, 0, len(getattr(options, "sweep", ()))
    if search_step and isinstance(options, PruneOptions):
        affordable = max_time and max(
            2, int(_PRUNING_SHARE * max_time / (1 + sweep) / (search_step * LEARN * pace.token))
        )
        search = search_step * int(options.search_steps or affordable or _SEARCH_STEPS[room.hardware.is_cpu])
    elif cuts and isinstance(options, PruneOptions):
        calibration = int(options.calibration_tokens or _calibration(options, source, corpus, room, pace, max_time))
    rounding = (
        _rounding(options, source, room)
        if options.compensates and (options.data or not stand_ins(source, options))
        else 0
    )
    eval_tokens, mixes = default_eval_tokens(options, room.hardware), fixed_own != 0
    own_held_out = (eval_tokens // 2 if mixes else 0) if corpus.held_out else eval_tokens * room.writes
    own_validation = (VALIDATION_TOKENS // 4 if mixes else 0) if corpus.validation else VALIDATION_TOKENS * room.writes
    sees, talks = source.task.sees, source.task.talks
    held_out = sum(map(count_tokens, corpus.held_out.values())) if sees else eval_tokens * len(corpus.held_out)
    checked, checking = syllabus.work(corpus.held_out, room.hardware)
    plain = Budget(
        own=0,
        own_held_out=own_held_out,
        own_validation=own_validation * trains,
        calibration=calibration,
        training=0,
        scoring=(2 + trains + sweep + isinstance(options, PruneOptions) * bool(options.quantization))
        * (held_out + own_held_out + checked),
        pace=pace,
        writing_rows=1 if sees else writing_rows(source, room.hardware, room.whole),
        neurons=source.structure.part().size("mlp"),
        paged=not room.whole,
        pruning_cost=CALIBRATE + POLISH * (getattr(options, "effort", None) == "normal"),
        training_cost=(isinstance(options, DistillOptions) + LEARN * size) / room.hardware.team.size,
        max_time=max_time,
        sample=length * sees,
        search=search,
        rounding=rounding,
        sweep=sweep,
        decoding=_decoding_steps(corpus.validation, room.hardware) if talks else 0,
        examining=(2 + trains + sweep)
        * (checking + sum(_exam_steps(part, options, room.hardware) for part in corpus.held_out.values() if talks)),
        looks=1 + size * trains,
        glances=min(calibration // length, _glances(options, source)) if pace.image else 0,
    )
    easiest = float(getattr(options, "easiest", None) or 1)

    textless = len(unwritten(corpus.validation)) / max(1, len(corpus.validation))
    costly = talks and not getattr(options, "epochs", 0) and (pace.image or not all(map(_is_real, corpus.validation)))
    passes = _TALK_PASSES if costly else 1

    def costing(training: int) -> Budget:
        own, wanted = fixed_own, max(calibration, rounding, training / _OWN_PASSES / easiest)
        if own is None:
            short = 0 if share and options.data else wanted - corpus.count(wanted)
            own = min(_MOST_OWN, round(max((share or OWN_SHARE) * wanted, short)))
        ranking = min(round(training / easiest), own + corpus.count(training / easiest)) if easiest < 1 else 0
        most = max(calibration, rounding, training / passes / easiest)
        most = options.max_samples * length if options.max_samples else most
        distinct = length * math.ceil(min(most, corpus.count(most)) / length) if sees else 0
        described = round(textless * (held_out + distinct))
        return replace(plain, own=own, training=training, ranking=ranking, described=described, distinct=distinct)

    if not isinstance(options, TrainOptions):
        return costing(0)
    least_batch = int(options.batch_tokens or max(1024, length * room.hardware.team.size))
    asked = int(options.tokens or (options.steps or 0) * least_batch)
    if options.epochs:
        user, mixed = corpus.count(math.inf), min(share or OWN_SHARE, 0.9)
        own = min(_MOST_OWN, round(user * mixed / (1 - mixed))) or max(calibration, 32_000)
        fixed_own = own if fixed_own is None else fixed_own
        asked = round(options.epochs * easiest * (user + fixed_own))
    # Given a time alone, use it. Given nothing, stop where a model of this size has little left to gain.
    most = asked or (10**12 if options.max_time else max(16_000, parameters // 20, _TALKS * length * talks))
    training = min(most, int(max_time / plain.training_cost / pace.token)) if max_time else most
    while max_time and training > 4096 and costing(training).seconds > 0.93 * max_time:
        training = int(training * 0.97)
    budget = costing(training)
    if not asked:
        most = min(
            most,
            round(
                (_MOST_VIEWS if sees and not (options.no_augment or source.task.talks) else _MOST_PASSES)
                * easiest
                * (budget.distinct if costly else budget.own + corpus.count(training))
            ),
        )
    training = min(training, most)
    batch = least_batch if options.steps or options.batch_tokens else max(least_batch, _best_batch(training))
    return replace(budget, training=training, batch_tokens=batch, most=most)


def _fixed_own(options: JobOptions, source: Source, corpus: Corpus, room: Room) -> int | None:
    """The tokens that the model writes to learn from, unless they are to follow from the other amounts."""
    if options.own_tokens is not None or options.data_alone:
        return int(options.own_tokens or 0)
    if is_quick(options) and corpus.load(neurons := source.structure.part().size("mlp")) >= neurons:
        return 0
    # Fine-tuning has no teacher, and a model learns nothing from its own samples.
    return None if room.writes and (isinstance(options, PruneOptions | DistillOptions) or options.compensates) else 0


def _rounding(options: JobOptions, source: Source, room: Room) -> int:
    usual = _ROUNDING[room.hardware.is_cpu] // (4 if is_quick(options) else 1)
    asked = getattr(options, "calibration_tokens", None) if not getattr(options, "asks_for_shape", False) else None
    return int(asked or min(usual, 16 * source.structure.part().size("mlp")))


def stand_ins(source: Source, options: JobOptions) -> bool:
    """A model that is only quantized, and has no data, is measured on built-in samples."""
    return isinstance(options, QuantizeOptions) and not (options.data or source.task.generates or source.task.draws)


def _calibration(
    options: PruneOptions, source: Source, corpus: Corpus, room: Room, pace: Pace, max_time: float | None
) -> int:
    """In proportion to the neurons of one MLP, since the regressions have that many unknowns."""
    neurons, cpu = source.structure.part().size("mlp"), room.hardware.is_cpu
    each = _TOKENS_EACH[options.effort]
    if (
        cpu and isinstance(options, TrainOptions) and (source.task.talks or not source.task.sees)
    ):  # half as many where the model would have to write them
        each = min(each, _BEFORE_TRAINING // (1 + (corpus.load(most := _BEFORE_TRAINING * neurons) < most)))
    work = (_CPU_WORK if cpu else _GPU_WORK) * len(source.structure.family.towers)  # a token passes through one
    work *= _IMAGE_WORK if source.task.sees else 1
    if source.task.talks:  # only the language model's tokens count
        each *= len(talk := corpus.validation[0]) / talk.eye.text_length  # type: ignore[attr-defined]
    tokens = min(each * neurons, work / source.structure.count())
    if max_time:
        seconds = (CALIBRATE + POLISH) * pace.token + (pace.image and 3 * pace.image / len(corpus.validation[0]))
        tokens = min(tokens, _PRUNING_SHARE * max_time / (1 + len(options.sweep)) / seconds)
    elif room.writes and options.own_tokens is None:  # where data is short, the same time must also pay for writing
        affordable = (tokens * (CALIBRATE + OWN_SHARE * WRITE) + corpus.load(tokens) * WRITE) / (CALIBRATE + WRITE)
        tokens = min(tokens, affordable)
    least = _LEAST_IMAGES * len(corpus.validation[0]) if source.task.sees else 2048
    return max(least, 2 * neurons, round(tokens / 1000) * 1000)


def _decoding_steps(talks: Sequence[Any], hardware: Hardware) -> float:
    """For one such sample, on average. Each step is shared by all rows."""
    eye, codes = talks[0].eye, talks[0].eye.patches["vision"]
    drawn = sum(not talk.scene.images for talk in talks if talk.draws)
    answered = sum(len(eye.unanswered_chats(talk)) for talk in talks if not talk.draws)
    return (2 * drawn * codes + answered * LONGEST[hardware.is_cpu]) / rows_at_once(eye, hardware) / len(talks)


def _exam_steps(talks: Sequence[Any], options: DataOptions, hardware: Hardware) -> int:
    """For one model, with the samples that the report shows."""
    eye, rows = talks[0].eye, rows_at_once(talks[0].eye, hardware)
    drawing = (1 + math.ceil(2 * len(drawn_of(talks, options, hardware)) / rows)) * eye.patches["vision"]
    return drawing * bool(eye.draw_share) + (1 + math.ceil(len(questions(talks)) / rows)) * LONGEST[hardware.is_cpu]


def _is_real(shot: Any) -> bool:
    return bool(shot.scene.images or not shot.scene.captions)


def _glances(options: JobOptions, source: Source) -> int:
    """With those of the survey and the checks."""
    vision = source.structure.part(source.structure.family.towers[0])
    assert vision.tower.tokens
    patches = 1.4 * PATCHES_EACH[getattr(options, "effort", "fast")] * vision.size("mlp")
    return round(patches / vision.tower.tokens(source.structure.config))


def time_limit(options: TrainOptions, parameters: int) -> float | None:
    if options.max_time or options.tokens or options.steps or options.epochs:
        return float(options.max_time) if options.max_time else None
    return 60.0 * round(8 * max(1, parameters / 150e6) ** 0.5)


def _best_batch(tokens: int) -> int:
    """The best batch grows with the root of the length of training."""
    return 1024 * 2 ** min(5, max(0, round(math.log2(max(tokens, 1) / 250_000) / 2)))
