"""Jobs on image classifiers that are held whole: those that are opaque, and any that is taught without data."""

import itertools
import math
import time
import timeit
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from more_itertools import sliced

from paredown.checkpoint.saving import Saved, save_whole
from paredown.checkpoint.source import Source, check_comparable
from paredown.checkpoint.students import inherit, new_model
from paredown.classifiers.course import Course
from paredown.classifiers.gallery import describe_supply, first_filters
from paredown.classifiers.objective import seeded
from paredown.classifiers.shrinking import Shrinking, renumbered
from paredown.classifiers.subject import Subject
from paredown.classifiers.supply import COLLAPSED, Synthetic, real_examples
from paredown.commands.budgeting import time_limit
from paredown.commands.checks import check_labels, check_training, learns_labels
from paredown.commands.inventing import UNKNOWN, paint, placeholders
from paredown.commands.measuring import Measuring
from paredown.commands.pictures import encoder_for, evaluated_tokens, reader, validated_tokens
from paredown.commands.record import describe_model
from paredown.commands.resources import fit_memory
from paredown.commands.suiting import check_suiting_whole
from paredown.commands.syllabus import Syllabus
from paredown.commands.work import Work
from paredown.data.corpus import divide
from paredown.data.samples import describe
from paredown.errors import ParedownError
from paredown.options import (
    DistillOptions,
    JobOptions,
    PruneOptions,
    TrainOptions,
)
from paredown.sizes import format_count, format_seconds, parse_size
from paredown.tasks.images import Eye
from paredown.training.checkpoints import Checkpoints
from paredown.training.curves import watching
from paredown.training.fit import History, fit
from paredown.training.placement import Placement
from paredown.training.schedule import Schedule

_JUDGED = 32  # images by which blocks are chosen
_ENDING = 3.0  # seconds for saving and the report
_ENDING_SHARE = 0.15  # of a time limit, at most. A longer evaluation exceeds the limit, and spares training
_MOST_PASSES, _MOST_POINTS = 200, 1000  # over real data; and of each loss, in the record


def suits(source: Source, student: Source | None, options: JobOptions) -> bool:
    opaque = any(model and model.opaque for model in (source, student))
    return opaque or bool(student and source.classifies_images and not options.data)


