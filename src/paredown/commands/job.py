"""`compress`, `prune` and `distill`: one job, with pruning, distillation or both."""

import random
import time
from dataclasses import asdict
from typing import Any

from paredown.checkpoint.delivery import Delivery
from paredown.checkpoint.saving import save
from paredown.checkpoint.source import Result, Source
from paredown.commands.budget import VALIDATION_TOKENS, default_eval_tokens, make_budget
from paredown.commands.record import describe_model, new_record, publish, repeat_command
from paredown.commands.resources import fit_memory, measure_pace
from paredown.data.corpus import divide, skipped
from paredown.data.reading import read
from paredown.data.samples import Encoder, describe
from paredown.data.writing import write
from paredown.distillation.recovery import check_pair, recover
from paredown.errors import ParedownError, first_line
from paredown.evaluation.answers import sample_answers
from paredown.evaluation.quality import Exam
from paredown.hardware import choose_hardware
from paredown.options import DistillOptions, JobOptions, PruneOptions
from paredown.progress import Progress
from paredown.pruning.method import prune
from paredown.pruning.shapes import candidates
from paredown.report.card import model_card
from paredown.sizes import format_bytes, format_count, format_seconds
from paredown.tuning import strip_attention

_SAVING_SECONDS = 2e-8  # for each parameter, on a slow disk


