"""What a job is to do, as far as its options, configs and data settle that."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from paredown.checkpoint.pairs import in_vocabulary_of, plan_between
from paredown.checkpoint.source import Source, check_comparable
from paredown.commands.budgeting import VALIDATION_TOKENS, default_eval_tokens, is_quick, is_short, stand_ins
from paredown.commands.checks import check_data, check_training, learns_labels
from paredown.commands.inventing import built_in, placeholders
from paredown.commands.looking import remembers
from paredown.commands.pictures import (
    batch_size,
    check_metrics,
    check_same_inputs,
    encoder_for,
    reader,
    validated_tokens,
    with_defaults,
)
from paredown.commands.record import public_options
from paredown.commands.resources import fit_memory
from paredown.commands.syllabus import Syllabus, examiner, without_choices
from paredown.commands.talk_data import mix, readings
from paredown.commands.talks import choose_judge, talk_defaults, tiled
from paredown.commands.trimming import kept_tokens
from paredown.commands.work import Work
from paredown.data.corpus import divide
from paredown.data.reading import Reading, read
from paredown.data.writing import answerable
from paredown.deploy.quantizing import check_quantizable
from paredown.distillation.setup import Setup, choose_setup
from paredown.errors import ParedownError
from paredown.hardware import Hardware
from paredown.options import (
    GENERATOR_OPTIONS,
    CompressOptions,
    DistillOptions,
    FinetuneOptions,
    JobOptions,
    Options,
    PruneOptions,
    StudentOptions,
    TrainOptions,
    refuse,
)
from paredown.plan import Plan
from paredown.processes import ALONE
from paredown.pruning.shapes import Candidate, Shapes
from paredown.pruning.upop import Masks
from paredown.tasks.images import Eye
from paredown.tasks.talks import Listener

T = TypeVar("T", bound=Options)
_LOSS_OPTIONS = "soft_weight", "hard_weight", "hidden_weight", "attention_weight", "loss", "temperature"
_COUNTED_TOKENS = 5_000_000  # of the user's data, from which a vocabulary is chosen


@dataclass(frozen=True)
class Target:
    """One size to prune to, by a choice among `shapes` or else by `masks`."""

    options: PruneOptions = field(default_factory=PruneOptions)
    candidates: Sequence[Candidate] = ()
    cuts: bool = False  # anything besides the vocabulary
    shapes: Shapes | None = None
    masks: Masks | None = None


class Brief(Work):
    def __init__(self, command: str, source: Source, student: Source | None, options: JobOptions) -> None:
        if isinstance(options, FinetuneOptions) and options.new_head:
            from paredown.checkpoint.heads import with_new_head

            source = with_new_head(source, options)
        if isinstance(options, StudentOptions):
            refuse(options, ("method", *GENERATOR_OPTIONS), "is for an image classifier that has no --data")
        super().__init__(command, source, student, options)
        self.options = settled(_implied(options), source)
        self.record["options"] = public_options(settled(options, source))
        self.invents = source.classifies_images and isinstance(options, PruneOptions) and not options.data
        source, *students = tiled([source, *filter(None, [self.student])], options, self.hardware, self.record["notes"])
        self.source, self.student = source, (student := next(iter(students), None))
        self.remembers = False  # each image is looked at only once
        self.models = self._paired(student) if student else {"original": source}
        self.length = min(source.sample_length(options.seq_len), self.base.sample_length(options.seq_len))
        self.stand_ins = stand_ins(source, options)
        read = reader(self.base, options, self.invents or self.stand_ins)
        self._settle()
        if isinstance(self.options, TrainOptions):
            check_training(self.options, self.base, self.hardware, self.encoder.length)
        data, self.held_out = (
            list(map(read, options.data)),
            [read(name, held_out=True) for name in without_choices(options.eval_data, source)],
        )
        self._read_data([placeholders(source)] if self.invents else [built_in(source)] if self.stand_ins else data)
        self._size()
        time = "none" if is_quick(options) else "short" if is_short(options) else "enough"
        self.syllabus = Syllabus.of(self.base, options, self.hardware, self.room.writes, time)
        if self.stand_ins and options.compensates:
            self.record["notes"].append("Without --data, each weight was only rounded to its nearest value.")
        self.judge = choose_judge(self.encoder, options, self.record["notes"])
        self.plan: Plan | None = plan_between(student, source) if student else None

    @property
    def retokenizes(self) -> bool:  # type: ignore[override]
        return bool(self.tokens)

    def foreseen(self) -> Source:
        options, base, candidates = self.options, self.base, self.target.candidates
        if not candidates or (getattr(options, "uneven", False) and base.task.sees):  # no config holds those heads
            return base
        if base.task.talks:  # the largest of all its many shapes together would be the original's
            return base.foreseen(max(candidates, key=lambda candidate: candidate.parameters).shape)
        return base.foreseen({field: max(each.shape[field] for each in candidates) for field in candidates[0].shape})

    def _paired(self, student: Source) -> dict[str, Source]:
        """The models that the report starts with."""
        assert isinstance(self.options, DistillOptions)
        check_comparable([self.source, student])
        teacher = in_vocabulary_of(student, self.source)
        if student.task.sees:
            check_same_inputs(student, teacher or self.source)
        if teacher:
            if teacher is not self.source:
                self.record["notes"].append("The original was measured with the student's vocabulary.")
            self.source = teacher
            return {"original": teacher, "student": student}
        if self.options.needs_teacher:
            raise ParedownError(
                f"{student.name} and {self.source.name} have different tokenizers, so their predictions cannot be "
                "compared. Choose a teacher with the student's tokenizer, or train the student on text that this "
                "teacher writes: --soft-weight 0 --hard-weight 1."
            )
        self.record["notes"].append("The teacher has another tokenizer, so the figures start from the student.")
        return {"student": student}

    def _settle(self) -> None:
        self.encoder = encoder = encoder_for(self.base, self.length, self.options)
        self.writer = encoder if "original" in self.models else self.source.encoder(self.length)
        if isinstance(encoder, Eye):
            encoder.supervised, theirs = learns_labels(self.options), self.source.encoder(self.length)
            if isinstance(encoder, Listener):
                self.remembers = remembers(encoder, self.options, self.hardware, self.base.fresh)
                encoder.length -= encoder.image_patches * self.remembers
                self.options = replace(self.options, **talk_defaults(self.options, encoder, self.remembers))
            self.options = with_defaults(
                self.options, encoder, self.hardware, encoder.patches == getattr(theirs, "patches", None)
            )
        elif self.command == "finetune" and self.base.tokenizer.eos_token_id is not None:
            encoder.separator = [self.base.tokenizer.eos_token_id]

    def _read_data(self, data: list[Reading]) -> None:
        options, encoder, held_out = self.options, self.encoder, self.held_out
        if isinstance(encoder, Listener):
            data = readings(encoder, self.asked, data, held_out)
        validated = validated_tokens(encoder, self.hardware) if isinstance(encoder, Eye) else VALIDATION_TOKENS * 3 // 4
        amounts = encoder, default_eval_tokens(options, self.hardware), validated, options.seed
        self.corpus = divide(data, [] if self.invents else held_out, *amounts, examiner(encoder, options))
        if self.invents and held_out:  # real images must not even change which generated ones are learnt from
            real = divide([], held_out, *amounts)
            self.corpus.held_out, self.corpus.notes = real.held_out, real.notes
        check_metrics(self.corpus.held_out.values())
        prompts = (read(name, options.column, prompts=True) for name in getattr(options, "prompts", ()))
        self.prompts = answerable(prompts, self.writer, self.corpus)
        if isinstance(encoder, Listener):
            mix(self.corpus, encoder)

    def _size(self) -> None:
        """The shapes that may result, and how each stage fits into memory."""
        options, source = self.options, self.source
        self.sweep: list[Target] = []
        self.parameters, self.tokens, self.cuts, self.target = self.base.structure.count(), None, False, Target()
        if isinstance(options, PruneOptions) and source.sparsity and not options.sparsity:
            raise ParedownError(
                f"Pruning would fill in the zeros of {source.name}. Start from its original, or add --sparsity."
            )
        if isinstance(options, PruneOptions) and (options.asks_for_shape or not options.sparsity):
            self.corpus.load(_COUNTED_TOKENS if options.vocab_size else 0)
            self.tokens = kept_tokens(source, options, self.corpus.user)
            self.target, *self.sweep = (self._target(replace(options, keep=k)) for k in (options.keep, *options.sweep))
            self.parameters = max(candidate.parameters for candidate in self.target.candidates)
            if options.quantize and len(self.target.candidates) == 1:  # a shape that the user has spelt out
                check_quantizable(self.foreseen(), options.quantize)
            self.cuts = any(target.cuts for target in (self.target, *self.sweep))
        trains, has_data = isinstance(options, TrainOptions), bool(options.data and not options.asks_to_write)
        self.room = fit_memory(
            source, self.parameters, self.cuts or options.compensates, trains, has_data, self.hardware
        )
        check_data(options, source, self.corpus, self.room, self.invents or self.stand_ins)
        self.teacher = source if isinstance(options, DistillOptions) and options.needs_teacher else None
        self.setup = self._choose_setup(options) if isinstance(options, TrainOptions) else None
        self.search = self._searching(self.target.options) if self.target.masks else None

    def _target(self, options: PruneOptions) -> Target:
        structure, size = self.source.structure, self.source.dtype.itemsize
        if options.method == "upop":
            if not self.source.task.sees:
                raise ParedownError(f"--method upop is for models of images, and {self.source.name} reads none.")
            masks = Masks(structure, options, size)
            return Target(options, [Candidate(structure.shape, masks.parameters)], masks.removed > 0, masks=masks)
        if options.uneven and options.prefer == "speed" and self.source.task.sees:
            raise ParedownError("--prefer speed times stock shapes. Leave it out, or --uneven.")
        shapes = Shapes(structure, options, len(self.tokens or ()))
        candidates = shapes.candidates(size)
        whole = structure.count({structure.field("vocab"): len(self.tokens)} if self.tokens else {})
        return Target(options, candidates, all(candidate.parameters < whole for candidate in candidates), shapes)

    def _choose_setup(self, options: TrainOptions) -> Setup:
        if self.base.sparsity and options.lora:
            raise ParedownError(f"--lora would fill in the zeros of {self.base.name}. Leave it out.")
        options = replace(options, lora=0) if self.base.sparsity or getattr(options, "sparsity", None) else options
        shapes = [candidate.shape for candidate in self.target.candidates]
        return choose_setup(self.base, shapes, self.teacher, options, self.hardware, self.encoder.length, self.coupled)

    @property
    def coupled(self) -> bool:
        return isinstance(self.encoder, Eye) and self.encoder.supervised and self.encoder.task.couples

    @property
    def search_step(self) -> int:
        """The tokens of one step in each of UPop's searches together."""
        masks = self.target.masks
        return int(self.search[0].batch_tokens or 0) * len(masks.allocations) if self.search and masks else 0

    def _searching(self, options: PruneOptions) -> tuple[TrainOptions, Hardware, Setup]:
        """How UPop trains the original. The chief does that alone."""
        assert isinstance(self.encoder, Eye)
        hardware = replace(self.hardware, team=ALONE)
        tokens = batch_size(options, self.encoder, hardware) * self.encoder.length
        training = TrainOptions(seed=options.seed, batch_tokens=tokens, learning_rate=options.search_rate, lora=0)
        setup = choose_setup(self.source, [], None, training, hardware, self.encoder.length, self.coupled)
        return training, hardware, setup


def _implied(options: JobOptions) -> JobOptions:
    if not isinstance(options, PruneOptions) or options.method != "upop":
        return options
    if isinstance(options, CompressOptions) and options.retrain == "labels":
        refuse(options, _LOSS_OPTIONS, "needs --retrain teacher after upop")
        options = replace(options, soft_weight=0.0, hard_weight=1.0)
    return replace(options, uneven=True)


def settled(options: T, source: Source) -> T:
    """Models of text match no hidden states unless they are asked to."""
    unset = isinstance(options, DistillOptions) and options.hidden_weight is None and not source.task.sees
    return replace(options, **{"hidden_weight": 0.0}) if unset else options