class ClassifierJob(Work):
    def __init__(self, command: str, source: Source, student: Source | None, options: JobOptions) -> None:
        super().__init__(command, source, student, options)
        check_comparable([source, self.base])
        if self.team.size > 1:
            raise ParedownError(f"{source.name} is taught on one device. Start paredown without torchrun.")
        if self.base.sparsity:
            raise ParedownError(f"Generated images would fill in the zeros of {self.base.name}. Give --data.")
        read = reader(source, options, invents=command != "finetune")
        check_suiting_whole(source, options)
        self.models = {"original": source} | ({"student": self.base} if student else {})
        self.eye: Any = encoder_for(source, 0, options)
        assert isinstance(self.eye, Eye)
        data, held_out = list(map(read, options.data)), [read(name, held_out=True) for name in options.eval_data]
        amounts = evaluated_tokens(options, self.eye, self.hardware), 8 * validated_tokens(self.eye, self.hardware)
        self.corpus = divide(data, held_out, self.eye, *amounts, options.seed)
        if data and not (self.corpus.held_out and self.corpus.validation):
            raise ParedownError("The data is too small to hold a part out. Give more --data.")
        if isinstance(options, TrainOptions):
            check_training(options, self.base, self.hardware, 0)
            check_labels(options, source, self.corpus)
        self.shrinking = self._shrinking(options) if isinstance(options, PruneOptions) else None

    def _shrinking(self, options: PruneOptions) -> Shrinking:
        if options.keep is None:
            raise ParedownError("No size was given. Add --keep, such as --keep 50%.")
        source = self.source
        shrinking = Shrinking(
            source, parse_size(options.keep).parameters(source.structure.count(), source.dtype.itemsize)
        )
        if shrinking.thinner and not isinstance(options, TrainOptions):
            raise ParedownError(
                f"At --keep {options.keep}, {source.name} must be thinner and learn anew. Use compress."
            )
        return shrinking

    def _known_data(self) -> list[Any]:
        return [self.corpus.fingerprint, [*map(describe, self.corpus.held_out.values())]]

    def _make(self) -> None:
        options, source = self.options, self.source
        self.teacher = Subject(self.hardware.place_exactly(source.model), source.pixels, self.hardware)
        self.limit = time_limit(options, 0) if isinstance(options, TrainOptions) else None
        size = format_count(self.shrinking.most if self.shrinking else self.base.structure.count())
        images = "from the data" if options.data else "generated"
        self.progress.say(
            f"{self.command} {self.base.name} on {self.hardware}\n  parameters  {size}\n  images      {images}"
        )
        if not self.base.is_stock:
            self.progress.say("  shape       not a stock one: from_pretrained will not open it")
        if self.limit:
            self.progress.say(f"  time limit  {format_seconds(self.limit)} (--max-time)")
        self.delivery.check_room(3 * self.base.size)
        if self.shrinking:
            self._keep("pruned", not isinstance(options, TrainOptions), self._shrink)
        if isinstance(options, TrainOptions):
            self._keep("recovered", True, self._train)

    def _shrink(self, folder: Path) -> Saved:
        assert self.shrinking
        source, shrinking, seed = self.source, self.shrinking, self.options.seed
        kept = {path: list(range(depth)) for path, depth in shrinking.depths.items()}
        if shrinking.total > shrinking.most:
            with self.progress.stage("Choosing blocks", 1.0) as advance:
                if self.options.data:
                    inputs = real_examples(self.corpus.first(_JUDGED * self.eye.length), self.hardware.device).inputs
                else:
                    inputs = source.pixels.inputs(paint(self.teacher, _JUDGED, seed, advance).latest(_JUDGED) / 255)
                kept = shrinking.choose(self.teacher, inputs)
        model = new_model(shrinking.config(kept), source.structure.family.kind, source.name, seed, source.dtype)
        inherit(model, renumbered(source.model.state_dict(), kept))
        self.record["stages"] = [{"blocks": shrinking.depths[path], "kept": kept[path]} for path in kept]
        return save_whole(model, source, folder)

    def _train(self, folder: Path) -> Saved:
        options, start, device = self.options, [*self.models.values()][-1], self.hardware.device
        assert isinstance(options, TrainOptions) and self.journal.folder
        student = Subject(self.hardware.place_exactly(start.model), self.source.pixels, self.hardware)
        student.new = list(map(student.model.requires_grad_(True).get_parameter, start.new))
        fresh = start.fresh or bool(self.shrinking and self.shrinking.thinner)
        count = math.ceil(self.corpus.count(math.inf) / self.eye.length) if options.data else 0
        course = Course(
            student, self.teacher, options, fresh, min(count, options.max_samples or count), learns_labels(options)
        )
        schedule = Schedule(**self.journal.once("schedule", lambda: asdict(self._schedule(course))))
        shots, size = self.corpus.validation, course.options.batch_size or 1
        validation = [real_examples(some, device) for some in sliced(shots, size)]
        with (
            self.progress.stage("Distilling" if isinstance(options, DistillOptions) else "Training", 1.0) as advance,
            watching(options.tensorboard, advance) as watch,
            seeded(options.seed, device) as updates,
        ):
            objective = course.objective(self.corpus.first_pass, schedule)
            needed = 2 * (sum(tensor.nbytes for tensor in objective.stores().values()) + 5 * self.base.size)
            every = options.save_every if self._saves(needed) else 0
            checkpoints = Checkpoints(self.journal.folder / "checkpoints", every)
            placement = Placement(device, torch.float32)
            history = fit(objective, updates, [validation] * bool(shots), schedule, placement, checkpoints, watch)
            if not history.validation and history.kept_step < max(1, len(history.losses)):
                raise ParedownError(f"Training failed: {history.stopped}. Try a lower --learning-rate.")
            if isinstance(objective.supply, Synthetic):
                self._judge(objective.supply, history, course)
        self._note(history, course, objective.name, schedule)
        return save_whole(student.model.eval(), self.base, folder)

    def _schedule(self, course: Course) -> Schedule:
        options = course.options
        passes = math.ceil((options.epochs or _MOST_PASSES) * course.images / (options.batch_size or 1))
        steps, seconds = options.steps or passes or 2**40, None
        if self.limit:
            shots = [shot for part in self.corpus.held_out.values() for shot in part]
            ending = _ENDING + (
                (shots and (1 + len(self.models)) * (len(shots) + 20) * self._seconds_each(shots[:16])) or 0
            )
            seconds = self.started + self.limit - min(ending, _ENDING_SHARE * self.limit) - time.monotonic()
        between = math.ceil(10 * len(self.corpus.validation) / course.batch)
        return Schedule(
            steps, seconds, options.warmup_steps or min(10, max(1, steps // 10)), course.clip, max(1, between)
        )

    @torch.no_grad()
    def _seconds_each(self, shots: list[Any]) -> float:
        def run() -> float:
            return self.teacher(real_examples(shots, self.hardware.device).inputs).logits[0, 0].item()

        return min(timeit.repeat(run, number=1, repeat=2)) / len(shots)

    def _judge(self, supply: Synthetic, history: History, course: Course) -> None:
        found = describe_supply(supply, 4 * course.batch if course.batch < 32 else 512)
        self.record["generated"] = {"method": course.method, "images": history.counts["images"]} | found
        if course.fresh and 2 * (seen := int(supply.balance.count_nonzero())) < len(supply.balance):
            self.record["notes"].append(
                f"Only {seen} of {len(supply.balance)} classes were generated. Train for longer."
            )
        if not supply.balance.any() or found["coverage"] >= COLLAPSED:
            return
        problem = f"The generated images cover only {found['coverage']:.0%} of the classes that they should."
        if not course.fresh:  # it knows the others already
            self.record["notes"].append(f"{problem} Train for longer.")
            return
        fix = "Train for longer, or raise --one-hot-weight" if course.method == "replay" else "Try --method replay"
        self.record["failure"] = f"The generator collapsed. {problem} The student will miss the others. {fix}."
        warnings.warn(self.record["failure"], stacklevel=1)

    def _note(self, history: History, course: Course, loss: str, schedule: Schedule) -> None:
        stride = math.ceil(len(history.losses) / _MOST_POINTS) or 1
        groups = sliced(history.losses, stride)
        losses = [
            {name: round(sum(step[name] for step in group) / len(group), 5) for name in group[0]} for group in groups
        ]
        thinned = replace(history, losses=losses, clock=[round(seconds, 3) for seconds in history.clock[::stride]])
        self.record["training"] = {
            "loss": loss,
            "learning_rate": course.options.learning_rate,
            "images": history.counts.get("images", 0),
            "history": asdict(thinned) | {"stride": stride, "made": len(history.losses)},
        }
        self.record["notes"] += history.notes()
        self.settled["batch_size"] = course.batch
        if self.limit:
            self._settle_time(history.steps, schedule.warm_up)

    def _report(self) -> None:
        record, held_out = self.record, self.corpus.held_out
        models = [(describe_model(name, model), model) for name, model in self.models.items()]
        record["models"] = [entry for entry, _ in models]
        record["filters"] = {entry["name"]: first_filters(model.model) for entry, model in (models[0], models[-1])}
        samples = held_out or {"": self.eye.encode(placeholders(self.source).documents)}
        with self._measuring():
            room = fit_memory(self.source, self.base.structure.count(), False, False, True, self.hardware)
            syllabus = Syllabus.of(self.source, self.options, self.hardware, writes=False)
            Measuring(record, models, samples, syllabus, room, self.eye.length, self.options, self.progress).run()
        if not held_out:  # agreement on synthetic images says nothing of real ones
            record["notes"].append(UNKNOWN)
            for entry, key in itertools.product(
                (record["protocol"], *record["models"]), ("held_out", "quality", "intervals")
            ):
                entry.pop(key, None)
        record["notes"] += self.corpus.notes + self.eye.notes
        if self.source.guessed_pixels:
            (self.delivery.staging / "preprocessor_config.json").unlink()
