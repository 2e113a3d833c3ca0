"""What a job is to do, as far as its options, configs and data settle that."""

from dataclasses import replace

from paredown.checkpoint.delivery import Delivery
from paredown.checkpoint.pairs import in_vocabulary_of, plan_between
from paredown.checkpoint.source import Source, check_comparable
from paredown.commands.budget import VALIDATION_TOKENS, default_eval_tokens
from paredown.commands.checks import check_data, check_training
from paredown.commands.record import new_record
from paredown.commands.resources import fit_memory
from paredown.commands.trimming import kept_tokens
from paredown.data.corpus import divide
from paredown.data.reading import read
from paredown.data.writing import answerable
from paredown.distillation.setup import Setup, choose_setup
from paredown.errors import ParedownError
from paredown.hardware import choose_hardware
from paredown.options import DistillOptions, JobOptions, PruneOptions, TrainOptions
from paredown.plan import Plan
from paredown.processes import join_team
from paredown.progress import Progress
from paredown.pruning.shapes import Shapes
from paredown.sizes import parse_bytes

_COUNTED_TOKENS = 5_000_000  # of the user's data, from which a vocabulary is chosen


class Brief:
    """Creating one makes every check that needs no weights.

    `source` is the original, which is pruned, or teaches the `student`, or is fine-tuned.
    """

    def __init__(self, command: str, source: Source, student: Source | None, options: JobOptions) -> None:
        self.command, self.source, self.student, self.options = command, source, student, options
        self.base = student or source  # whose tokenizer and licence the output takes
        self.team = join_team()
        inputs = [source.location, self.base.location, *options.sources]
        self.delivery = Delivery(options.output, options.overwrite, inputs, self.team)
        hardware = choose_hardware(options.device, options.dtype, self.team)
        limits = [parse_bytes(options.max_memory, "--max-memory")] if options.max_memory else []
        most_memory = min(limits + self.team.gather(hardware.memory()))  # all must choose the same setup
        self.hardware = replace(hardware, context=min(source.context, self.base.context), most_memory=most_memory)
        self.progress = Progress(options.quiet or not self.team.is_chief)
        self.record = new_record(command, options, self.hardware)
        self.models = self._paired(student) if student else {"original": source}
        length = min(source.sample_length(options.seq_len), self.base.sample_length(options.seq_len))
        if isinstance(options, TrainOptions):
            check_training(options, self.base, self.hardware, length)
        self._read(length)
        self._size()
        self.plan: Plan | None = plan_between(student, source) if student else None

    def _paired(self, student: Source) -> dict[str, Source]:
        """The models that the report starts with."""
        assert isinstance(self.options, DistillOptions)
        check_comparable([self.source, student])
        if teacher := in_vocabulary_of(student, self.source):
            if teacher is not self.source:
                self.record["notes"].append("The original was measured with the student's smaller vocabulary.")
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

    def _read(self, length: int) -> None:
        options, tokenizer = self.options, self.base.tokenizer
        self.encoder = self.base.encoder(length)
        self.writer = self.encoder if "original" in self.models else self.source.encoder(length)
        if self.command == "finetune" and tokenizer.eos_token_id is not None:
            self.encoder.separator = [tokenizer.eos_token_id]
        self.corpus = divide(
            [read(name, options.column) for name in options.data],
            [read(name, options.column, held_out=True) for name in options.eval_data],
            self.encoder,
            default_eval_tokens(options, self.hardware),
            VALIDATION_TOKENS * 3 // 4,
            options.seed,
        )
        readings = (read(name, options.column, prompts=True) for name in getattr(options, "prompts", ()))
        self.prompts = answerable(readings, self.writer, self.corpus)

    def _size(self) -> None:
        """The shapes that may result, and how each stage fits into memory."""
        options, source = self.options, self.source
        self.parameters, self.tokens, self.cuts, self.candidates = self.base.structure.count(), None, False, []
        if isinstance(options, PruneOptions):
            self.corpus.load(_COUNTED_TOKENS if options.vocab_size else 0)
            self.tokens = kept_tokens(source, options, self.corpus.user)
            self.shapes = Shapes(source.structure, options, len(self.tokens or ()))
            self.candidates = self.shapes.candidates(source.dtype.itemsize)
            self.parameters = max(candidate.parameters for candidate in self.candidates)
            whole = source.structure.count({"vocab_size": len(self.tokens)} if self.tokens else {})
            self.cuts = all(candidate.parameters < whole for candidate in self.candidates)  # besides the vocabulary
        trains, has_data = isinstance(options, TrainOptions), bool(options.data and not options.asks_to_write)
        self.room = fit_memory(source, self.parameters, self.cuts, trains, has_data, self.hardware)
        check_data(options, source, self.corpus, self.room)
        self.teacher = source if isinstance(options, DistillOptions) and options.needs_teacher else None
        self.setup = self._choose_setup(options) if isinstance(options, TrainOptions) else None

    def _choose_setup(self, options: TrainOptions) -> Setup:
        shapes = [candidate.shape for candidate in self.candidates]
        return choose_setup(self.base, shapes, self.teacher, options, self.hardware, self.encoder.length)
