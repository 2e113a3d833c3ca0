"""The stage in which a job prunes its original to one size."""

import random
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from paredown.checkpoint.saving import Writer
from paredown.commands.brief import Brief, Target
from paredown.commands.budget import Budget
from paredown.commands.budgeting import is_short
from paredown.commands.searching import SearchStage
from paredown.data.samples import Sample, describe
from paredown.distillation.lessons import Lessons
from paredown.distillation.recovery import Recovery
from paredown.plan import Plan
from paredown.pruning.method import MOST_HELD_OUT, Pruning
from paredown.shelf import Shelf
from paredown.tuning import strip_attention


@dataclass
class CuttingStage:
    brief: Brief
    budget: Budget
    target: Target
    original: Callable[[], Any]  # on the device
    folder: Path  # for a search's checkpoints
    saves: bool
    # What the run leaves for the record, for its `data` and `notes`, and for the command that repeats it.
    found: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    settled: dict[str, Any] = field(default_factory=dict)

    def run(self, writer: Writer) -> Plan:
        source, structure = self.brief.source, self.brief.source.structure
        whole = Plan({tower.name: list(range(structure.depth(tower))) for tower in structure.family.towers})
        if self.target.cuts:
            return whole | (self._search(writer) if self.target.masks else self._cut(writer))
        for group in structure.groups():
            writer.add(source.read(group))
        return whole

    def _cut(self, writer: Writer) -> Plan:
        brief, options, shapes, room = self.brief, self.target.options, self.target.shapes, self.brief.room
        assert shapes
        if is_short(options) and options.trials == "auto":
            options, self.settled["trials"] = replace(options, trials="off"), "off"
        samples, model = self._samples(), self.original()
        with closing(Shelf(room.shelf, brief.delivery.work, room.device_shelf)) as shelf, strip_attention(model):
            pruning = Pruning(brief.source, model, options, room.hardware, shelf, brief.progress)
            plan = pruning.run(shapes, self.target.candidates, samples, writer.add)
        self.found["trials"], self.data["calibration"], self.notes = pruning.trials, describe(samples), pruning.notes
        self.settled["calibration_tokens"] = self.budget.calibration
        return plan

    def _samples(self) -> list[Sample]:
        source, corpus, options = self.brief.source, self.brief.corpus, self.target.options
        tokens, rng = self.budget.calibration, random.Random(options.seed)
        if source.task.talks:
            return corpus.first(tokens)
        if source.task.sees:
            return corpus.views(tokens, rng, MOST_HELD_OUT)
        # With no text of the model's own, random tokens keep alive the neurons that the data never excites.
        noisy = source.task.generates and not options.data_alone and not self.budget.own
        return corpus.calibration(tokens, rng, min(len(source.tokenizer), source.structure.size("vocab")) * noisy)

    def _search(self, writer: Writer) -> Plan:
        brief, masks = self.brief, self.target.masks
        assert brief.search and masks
        (options, hardware, setup), steps = brief.search, self.budget.search // brief.search_step
        recovery = Recovery(
            brief.source, None, None, options, hardware, setup, self.folder / f"upop-{masks.parameters}"
        )
        lessons = Lessons(brief.corpus, options.seed, brief.encoder.length, int(options.batch_tokens or 0))
        saves = getattr(brief.options, "save_every", 0) if self.saves else 0
        plan, self.found["search"] = SearchStage(recovery, masks, lessons, steps, saves, brief.progress).run(writer.add)
        self.settled["search_steps"] = steps
        return plan
