"""What all commands that make a model share: stages that a resumed run skips, and the delivery of the last one."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from paredown.checkpoint.delivery import Delivery
from paredown.checkpoint.saving import Saved
from paredown.checkpoint.source import Result, Source, unwrapped
from paredown.checkpoint.students import following
from paredown.commands.export import check_export, export_to
from paredown.commands.journal import Journal, deciding, journal_of, reminder
from paredown.commands.record import new_record, publish, repeat_command
from paredown.deploy.hub import check_repository, push
from paredown.deploy.quantizing import check_quantizable
from paredown.errors import ParedownError, first_line, shareable
from paredown.hardware import choose_hardware
from paredown.options import JobOptions, TrainOptions, given
from paredown.processes import join_team
from paredown.progress import Progress
from paredown.report.card import model_card
from paredown.sizes import parse_bytes


class Work:
    """Creating one makes every check that needs no weights, and `run` does the work.

    `source` is the original, which is pruned, or teaches the `student`, or is fine-tuned.
    """

    retokenizes = False  # the result has a tokenizer of its own

    def __init__(self, command: str, source: Source, student: Source | None, options: JobOptions) -> None:
        self.command, self.source, self.student, self.team = command, source, student, join_team()
        self.asked = self.options = options  # as given, and with all defaults
        inputs = [*source.paths, *self.base.paths, *options.inputs]
        self.delivery = Delivery(options.output, options.overwrite, inputs, self.team)
        hardware = choose_hardware(options.device, options.dtype, self.team)
        limits = [parse_bytes(options.max_memory, "--max-memory")] if options.max_memory else []
        most_memory = min(limits + self.team.gather(hardware.memory()))  # all must choose the same setup
        self.hardware = replace(hardware, context=min(source.context, self.base.context), most_memory=most_memory)
        self.progress = Progress(options.quiet or not self.team.is_chief)
        self.record = new_record(command, options, self.hardware)
        if student and student.classifies_images and source.classifies_images:
            self.student = following(student, source, options.seed, self.record["notes"])
        for model in filter(None, (source, student)):
            model.refuse_if_quantized()
        if options.quantization:
            check_quantizable(self.base, options.quantization)
        if options.export:
            check_export(self.base, options.export, options.gguf_type)
        if (kept := given(options, ("export", "push_to_hub"))) and not options.output:
            raise ParedownError(f"{kept[0]}= needs a folder that is kept. Give output= too.")
        if options.push_to_hub and self.team.is_chief:
            check_repository(options)
        self.models: dict[str, Source] = {}  # of the report, by stage
        self.settled: dict[str, Any] = {}  # whatever the clock or the hardware decided, to repeat this very run
        self.journal, self.stack, self.lasting = Journal(), ExitStack(), ExitStack()  # before training, and through it

    @property
    def base(self) -> Source:
        """Whose tokenizer and licence the output takes."""
        return self.student or self.source

    def foreseen(self) -> Source:
        """Like the result, with the largest sizes that it can have, for the checks of a recipe's next step."""
        return self.base

    def run(self, complete: Callable[[dict[str, Any]], None] | None = None) -> Result:
        """`complete` may add to the record before it is written."""
        with self.delivery:
            self.source.read([])  # downloads and checks the weights
            self.base.read([])
            if self.team.is_chief and isinstance(self.options, TrainOptions):
                self.journal = journal_of(self.delivery, self._identity(), self.options.resume)
            self.progress.say(reminder(self.delivery))
            try:
                self.started = time.monotonic()  # a slow download must not shorten training
                with self.lasting, self.stack:
                    self._make()
                if self.team.is_chief:
                    self._report()
                    self._export()
                    self._publish(complete)
            except BaseException as error:
                self._leave_resumable(error)
                raise
        if self.options.push_to_hub and self.delivery.output and self.team.is_chief:
            push(self.delivery.output, self.options)
        self.record = self.team.share(self.record)
        if not self.team.is_chief:
            self.saved = Saved.open(self.delivery.output)
        reader, output = self.saved.source if self.retokenizes else self.base, self.delivery.output
        self.saved.model.name_or_path = str(output or self.base.location)  # where its licence can still be found
        processor = None if self.source.guessed_pixels else reader.processor
        return Result(unwrapped(self.saved.model), reader.tokenizer, self.record, output, processor)

    def _make(self) -> None:
        raise NotImplementedError

    def _report(self) -> None:
        """Add the models and their figures to the record."""
        raise NotImplementedError

    def _known_data(self) -> list[Any]:
        """By which a resumed run knows that its data is the same."""
        raise NotImplementedError

    def _identity(self) -> dict[str, Any]:
        models = {"the model": self.base.fingerprint, "the teacher": self.student and self.source.fingerprint}
        work = {"kind": "job", "the command": self.command, **deciding(self.options)}
        return work | models | {"the data": self._known_data()}

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """A stage's result. If an earlier run has finished it, so is what it added to the record, and its time."""

        def computed() -> dict[str, Any]:
            result, spent = compute(), time.monotonic() - self.started
            state = {"record": self.record, "settled": self.settled, "seconds": self.progress.seconds, "spent": spent}
            return state | {"result": result}

        earlier, stored = self.journal.has(name), self.journal.once(name, computed)
        if earlier:
            self.record, self.settled, self.progress.seconds = stored["record"], stored["settled"], stored["seconds"]
            self.started = time.monotonic() - stored["spent"]
        return stored["result"]

    def _keep(self, stage: str, last: bool, make: Callable[[Path], Saved]) -> None:
        """Save a stage's model, unless an earlier run has. The last one goes where it will be delivered from."""
        folder, made = self.delivery.staging if last else self.delivery.work / stage, list[Saved]()

        def compute() -> None:
            shutil.rmtree(folder, ignore_errors=True)  # what a killed run has left half written
            made.append(make(folder))

        if not (folder / "config.json").exists():  # it has been delivered, or deleted
            self.journal.forget(stage)
        self.once(stage, compute)
        self.saved = made[0] if made else Saved.open(folder, self.base)
        self.models[stage] = self.saved.source
        self.delivery.finished.append(folder)

    def _saves(self, needed: int) -> bool:
        """Whether training writes checkpoints, which it does if they would be kept and the disk has so many bytes."""
        room = needed < self.delivery.free()  # a team must agree on it, but a run alone may since have gained some
        saves = bool(self.delivery.output) and (
            self.journal.once("saves", lambda: room) or (room and self.team.size == 1)
        )
        if self.delivery.output and not saves and getattr(self.options, "save_every", 0) != 0:
            self.progress.say("  The disk has no room for checkpoints, so an interrupted training starts over.")
        return saves

    def _settle_time(self, steps: int, warm_up: int) -> None:
        """What a time limit has come to."""
        self.settled |= dict.fromkeys(("tokens", "epochs", "max_time")) | {"steps": steps, "warmup_steps": warm_up}

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the model is verified, and too costly to lose over a measurement
            self.record["notes"].append(f"Evaluation failed, so figures are missing: {shareable(error)}.")
            self.progress.say(f"Evaluation failed: {first_line(error)}.")

    def _export(self) -> None:
        if not (to := self.options.export):
            return
        folder, model = self.delivery.staging / to, [m for m in self.models.values() if not m.quantization][-1]
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            found = export_to(
                folder, "model", model, to, self.options.gguf_type, self.hardware, self.progress, self.base.name
            )
        except Exception as error:  # as for a measurement
            shutil.rmtree(folder)
            self.record["failure"] = f"The model was saved, but its export to {to} failed: {shareable(error)}."
            self.progress.say(f"The export failed: {first_line(error)}.")
        else:
            self.record["notes"] += found.pop("notes")
            self.record["export"] = found

    def _publish(self, complete: Callable[[dict[str, Any]], None] | None) -> None:
        record, seconds = self.record, self.progress.seconds
        pretrained = self.student and not self.student.fresh
        record["source"] = {"name": self.source.name} | ({"student": self.base.name} if pretrained else {})
        record["seconds"] = seconds | {"total": max(time.monotonic() - self.started, sum(seconds.values()))}
        names = [self.student.name, "--teacher", self.source.name] if self.student else [self.source.name]
        settled = self.settled | {"dtype": record["protocol"]["dtype"]}
        record["repeat"] = repeat_command(self.command, names, self.asked, settled)
        if complete:
            complete(record)
        (self.delivery.staging / "README.md").write_text(model_card(record, self.base.folder), encoding="utf-8")
        publish(record, self.delivery)

    def _leave_resumable(self, error: BaseException) -> None:
        folder, finished = self.journal.folder, self.delivery.finished
        if not (folder and self.delivery.output and self.team.is_chief):
            return
        if finished or self.journal.has("written") or any(folder.glob("**/step-*/*.json")):
            finished.insert(0, folder)
            error.add_note("To go on, run the same command with --resume.")
