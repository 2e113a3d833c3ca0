"""`compress`, `prune`, `distill` and `finetune`: one job, with pruning, training or both."""

import gc
import itertools
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

from paredown.checkpoint.pairs import read_plan, write_bases
from paredown.checkpoint.saving import Saved, Writer
from paredown.checkpoint.source import Source
from paredown.commands.announcement import Needs, announcement
from paredown.commands.brief import Brief, Target
from paredown.commands.budget import Budget
from paredown.commands.budgeting import default_eval_tokens, is_quick, make_budget
from paredown.commands.cutting import CuttingStage
from paredown.commands.inventing import invent
from paredown.commands.journal import FOLDER, Journal
from paredown.commands.looking import look, sights
from paredown.commands.measuring import Measuring
from paredown.commands.own_text import add_own, write_own
from paredown.commands.pictures import unwritten
from paredown.commands.record import describe_model, further_command
from paredown.commands.resources import Pace, measure_pace
from paredown.commands.rounding import UNPACKED, RoundingStage
from paredown.commands.talks import check_same_images
from paredown.commands.training import TrainingStage
from paredown.commands.trimming import trim
from paredown.data.samples import describe, digest
from paredown.distillation.recovery import Recovery
from paredown.distillation.setup import Setup
from paredown.evaluation.quality import OTHER_TOKENIZER
from paredown.options import PruneOptions, TrainOptions
from paredown.plan import Plan
from paredown.progress import Advance, unwatched
from paredown.tasks.images import Eye
from paredown.tasks.sight import Sight
from paredown.tasks.talks import Listener
from paredown.tuning import strip_attention

_SAVING_SECONDS = 3e-8  # to load and save each parameter, on a slow disk
_WRITTEN_TOGETHER = 1000  # samples, which an interruption loses at most
_SHARD, _PAGED_SHARD = 5e9, 5e7  # bytes


