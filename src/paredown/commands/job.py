"""`compress`, `prune`, `distill` and `finetune`: one job, with pruning, training or both."""

import random
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy

from paredown.checkpoint.delivery import Delivery
from paredown.checkpoint.saving import Saved, Writer
from paredown.checkpoint.source import Result, Source
from paredown.commands.announcement import Needs, announcement
from paredown.commands.budget import VALIDATION_TOKENS, default_eval_tokens, is_quick, make_budget
from paredown.commands.record import describe_model, new_record, publish, repeat_command
from paredown.commands.resources import fit_memory, measure_pace, no_data
from paredown.commands.trimming import kept_tokens, trim
from paredown.data.corpus import Corpus, divide, skipped
from paredown.data.reading import read
from paredown.data.samples import describe
from paredown.data.writing import write
from paredown.distillation.recovery import check_pair, recover
from paredown.errors import ParedownError, first_line
from paredown.evaluation.answers import sample_answers
from paredown.evaluation.quality import OTHER_TOKENIZER, Exam, retokenized
from paredown.hardware import choose_hardware
from paredown.options import DistillOptions, JobOptions, PruneOptions, TrainOptions
from paredown.plan import Plan
from paredown.progress import Progress
from paredown.pruning.method import Pruning
from paredown.pruning.shapes import Shapes
from paredown.report.card import model_card
from paredown.shelf import Shelf
from paredown.sizes import parse_bytes
from paredown.tuning import strip_attention

_SAVING_SECONDS = 2e-8  # for each parameter, on a slow disk
_COUNTED_TOKENS = 5_000_000  # of the user's data, from which a vocabulary is chosen
_PAGED_SHARD = 5e7  # bytes


