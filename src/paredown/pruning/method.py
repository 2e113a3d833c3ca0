"""Survey, choose a shape, then cut and repair."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from paredown.calibration import Calibration
from paredown.checkpoint.source import Source
from paredown.data.samples import Sample, count_tokens, take
from paredown.hardware import Hardware
from paredown.options import PruneOptions
from paredown.plan import Plan
from paredown.progress import Advance, Progress, unwatched
from paredown.pruning import speed
from paredown.pruning.operation import Operation
from paredown.pruning.repair import Care, Patient
from paredown.pruning.search import Design, Search
from paredown.pruning.shapes import HIDDEN, LAYERS, MLP, Candidate, Shapes, describe
from paredown.pruning.survey import Survey
from paredown.pruning.width import Axes
from paredown.shelf import Shelf
from paredown.sizes import format_layers, parse_size
from paredown.structure import Structure

_TRIALS = 3
_TRIALS_FROM = 20  # calibration tokens for each neuron; with fewer, trials would cost more than the repair itself
_SPEED_ALLOWANCE = 2.0  # times the least estimated damage, which a faster shape may do


@dataclass(frozen=True)
class Effort:
    """How the calibration tokens are spent."""

    survey: int
    trial: int  # for each one; 0 if there are none
    finalists: int
    held_out: int  # on which trials are judged, and each refit is checked
    care: Care

    @classmethod
    def of(cls, samples: Sequence[Sample], structure: Structure, options: PruneOptions) -> "Effort":
        tokens, neurons, fast = count_tokens(samples), structure.size("mlp"), options.effort == "fast"
        each = tokens / sum(sample.targets for sample in samples)  # a classifier makes one prediction for a whole text
        survey = min(max(512 if fast else 1024, tokens // 20, min(256 * each, tokens // 4)), 32_768)
        held_out = min(max(256, tokens // 48, min(64 * each, tokens // 8)), 8192)
        care = Care.NONE if options.no_repair else Care.MLP if fast else Care.POLISH
        if fast or not {"on": True, "off": False, "auto": tokens >= _TRIALS_FROM * neurons}[options.trials]:
            return cls(int(survey), 0 if fast else max(1024, tokens // 16), 1, int(held_out), care)
        return cls(int(survey), max(2 * neurons, tokens // 32), _TRIALS, int(held_out), care)


class Pruning:
    """`model` is the source's copy on the device. `run` hands the pruned tensors over as soon as they are final."""

    def __init__(
        self, source: Source, model: Any, options: PruneOptions, hardware: Hardware, shelf: Shelf, progress: Progress
    ) -> None:
        self.source, self.model, self.options, self.hardware = source, model, options, hardware
        self.structure, self.task, self.shelf, self.progress = source.structure, source.task, shelf, progress
        self.trials: list[dict[str, Any]] = []

    @torch.no_grad()
    def run(
        self,
        shapes: Shapes,
        candidates: Sequence[Candidate],
        samples: Sequence[Sample],
        write: Callable[[dict[str, Tensor]], None],
    ) -> Plan:
        structure, options, depth = self.structure, self.options, self.structure.depth(self.structure.tower)
        self.effort = effort = Effort.of(samples, structure, options)
        self.held_out = take(samples[: len(samples) // 2], effort.held_out)
        samples = samples[len(self.held_out) :]
        narrows = any(candidate.shape[HIDDEN] < structure.size("hidden") for candidate in candidates)
        with self.progress.stage("Scoring", 4 * depth) as advance:
            # A backward pass holds all of a block's activations.
            batches = self.task.batches(
                take(samples, effort.survey), replace(self.hardware, pass_tokens=min(self.hardware.pass_tokens, 4096))
            )
            survey = Survey(
                structure, Calibration(self.task, structure.tower, batches, self.shelf), options.method, narrows
            )
            survey.gather(self.model, options.seed, advance)
            self.axes = Axes(survey) if narrows else None
        self.patient = Patient(self.model, structure, self.source.read, self.hardware, survey, options.seed)
        design, width = self._choose(shapes, candidates, take(samples, effort.trial))
        self._say(design, width)
        with self.progress.stage("Pruning and repairing" if options.repair else "Pruning", depth) as advance:
            streams = self._streams(samples, self.held_out) if options.repair else self._streams([], [])
            operation = Operation(self.patient, streams, design.blocks, width, effort.care)
            for tensors in operation.tensors(advance):
                write(tensors)
                del tensors
        return operation.plan

    def _choose(
        self, shapes: Shapes, candidates: Sequence[Candidate], samples: Sequence[Sample]
    ) -> tuple[Design, Plan | None]:
        options, survey = self.options, self.patient.survey
        search = Search(shapes, candidates, survey.costs, self.axes)
        designs = search.finalists(self.effort.finalists)
        if options.prefer == "speed":
            designs = [d for d in search.by_depth() if d.estimate <= _SPEED_ALLOWANCE * designs[0].estimate] or designs
            times = speed.seconds(self.structure, self.task, [d.candidate.shape for d in designs], self.hardware)
            designs = [designs[times.index(min(times))]]
        if survey.scores is not survey.costs:
            designs = [search.rescored(design, survey.scores.layers) for design in designs]
        if options.uneven:
            size = options.keep and parse_size(options.keep).parameters(
                self.structure.count(), self.source.dtype.itemsize
            )
            designs = [search.uneven(design, int(size or design.candidate.parameters)) for design in designs]
        widths = [self._widths(design) for design in designs]
        entries = [(design, ways[0]) for design, ways in zip(designs, widths, strict=True)]
        if len(entries) == 1 < len(candidates) and options.prefer == "quality":
            self.progress.say(f"The best of {len(candidates)} shapes is chosen by its estimate, without trials")
        if not (samples and self.held_out) or len(entries) == len(widths[0]) == 1:
            return entries[0]
        with self.progress.stage("Trying shapes", (len(entries) + 1) * self.structure.shape[LAYERS]) as advance:
            results = [self._try(*entry, samples, advance) for entry in entries]
            winner = results.index(min(results))
            for width in widths[winner][1:]:
                entries.append((designs[winner], width))
                results.append(self._try(designs[winner], width, samples, advance))
        return entries[results.index(min(results))]

    def _widths(self, design: Design) -> list[Plan | None]:
        """The ways to narrow the stream for this design, the likelier first."""
        size, survey = design.candidate.shape[HIDDEN], self.patient.survey
        if self.axes is None or size == self.structure.size("hidden"):
            return [None]
        if self.options.method != "obs" or not self.options.repair:
            return [Plan(indices={"hidden": sorted(survey.scores.hidden.topk(size).indices.tolist())})]
        return [*[self.axes.rotation(size)] * self.structure.family.rotates, self.axes.channels(size)]

    def _try(
        self, design: Design, width: Plan | None, samples: Sequence[Sample], advance: Advance = unwatched
    ) -> float:
        """The KL divergence from the original on the held-out samples, after a quick repair."""
        streams = self._streams(samples if self.options.repair else [], self.held_out)
        care = min(self.effort.care, Care.MLP)
        if self.effort.finalists == 1:  # only the way to narrow the stream is in question
            care, whole = min(care, Care.ATTENTION), design.candidate.shape | {MLP: self.structure.size("mlp")}
            design = Design(
                replace(design.candidate, shape=whole), dict.fromkeys(design.blocks, whole), design.estimate
            )
        operation = Operation(self.patient, streams, design.blocks, width, care)
        deque(operation.blocks(advance), maxlen=0)
        (kl,) = operation.divergences([1.0])
        streams.discard("original", "middle", "pruned")
        if not math.isfinite(kl):
            return math.inf
        shape = design.candidate.shape
        self.trials.append(
            {"shape": shape, "rotated": bool(width and width.bases), "estimate": design.estimate, "kl": kl}
        )
        self.progress.say(f"  KL {kl:.3f} with {self._describe(design, width)}")
        return kl

    def _streams(self, learning: Sequence[Sample], held_out: Sequence[Sample]) -> Calibration:
        batches, checks = (self.task.batches(samples, self.hardware) for samples in (learning, held_out))
        return Calibration(self.task, self.structure.tower, batches + checks, self.shelf, len(checks))

    def _describe(self, design: Design, width: Plan | None) -> str:
        if self.options.uneven:
            widths = [shape[MLP] for shape in design.blocks.values()]
            shape = self.structure.shape | {field: design.candidate.shape[field] for field in (LAYERS, HIDDEN)}
            return f"{describe(shape, self.structure.shape)}, uneven MLPs of {min(widths)} to {max(widths)} neurons"
        return describe(design.candidate.shape, self.structure.shape) + " (rotated)" * bool(width and width.bases)

    def _say(self, design: Design, width: Plan | None) -> None:
        dropped = [layer for layer in range(self.structure.shape[LAYERS]) if layer not in design.blocks]
        self.progress.say(
            f"Keeping layers {format_layers(list(design.blocks))} (dropping {format_layers(dropped)}): "
            f"{self._describe(design, width)}"
        )