class Job(Brief):
    """Does the work of a brief."""

    def _make(self) -> None:
        """The chief goes ahead as far as training. The others then follow it, by its journal."""
        options = self.options
        if not self.team.is_chief:
            if not isinstance(options, TrainOptions):
                return
            self.delivery.follow()
            self.journal = Journal(self.delivery.work / FOLDER)
        if self.invents:
            self._read_data([invent(self)])
            self._size()
        if isinstance(self.encoder, Listener):
            self._open_eyes(self.encoder)
        self._budget()
        if self.budget.written:
            add_own(self.corpus, self.once("written", self._write), self.budget, options.seed)
        if isinstance(self.encoder, Eye):
            self._complete(self.encoder)
        if isinstance(options, PruneOptions) and options.asks_for_shape:
            for number, target in enumerate(self.sweep):
                self._write_stage(f"sweep-{number}", partial(self._prune, target))
            self._write_stage("pruned", partial(self._prune, self.target))
            self.plan = read_plan(self.record["plan"], self.delivery.work)
        self._make_room()
        if isinstance(options, PruneOptions) and options.sparsity:
            self._write_stage("sparse", partial(self._rounding().sparsify, options.sparsity))
        if isinstance(options, TrainOptions):
            self._train(options)
            gc.collect()  # the student's blocks are in reference cycles, and fill the device

    def _open_eyes(self, eye: Listener) -> None:
        if self.student and eye.draw_share:
            check_same_images(self.student, self.source)
        if self.remembers:
            self.new_sight = self.lasting.enter_context(sights(self.delivery.work, self.hardware))
            eye.sight = self.new_sight()

    @cached_property
    def original(self) -> Any:
        """On the device, for the stages before training."""
        return self.stack.enter_context(self.source.placed(self.room.hardware, self.room.whole))

    def _known_data(self) -> list[Any]:
        data = [self.corpus.fingerprint, [*map(describe, self.corpus.held_out.values())], digest(self.prompts).hex()]
        if isinstance(self.encoder, Listener):
            data.append(digest(self.encoder.questions).hex())
        return data

    def _budget(self) -> None:
        options, room = self.options, self.room

        def decide() -> dict[str, Any]:
            images = [*{s.kind: s for s in reversed(self.corpus.validation)}.values()] * self.source.task.sees
            with strip_attention(self.original) if self.source.task.talks else nullcontext():
                pace = measure_pace(self.original, self.source, room, is_quick(options), images)
            length, share = self.encoder.length, self.parameters / self.source.structure.count()
            budget = make_budget(
                options, self.source, self.corpus, room, pace, length, self.cuts, share, self.syllabus, self.search_step
            )
            return {"budget": asdict(budget), "setup": self.setup and asdict(self.setup)}

        resumed, decided = self.journal.has("budget"), self.once("budget", decide)
        self.budget = Budget(**decided["budget"] | {"pace": Pace(**decided["budget"]["pace"])})
        if resumed and isinstance(options, TrainOptions):  # the memory may be another, but what is trained may not
            was = Setup(**decided["setup"])
            trained: dict[str, Any] = {"lora": was.lora, "train_embeddings": "on" if was.embeddings else "off"}
            self.setup = self._choose_setup(replace(options, long_len=was.long_len, **trained))
        self.needs = Needs.of(self.base, options, self.parameters, room, self.budget, self.setup)
        if not resumed:
            self.delivery.check_room(self.needs.disk)
        self.progress.say(f"{self.command} {self.base.name} on {self.hardware}" + ", resumed" * resumed)
        self.progress.say(
            announcement(self.source, options, self.parameters, room, self.budget, self.needs, self.setup)
        )
        self.saves = self._saves(self.needs.disk + self.needs.checkpoints)

    def _write(self) -> dict[str, Any]:
        reader = None if self.writer is self.encoder else self.encoder
        with self.progress.stage("Writing data", self.budget.written) as advance:
            return write_own(self.original, self.writer, reader, self.prompts, self.options, self.budget, advance)

    def _complete(self, eye: Eye) -> None:
        """The original writes the captions and answers that the data lacks, for as many images as will be used."""
        corpus, talks = self.corpus, isinstance(eye, Listener)
        learnt = corpus.first(self.budget.distinct) if talks or self.options.max_samples or not eye.supervised else []
        shots = unwritten(itertools.chain(*corpus.held_out.values(), corpus.validation, learnt))
        with self.progress.stage("Writing data", len(shots)) if shots else nullcontext(unwatched) as advance:
            for start in range(0, len(shots), _WRITTEN_TOGETHER):
                write = partial(self._write_about, eye, shots[start : start + _WRITTEN_TOGETHER], advance)
                written = self.once(f"written-{start}" if start else "written", write)
                eye.written = {**(eye.written or {}), **written}
        if learnt and (shots or self.remembers or self.options.max_samples):
            corpus.restrict(learnt, self.options.seed)
            self.settled["max_samples"] = math.ceil(self.budget.distinct / eye.length)

    def _write_about(self, eye: Eye, shots: list[Any], advance: Advance) -> dict[str, Any]:
        with strip_attention(self.original):
            return eye.task.complete(self.original, shots, self.room.hardware, advance)

    def _look(self, student: Source) -> tuple[Sight | None, Sight | None]:
        """What the student and its teacher make of all images. Other processes look when they meet an image."""
        if not (self.remembers and isinstance(self.encoder, Listener)):
            return None, None
        sights, talks = (self.new_sight(), self.encoder.sight), [*self.corpus.validation, *self.corpus.user]
        if self.team.size > 1 or self.journal.has("recovered"):
            return sights
        for source, sight in zip((student, self.teacher), sights, strict=True):
            unseen = [talk for talk in talks if self.encoder.picture(talk) not in sight.known]  # type: ignore[arg-type]
            if source and unseen:
                with self.progress.stage("Looking", len(unseen)) as advance, source.placed(self.hardware) as model:
                    look(model, sight, unseen, self.hardware, advance)
        return sights

    def _prune(self, target: Target, writer: Writer) -> Saved:
        if target.masks:  # its search trains a copy of its own
            self._make_room()
        folder, options = self.journal.folder or self.delivery.work, target.options
        stage = CuttingStage(self, self.budget, target, lambda: self.original, folder, self.saves)
        plan = stage.run(writer)
        saved = writer.finish(plan.config(self.source.structure), self.source)
        if target is self.target:  # the others are only measured
            self.record |= stage.found | {"data": self.record["data"] | stage.data}
            self.record["notes"] += stage.notes
            self.record["plan"] = (plan | Plan(indices={"vocab": self.tokens} if self.tokens else {})).to_json()
            write_bases(plan, self.delivery.work)
            self.settled |= stage.settled
            if target.shapes and options.prefer == "speed" and not options.uneven:
                self.settled |= target.shapes.as_options(saved.source.structure.shape) | {"prefer": "quality"}
        return saved

    def _make_room(self) -> None:
        self.stack.close()
        self.__dict__.pop("original", None)

    def _train(self, options: TrainOptions) -> None:
        assert self.setup and self.journal.folder
        budget, student, folder = self.budget, [*self.models.values()][-1], self.journal.folder
        options = replace(options, batch_tokens=budget.batch_tokens)
        recovery = Recovery(student, self.teacher, self.plan, options, self.hardware, self.setup, folder)
        recovery = replace(recovery, sights=self._look(student))
        judge = next(iter(self.models.values()))
        stage = TrainingStage(recovery, judge, self.corpus, budget, self.encoder.length, self.journal, self.progress)
        ending = budget.stages["evaluate"][1] + self.parameters * _SAVING_SECONDS
        deadline = self.started + budget.max_time - ending if budget.max_time else None
        stage.prepare(deadline, self.needs.disk + self.needs.checkpoints)
        if self.team.is_chief:
            self.delivery.follow()
        if not self.team.share(self.journal.has("recovered")) and not self.team.is_chief:
            for _ in stage.run(self.saves)[0]:  # the chief gathers each tensor from all
                pass
        elif self.team.is_chief:
            self._write_stage("recovered", partial(self._recover, stage))

    def _recover(self, stage: TrainingStage, writer: Writer) -> Saved:
        (tensors, training), budget, notes = stage.run(self.saves), self.budget, self.record["notes"]
        self.record["training"], self.record["data"]["validation"] = (
            training.to_json(),
            describe(self.corpus.validation),
        )
        notes += training.history.notes()
        if budget.max_time and training.tokens < budget.training / 3 and not training.history.stopped:
            notes.append(f"Time allowed only {training.tokens} tokens of training. Raise --max-time.")
        elif training.still_falling:
            new: dict[str, Any] = (
                {"learning_rate": training.learning_rate, "train_embeddings": "on"} if self.base.fresh else {}
            )
            further = further_command(replace(self.asked, **new), self.source.name, training.tokens)
            further = "Give it more time." if self.invents or self.options.quantization else further
            notes.append(f"The loss was still falling when training ended. {further}")
        if budget.max_time:
            self._settle_time(training.history.steps, stage.schedule.warm_up)
            self.settled["batch_tokens"] = budget.batch_tokens
            self.settled["eval_tokens"] = default_eval_tokens(self.options, self.hardware)
        self.settled |= {"lora": training.setup.lora} if training.setup.lora else {}
        self.settled |= {"train_embeddings": "on"} if training.setup.embeddings else {}
        for group in tensors:
            writer.add(group)
        return writer.finish(stage.recovery.student.structure.config, self.base)

    def _rounding(self) -> RoundingStage:
        self.settled |= {"calibration_tokens": self.budget.rounding} if self.budget.rounding and not self.cuts else {}
        return RoundingStage(self, [*self.models.values()][-1], self.budget.rounding)

    def _write_stage(self, stage: str, make: Callable[[Writer], Saved]) -> None:
        options = self.options
        later = {
            "quantized": options.quantization,
            "trimmed": self.tokens,
            "recovered": isinstance(options, TrainOptions),
        }
        later |= {"sparse": getattr(options, "sparsity", None), "pruned": True}
        last = next(name for name, asked in later.items() if asked)
        shard, names = _SHARD if self.room.whole else _PAGED_SHARD, self.base.structure.family.stored_name
        self._keep(stage, stage == last, lambda folder: make(Writer(folder, shard, names)))

    def _report(self) -> None:
        if tokens := self.tokens:
            self._write_stage("trimmed", partial(trim, self.saved.source, tokens))
            self.record["notes"] += [OTHER_TOKENIZER] * self.source.task.generates
        record, budget, options = self.record, self.budget, self.options
        if options.quantization:
            self._write_stage("quantized", partial(self._rounding().quantize, options.quantization))
            record["notes"] += [UNPACKED] * (options.quantization == "w4a16")
        models = [(describe_model(name, model), model) for name, model in self.models.items()]
        swept = [entry for entry, _ in models if entry["name"].startswith("sweep-")]
        record["models"] = [entry for entry, _ in models if entry not in swept]
        for entry, size in zip(swept, getattr(options, "sweep", ()), strict=True):
            record.setdefault("sweep", []).append(entry)
            entry["name"] = f"pruned to {size}"
        recoded = [model for name, model in self.models.items() if self.tokens and name in ("trimmed", "quantized")]
        given = self.corpus.held_out, self.syllabus, self.room, self.length, options, self.progress
        with self._measuring():
            Measuring(record, models, *given, recoded, self.judge).run()
        if self.plan:
            record.setdefault("plan", self.plan.to_json())  # a student's, so that a later `distill` finds it too
            write_bases(self.plan, self.delivery.staging)
        record["data"] |= {"user": describe(self.corpus.user), "own": describe(self.corpus.own)}
        record["notes"] += self.corpus.notes + self.encoder.notes
        self.settled |= {"own_tokens": budget.own} if budget.own and (budget.max_time or not self.setup) else {}