class Job:
    """Creating one makes every check that needs no weights. `run` does the work."""

    def __init__(self, command: str, source: Source, student: Source | None, options: JobOptions) -> None:
        self.command, self.source, self.student, self.options = command, source, student, options
        self.base = student or source  # whose tokenizer and licence the output takes
        inputs = [source.location, self.base.location, *options.data, *options.eval_data]
        self.delivery = Delivery(options.output, options.overwrite, inputs)
        if student:
            check_pair(student, source)
        length = min(source.sample_length(options.seq_len), self.base.sample_length(options.seq_len))
        if isinstance(options, TrainOptions) and int(options.batch_tokens or length) < length:
            raise ParedownError(
                f"--batch-tokens {options.batch_tokens} is less than one sample. Lower --seq-len {length}."
            )
        self.hardware = replace(
            choose_hardware(options.device, options.dtype), context=min(source.context, self.base.context)
        )
        self.encoder = self.base.encoder(length)
        self.corpus = self._divide()
        self.parameters, self.tokens, self.cuts = self.base.structure.count(), None, False
        if isinstance(options, PruneOptions):
            self.corpus.load(_COUNTED_TOKENS if options.vocab_size else 0)
            self.tokens = kept_tokens(source, options, self.corpus.user)
            self.shapes = Shapes(source.structure, options, len(self.tokens or ()))
            self.candidates = self.shapes.candidates(source.dtype.itemsize)
            self.parameters = max(candidate.parameters for candidate in self.candidates)
            whole = source.structure.count({"vocab_size": len(self.tokens)} if self.tokens else {})
            self.cuts = all(candidate.parameters < whole for candidate in self.candidates)  # besides the vocabulary
            if options.max_memory:
                self.hardware = replace(self.hardware, most_memory=parse_bytes(options.max_memory, "--max-memory"))
        trains, has_data = isinstance(options, TrainOptions), bool(options.data and not options.own_tokens)
        self.room = fit_memory(source, self.parameters, trains, has_data, self.hardware)
        self.hardware = self.room.hardware
        if not self.room.writes and (options.own_tokens or not options.data):
            raise no_data(source)
        self._check_data()
        self.progress = Progress(options.quiet)
        self.record = new_record(command, options, self.hardware)
        self.models = {"original": source} | ({"student": student} if student else {})
        self.settled: dict[str, Any] = {}  # whatever the clock or the hardware decided, to repeat this very run

    def run(self, complete: Callable[[dict[str, Any]], None] | None = None) -> Result:
        """`complete` may add to the record before it is written."""
        options = self.options
        with self.delivery, ExitStack() as stack:
            self.source.read([])  # downloads and checks the weights
            self.base.read([])
            self.started = time.monotonic()  # a slow download must not shorten training
            self.teacher = stack.enter_context(self.source.placed(self.hardware, self.room.whole))
            pace = measure_pace(self.teacher, self.source, self.room, rough=is_quick(options))
            self.budget = make_budget(
                options, self.source, self.corpus, self.room, pace, self.encoder.length, self.cuts
            )
            needs = Needs.of(self.base, options, self.parameters, self.room, self.budget)
            self.delivery.check_room(needs.disk)
            self.progress.say(f"{self.command} {self.base.name} on {self.hardware}")
            self.progress.say(announcement(self.source, options, self.parameters, self.room, self.budget, needs))
            self._write()
            with strip_attention(self.teacher):
                if isinstance(options, PruneOptions):
                    self._prune(options)
                if isinstance(options, TrainOptions):
                    self._train(options)
            if self.tokens:
                self._keep("trimmed", trim(self.saved.source, self.tokens, self._writer("trimmed", last=True)))
                self.record["notes"] += [OTHER_TOKENIZER] * self.source.task.generates
            self.record["models"] = [describe_model(name, model) for name, model in self.models.items()]
            try:
                self._evaluate()
            except Exception as error:  # the model is verified, and too costly to lose over a measurement
                self.record["notes"].append(f"Evaluation failed, so figures are missing: {first_line(error)}.")
            tokenizer = self.saved.source.tokenizer if self.tokens else self.base.tokenizer
            self._deliver(complete)
        # Where its licence can still be found.
        self.saved.model.name_or_path = str(self.delivery.output or self.base.location)
        return Result(self.saved.model, tokenizer, self.record, self.delivery.output)

    def _divide(self) -> Corpus:
        options = self.options
        characters = 6 * int(options.tokens or 0) if isinstance(options, TrainOptions) else 0
        return divide(
            [read(name, options.column, characters) for name in options.data],
            [read(name, options.column, held_out=True) for name in options.eval_data],
            self.encoder,
            default_eval_tokens(options, self.hardware),
            VALIDATION_TOKENS * 3 // 4,
            options.seed,
        )

    def _check_data(self) -> None:
        options, corpus = self.options, self.corpus
        if self.command == "finetune" and not options.data:
            raise ParedownError("finetune needs something to learn from. Give --data, or use distill with a teacher.")
        if options.own_tokens == 0 and not options.data:
            raise ParedownError("--own-tokens 0 leaves nothing to learn from. Give --data, or leave it out.")
        if not self.room.writes and not (corpus.held_out and (corpus.validation or self.command == "prune")):
            raise ParedownError("The data is too small to hold a part out. Give more --data.")
        labelled = self.source.task.generates or any(sample.label >= 0 for sample in corpus.validation)
        if self.command == "finetune" and not labelled:
            raise ParedownError("The data has no labels. Add a column named label, or use distill with a teacher.")

    def _write(self) -> None:
        if (budget := self.budget).written:
            with self.progress.stage("Writing data", budget.written) as advance:
                own = write(self.teacher, self.encoder, budget.written, budget.writing_rows, self.options.seed, advance)
            self.corpus.add_own(own, budget.own_held_out, budget.own_validation, learn=budget.own > 0)

    def _prune(self, options: PruneOptions) -> None:
        structure, writer = (
            self.source.structure,
            self._writer("pruned", last=self.command == "prune" and not self.tokens),
        )
        plan = Plan({structure.tower.name: list(range(structure.depth(structure.tower)))})
        if self.cuts:
            plan = self._cut(options, writer)
        else:
            for group in structure.groups():
                writer.add(self.source.read(group))
        self._keep("pruned", writer.finish(plan.config(structure), self.source))
        self.record["plan"] = (plan | Plan(indices={"vocab": self.tokens} if self.tokens else {})).to_json()
        for dim, file in self.record["plan"]["bases"].items():
            numpy.save(self.delivery.staging / file, plan.bases[dim].numpy())
        if options.prefer == "speed" and not options.uneven:
            shape = self.saved.source.structure.shape
            self.settled |= {field: shape[field] for field in self.shapes.given if field in shape} | {
                "prefer": "quality"
            }

    def _cut(self, options: PruneOptions, writer: Writer) -> Plan:
        # With no text of the model's own, random tokens keep alive the neurons that the data never excites.
        noisy = self.source.task.generates and options.own_tokens is None and not self.budget.own
        vocabulary = min(len(self.source.tokenizer), self.source.structure.size("vocab")) if noisy else 0
        samples = self.corpus.calibration(self.budget.calibration, random.Random(options.seed), vocabulary)
        with closing(Shelf(self.room.shelf, self.delivery.work, self.room.device_shelf)) as shelf:
            pruning = Pruning(self.source, self.teacher, options, self.hardware, shelf, self.progress)
            plan = pruning.run(self.shapes, self.candidates, samples, writer.add)
        self.record["trials"], self.record["data"]["calibration"] = pruning.trials, describe(samples)
        self.settled["calibration_tokens"] = self.budget.calibration
        return plan

    def _train(self, options: TrainOptions) -> None:
        budget, self.record["data"]["validation"] = self.budget, describe(self.corpus.validation)
        student = [*self.models.values()][-1]
        ending = budget.stages["evaluate"][1] + self.parameters * _SAVING_SECONDS
        with self.progress.stage("Distilling" if isinstance(options, DistillOptions) else "Training", 1.0) as advance:
            tensors, training = recover(
                student,
                self.teacher,
                self.corpus,
                options,
                self.hardware,
                steps=budget.most_steps,
                batch_tokens=budget.batch_tokens,
                deadline=self.started + budget.max_time - ending if budget.max_time else None,
                advance=advance,
            )
        self.record["training"] = asdict(training)
        self.record["notes"] += training.notes()
        if training.tokens < budget.training / 3 and not training.history.stopped:
            self.record["notes"].append(f"Time allowed only {training.tokens} tokens of training. Raise --max-time.")
        writer = self._writer("recovered", last=not self.tokens)
        for name, tensor in tensors.items():
            writer.add({name: tensor})
        self._keep("recovered", writer.finish(student.structure.config, self.base))
        self.settled |= dict.fromkeys(("tokens", "epochs", "max_time"))
        self.settled |= {"steps": training.history.steps, "batch_tokens": budget.batch_tokens}

    def _writer(self, stage: str, last: bool) -> Writer:
        folder = self.delivery.staging if last else self.delivery.work / stage
        return Writer(folder) if self.room.whole else Writer(folder, _PAGED_SHARD)

    def _keep(self, stage: str, saved: Saved) -> None:
        self.saved, self.models[stage] = saved, saved.source
        self.delivery.finished.append(Path(saved.source.location))

    def _evaluate(self) -> None:
        held_out, task, tokenizer = self.corpus.held_out, self.source.task, self.base.tokenizer
        exam = Exam(held_out, task, tokenizer, self.hardware)
        self.record["protocol"] |= {"seq_len": self.encoder.length, "held_out": exam.describe()}
        limit = min(self.budget.answer_tokens, self.encoder.length)
        with self.progress.stage("Evaluating", exam.tokens * len(self.models)) as advance:
            for entry, (name, source) in zip(self.record["models"], self.models.items(), strict=True):
                encoder = self.encoder
                if name == "trimmed":
                    encoder = source.encoder(self.encoder.length)
                    exam = Exam(
                        retokenized(held_out, tokenizer, source.encoder(source.context)),
                        task,
                        source.tokenizer,
                        self.hardware,
                    )
                own = nullcontext(self.teacher) if name == "original" else source.placed(self.hardware, self.room.whole)
                with own as model:
                    entry |= exam.score(model, advance)
                    if self.room.writes and not is_quick(self.options):
                        entry["answers"] = sample_answers(model, encoder, limit)

    def _deliver(self, complete: Callable[[dict[str, Any]], None] | None) -> None:
        record, budget = self.record, self.budget
        record["source"] = {"name": self.source.name} | ({"student": self.student.name} if self.student else {})
        record["data"] |= {"user": describe(self.corpus.user), "own": describe(self.corpus.own)}
        record["notes"] += self.corpus.notes + skipped(self.encoder)
        record["seconds"] = self.progress.seconds | {"total": time.monotonic() - self.started}
        settled = (
            self.settled | {"dtype": record["protocol"]["dtype"]} | ({"own_tokens": budget.own} if budget.own else {})
        )
        models = [self.student.name, "--teacher", self.source.name] if self.student else [self.source.name]
        record["repeat"] = repeat_command(self.command, models, self.options, settled)
        if complete:
            complete(record)
        card = model_card(record, self.base.folder)
        (self.delivery.staging / "README.md").write_text(card, encoding="utf-8")
        publish(record, self.delivery)