class Job:
    """Creating one makes every check that needs no weights. `run` does the work."""

    def __init__(self, command: str, source: Source, student: Source | None, options: JobOptions) -> None:
        self.command, self.source, self.student, self.options = command, source, student, options
        self.base = student or source  # whose tokenizer and licence the output takes
        inputs = [source.location, self.base.location, *options.data, *options.eval_data]
        self.delivery = Delivery(options.output, options.overwrite, inputs)
        if isinstance(options, PruneOptions):
            self.candidates = candidates(source.structure, options, source.dtype.itemsize)
        if student:
            check_pair(student, source)
        self.parameters = student.structure.count() if student else max(c.parameters for c in self.candidates)
        trains = isinstance(options, DistillOptions)
        hardware = choose_hardware(options.device, options.dtype)
        self.hardware, self.memory = fit_memory(source, self.parameters, trains, hardware)
        if options.own_tokens == 0 and not options.data:
            raise ParedownError("--own-tokens 0 leaves nothing to learn from. Give --data, or leave it out.")
        length = min(source.sample_length(options.seq_len), self.base.sample_length(options.seq_len))
        if isinstance(options, DistillOptions) and int(options.batch_tokens or length) < length:
            raise ParedownError(
                f"--batch-tokens {options.batch_tokens} is less than one sample. Lower --seq-len {length}."
            )
        self.encoder = Encoder(self.base.tokenizer, length)
        characters = 6 * int(options.tokens or 0) if isinstance(options, DistillOptions) else 0
        self.corpus = divide(
            [read(name, options.column, characters) for name in options.data],
            [read(name, options.column, held_out=True) for name in options.eval_data],
            self.encoder,
            default_eval_tokens(options, hardware),
            VALIDATION_TOKENS * 3 // 4,
            options.seed,
        )
        self.progress = Progress(options.quiet)
        self.record = new_record(command, options, self.hardware)
        self.models: dict[str, Any] = {}  # each as stored, and as reloaded if this job made it

    def run(self) -> Result:
        options = self.options
        with self.delivery:
            disk = self.parameters * self.base.dtype.itemsize * (2 if self.command == "compress" else 1)
            self.delivery.check_room(disk)
            self.models = {"original": self.source.model} | ({"student": self.student.model} if self.student else {})
            self.started = time.monotonic()  # a slow download must not shorten training
            self.teacher = self.hardware.place(self.source.model)
            pace = measure_pace(self.teacher, self.source, self.hardware)
            self.budget = make_budget(options, self.source, self.corpus, self.hardware, pace, self.encoder.length)
            self._announce(disk)
            self._write()
            with strip_attention(self.teacher):
                if isinstance(options, PruneOptions):
                    self._prune(options)
                if isinstance(options, DistillOptions):
                    self._distil(options)
            self.record["models"] = [describe_model(name, model) for name, model in self.models.items()]
            try:
                self._evaluate()
            except Exception as error:  # the model is verified, and too costly to lose over a measurement
                self.record["notes"].append(f"Evaluation failed, so figures are missing: {first_line(error)}.")
            self._deliver()
        model = [*self.models.values()][-1]
        model.name_or_path = str(self.delivery.output or self.base.location)  # where its licence can still be found
        return Result(model, self.base.tokenizer, self.record, self.delivery.output)

    def _announce(self, disk: int) -> None:
        total, say = self.source.structure.count(), self.progress.say
        say(f"{self.command} {self.base.name} on {self.hardware}")
        bound = "" if self.student else "at most "
        say(f"  parameters  {format_count(total)} to {bound}{format_count(self.parameters)}")
        for stage, (tokens, seconds) in self.budget.stages.items():
            say(f"  {stage:<10}  {format_count(tokens)} tokens, about {format_seconds(seconds)}")
        say(f"  needs       about {format_bytes(self.memory)} of memory and {format_bytes(disk)} of disk")
        if self.budget.max_time:
            verdict = "but the least work needs more" if self.budget.seconds > self.budget.max_time else "--max-time"
            say(f"  time limit  {format_seconds(self.budget.max_time)} ({verdict})")

    def _write(self) -> None:
        if (budget := self.budget).written:
            with self.progress.stage("Writing data", budget.written) as advance:
                own = write(self.teacher, self.encoder, budget.written, self.hardware, self.options.seed, advance)
            self.corpus.add_own(own, budget.own_held_out, budget.own_validation, learn=budget.own > 0)

    def _prune(self, options: PruneOptions) -> None:
        samples = self.corpus.calibration(self.budget.calibration, random.Random(options.seed))
        model, plan = prune(
            self.source, self.teacher, self.candidates, samples, self.hardware, options.seed, self.progress
        )
        self.record["plan"] = plan.to_json()
        self.record["data"]["calibration"] = describe(samples)
        final = not isinstance(options, DistillOptions)
        folder = self.delivery.staging if final else self.delivery.work / "pruned"
        self.models["pruned"] = save(model, self.source, folder)
        self.delivery.finished.append(folder)

    def _distil(self, options: DistillOptions) -> None:
        budget, self.record["data"]["validation"] = self.budget, describe(self.corpus.validation)
        closing = budget.stages["evaluate"][1] + self.parameters * _SAVING_SECONDS
        with self.progress.stage("Distilling", 1.0) as advance:
            model, training = recover(
                [*self.models.values()][-1],
                self.teacher,
                self.base,
                self.corpus,
                options,
                self.hardware,
                steps=budget.most_steps,
                batch_tokens=budget.batch_tokens,
                deadline=self.started + budget.max_time - closing if budget.max_time else None,
                advance=advance,
            )
        self.record["training"] = asdict(training)
        self.record["notes"] += training.notes()
        if training.tokens < budget.training / 3 and not training.history.stopped:
            self.record["notes"].append(f"Time allowed only {training.tokens} tokens of training. Raise --max-time.")
        self.models["recovered"] = save(model, self.base, self.delivery.staging)
        self.delivery.finished.append(self.delivery.staging)

    def _evaluate(self) -> None:
        exam = Exam(self.corpus.held_out, self.source.task, self.base.tokenizer, self.hardware)
        self.record["protocol"] |= {"seq_len": self.encoder.length, "held_out": exam.describe()}
        limit = min(self.budget.answer_tokens, self.encoder.length)
        with self.progress.stage("Evaluating", exam.tokens * len(self.models)) as advance:
            for entry, (name, stored) in zip(self.record["models"], self.models.items(), strict=True):
                model = self.teacher if name == "original" else self.hardware.place(stored)
                entry |= exam.score(model, advance)
                entry["answers"] = sample_answers(model, self.encoder, limit)

    def _deliver(self) -> None:
        record, budget = self.record, self.budget
        record["source"] = {"name": self.source.name} | ({"student": self.student.name} if self.student else {})
        record["data"] |= {"user": describe(self.corpus.user), "own": describe(self.corpus.own)}
        record["notes"] += self.corpus.notes + skipped(self.encoder)
        record["seconds"] = self.progress.seconds | {"total": time.monotonic() - self.started}
        # Whatever the clock or the hardware decided is spelt out, so that the command repeats this very run.
        settled: dict[str, Any] = {"own_tokens": budget.own, "dtype": record["protocol"]["dtype"]}
        if budget.calibration:
            settled["calibration_tokens"] = budget.calibration
        if training := record.get("training"):
            settled |= dict.fromkeys(("tokens", "epochs", "max_time"))
            settled |= {"steps": training["history"]["steps"], "batch_tokens": budget.batch_tokens}
        models = [self.student.name, "--teacher", self.source.name] if self.student else [self.source.name]
        record["repeat"] = repeat_command(self.command, models, self.options, settled)
        card = model_card(record, self.base.folder)
        (self.delivery.staging / "README.md").write_text(card, encoding="utf-8")
        publish(record, self.delivery)
