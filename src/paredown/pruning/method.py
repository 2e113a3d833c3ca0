"""Survey, choose a shape, then cut and repair."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from paredown.calibration import Calibration
from paredown.checkpoint.source import Source
from paredown.data.samples import Sample, count_tokens, take
from paredown.family import Tower
from paredown.hardware import Hardware
from paredown.options import PruneOptions
from paredown.plan import Plan
from paredown.processes import ALONE
from paredown.progress import Advance, Progress, unwatched
from paredown.pruning import speed
from paredown.pruning.operation import Operation
from paredown.pruning.repair import Care, Patient
from paredown.pruning.search import Design, Search
from paredown.pruning.shapes import Candidate, Shapes, size_of
from paredown.pruning.survey import Survey
from paredown.pruning.towers import HEADS, HIDDEN, LAYERS, MLP
from paredown.pruning.width import Axes
from paredown.shelf import Shelf
from paredown.sizes import format_layers
from paredown.structure import Structure
from paredown.tasks import Batch
from paredown.tasks.images import Shot
from paredown.tasks.sight import remembered

MOST_HELD_OUT = 8192  # tokens
SURVEYED_TALK = 1024  # tokens in a pass
_TRIALS = 3
_TRIALS_FROM = 20  # calibration tokens for each neuron; with fewer, trials would cost more than the repair itself
PATCHES_EACH = {"fast": 2, "normal": 24}  # for each neuron of a costly vision tower
_MUCH_BETTER = 0.75  # an uneven shape's estimate, as a share of the stock shape's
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
        tokens, neurons, fast = count_tokens(samples), structure.part().size("mlp"), options.effort == "fast"
        images = isinstance(samples[0], Shot)  # their survey allows for repair, and few images make a poor trial
        each = tokens / (len(samples) if images else sum(s.targets for s in samples))  # for a classifier, a whole text
        survey = min(max(512 if fast else 1024, tokens // 20, min(256 * each, tokens // 4)), 32_768)
        held_out = min(max(256, tokens // 48, min(64 * each, tokens // 8)), MOST_HELD_OUT)
        care = Care.NONE if options.no_repair else Care.MLP if fast else Care.POLISH
        if images:
            survey = min(
                max(tokens // 16, (64 if structure.family.aligner else 32) * each), tokens // 2, max(65_536, 24 * each)
            )
            held_out = max(held_out, min(4 * each, tokens // 8))
        tries = {"on": True, "off": False, "auto": tokens >= _TRIALS_FROM * neurons and not images}[options.trials]
        if fast or not tries:
            return cls(int(survey), 0 if fast else max(1024, tokens // 16), 1, int(held_out), care)
        return cls(int(survey), max(2 * neurons, tokens // 32), _TRIALS, int(held_out), care)


class Pruning:
    """`model` is the source's copy on the device. `run` hands the pruned tensors over as soon as they are final."""

    def __init__(
        self, source: Source, model: Any, options: PruneOptions, hardware: Hardware, shelf: Shelf, progress: Progress
    ) -> None:
        self.source, self.model, self.options, self.hardware = source, model, options, hardware
        self.structure, self.task, self.shelf, self.progress = source.structure, source.task, shelf, progress
        self.towers = self.structure.family.towers
        self.depth = sum(map(self.structure.depth, self.towers))
        self.main = self.structure.main
        self.trials: list[dict[str, Any]] = []
        self.notes: list[str] = []

    @torch.no_grad()
    def run(
        self,
        shapes: Shapes,
        candidates: Sequence[Candidate],
        samples: Sequence[Sample],
        write: Callable[[dict[str, Tensor]], None],
    ) -> Plan:
        self.shapes, self.effort = shapes, Effort.of(samples, self.structure, self.options)
        self.held_out = take(samples[: len(samples) // 2], self.effort.held_out)
        samples = samples[len(self.held_out) :]
        self._survey(take(samples, self.effort.survey), candidates)
        design, width = self._choose(candidates, take(samples, self.effort.trial), samples[0])
        self._say(design, width)
        if self.options.keep and not self.options.uneven and all(costs.repaired for costs in self.costs.values()):
            self._weigh_uneven(design)
        plan, repairs, outer = Plan(), self.options.repair, self.structure.names()
        with self.progress.stage("Pruning and repairing" if repairs else "Pruning", self.depth) as advance:
            batches = self._batches(samples, self.held_out) if repairs else self._batches([], [])
            for operation in self._operations(batches, design, width, self.effort.care, self.towers):
                tower = operation.tower
                own = [name for name in outer if tower is self.towers[-1] or name.startswith(f"{tower.pool}.")]
                outer = [name for name in outer if name not in own]
                for tensors in operation.tensors(own, design.candidate.shape[tower.config + MLP], advance):
                    write(tensors)
                    del tensors
                plan |= operation.plan
        return plan

    def _survey(self, samples: Sequence[Sample], candidates: Sequence[Candidate]) -> None:
        structure, options = self.structure, self.options
        narrows = structure.family.narrows and any(self._width(c) < structure.size("hidden") for c in candidates)
        self.patients: dict[str, Patient] = {}
        with self.progress.stage("Scoring", 4 * self.depth) as advance:
            # A backward pass holds a block's activations; and from a vision tower, those of the whole language model.
            most = SURVEYED_TALK if self.task.talks else 4096
            hardware = replace(self.hardware, pass_tokens=min(self.hardware.pass_tokens, most))
            batches, model, seed = self._looked_at(samples, hardware, 1 / 3), self.model, options.seed
            for tower in self.towers:
                part = structure.part(tower)
                streams = Calibration(self.task, tower, batches, self.shelf, towers=self.towers)
                survey = Survey(part, streams, options.method, narrows and tower is self.main).gather(
                    model, seed, advance
                )
                self.patients[tower.name] = Patient(model, part, self.source.read, self.hardware, survey, seed)
            self.axes = Axes(survey) if narrows else None

    def _choose(
        self, candidates: Sequence[Candidate], samples: Sequence[Sample], some: Sample
    ) -> tuple[Design, Plan | None]:
        options, surveys = self.options, {name: patient.survey for name, patient in self.patients.items()}
        self.costs = {name: survey.costs for name, survey in surveys.items()}
        search = Search(self.shapes, candidates, self.costs, self.axes)
        designs = search.finalists(self.effort.finalists)
        if options.prefer == "speed":
            designs = [d for d in search.by_depth() if d.estimate <= _SPEED_ALLOWANCE * designs[0].estimate] or designs
            times = speed.seconds(self.structure, self.task, [d.candidate.shape for d in designs], self.hardware, some)
            designs = [designs[times.index(min(times))]]
        if any(survey.scores is not survey.costs for survey in surveys.values()):
            designs = [search.rescored(design, {n: s.scores for n, s in surveys.items()}) for design in designs]
        if options.uneven and all(costs.repaired for costs in self.costs.values()):
            designs = search.uneven_finalists(self.effort.finalists, self._size)
        elif options.uneven:
            designs = [search.uneven(design, self._size(design)) for design in designs]
        widths = [self._widths(design) for design in designs]
        entries = [(design, ways[0]) for design, ways in zip(designs, widths, strict=True)]
        if len(entries) == 1 < len(candidates) and options.prefer == "quality":
            self.progress.say(f"The best of {len(candidates)} shapes is chosen by its estimate, without trials")
        if not (samples and self.held_out) or len(entries) == len(widths[0]) == 1:
            return entries[0]
        with self.progress.stage("Trying shapes", (len(entries) + 1) * self.depth) as advance:
            results = [self._try(*entry, samples, advance) for entry in entries]
            winner = results.index(min(results))
            for width in widths[winner][1:]:
                entries.append((designs[winner], width))
                results.append(self._try(designs[winner], width, samples, advance))
        return entries[results.index(min(results))]

    def _weigh_uneven(self, stock: Design) -> None:
        """Most models of images cannot lose heads in a stock shape, and their layers differ much in what they need."""
        shapes = Shapes(self.structure, replace(self.options, uneven=True))
        candidates = shapes.candidates(self.source.dtype.itemsize)
        if self.main:  # no other width may have been surveyed
            candidates = [each for each in candidates if self._width(each) == self._width(stock.candidate)]
        search = Search(shapes, candidates or [stock.candidate], self.costs, self.axes)
        if (uneven := search.uneven_finalists(1, self._size)[0].estimate) < _MUCH_BETTER * stock.estimate:
            self.notes.append(
                f"By estimate, --uneven would lose {1 - uneven / stock.estimate:.0%} less at this size. Only "
                "paredown.load can open such a model."
            )

    def _size(self, design: Design) -> int:
        sized = self.options.keep is not None
        return (
            size_of(self.structure, self.options, self.source.dtype.itemsize) if sized else design.candidate.parameters
        )

    def _width(self, candidate: Candidate) -> int:
        return self.structure.size("hidden", candidate.shape)

    def _widths(self, design: Design) -> list[Plan | None]:
        """The ways to narrow the stream for this design, the likelier first."""
        if self.axes is None or (size := self._width(design.candidate)) == self.structure.size("hidden"):
            return [None]
        if self.options.method != "obs" or not self.options.repair:
            return [Plan(indices={"hidden": sorted(self.axes.survey.scores.hidden.topk(size).indices.tolist())})]
        # With LayerNorm and one matrix for both ends, as in GPT-2, a rotation wins only in a deep cut, and by little.
        risky = not self.effort.trial and self.axes.survey.centred and bool(self.structure.tied)
        return [*[self.axes.rotation(size)] * (self.structure.family.rotates and not risky), self.axes.channels(size)]

    def _try(
        self, design: Design, width: Plan | None, samples: Sequence[Sample], advance: Advance = unwatched
    ) -> float:
        """The KL divergence from the original on the held-out samples, after a quick repair. That of towers adds up."""
        batches, kl = self._batches(samples if self.options.repair else [], self.held_out), 0.0
        care, towers = min(self.effort.care, Care.MLP), self.towers
        if self.effort.finalists == 1:  # only the way to narrow the stream is in question
            care, towers, part = min(care, Care.ATTENTION), (self.structure.tower,), self.structure.part()
            whole = design.candidate.shape | part.qualified({MLP: part.size("mlp")})
            blocks = {part.tower.name: dict.fromkeys(design.blocks[part.tower.name], part.own(whole))}
            design = Design(replace(design.candidate, shape=whole), blocks, design.estimate)
        for operation in self._operations(batches, design, width, care, towers):
            deque(operation.blocks(advance), maxlen=0)
            kl += operation.divergences([1.0])[0]
        if not math.isfinite(kl):
            return math.inf
        trial = {"shape": design.candidate.shape, "rotated": bool(width and width.bases), "estimate": design.estimate}
        self.trials.append(trial | {"kl": kl})
        self.progress.say(f"  KL {kl:.3f} with {self._describe(design, width)}")
        return kl

    def _batches(self, learning: Sequence[Sample], held_out: Sequence[Sample]) -> tuple[list[Batch], int]:
        """All of them, and how many are held out."""
        checks = self._looked_at(held_out, self.hardware, 1 / 12)
        return self._looked_at(learning, self.hardware, 1) + checks, len(checks)

    def _looked_at(self, samples: Sequence[Any], hardware: Hardware, share: float) -> list[Batch]:
        """A costly vision tower gets a `share` of the patches that it needs. The rest is as the original saw it."""
        batches, vision = self.task.batches(samples, replace(hardware, team=ALONE)), self.towers[0]
        if not (self.task.talks and samples):
            return batches
        wanted = share * PATCHES_EACH[self.options.effort] * self.structure.part(vision).size("mlp")
        for number, batch in enumerate(batches):
            batches[number] = batch if wanted > 0 else remembered(batch, samples[0].eye.sight)
            wanted -= batch.within(vision).tokens if batch.passes(vision) else 0
        return batches

    def _operations(
        self, batches: tuple[list[Batch], int], design: Design, width: Plan | None, care: Care, towers: Sequence[Tower]
    ) -> Iterator[Operation]:
        """One for each tower, to be finished in turn: a tower also makes up for the drift of those that it reads."""
        done: dict[str, Calibration] = {}
        for tower in towers:
            streams = Calibration(self.task, tower, batches[0], self.shelf, batches[1], self.towers)
            streams.earlier = dict(done)
            yield Operation(
                self.patients[tower.name], streams, design.blocks[tower.name], None if tower.scope else width, care
            )
            streams.discard("middle", "goal")
            done[tower.name] = streams
        for streams in done.values():
            streams.discard("original", "pruned")

    def _describe(self, design: Design, width: Plan | None) -> str:
        if not design.is_uneven:
            return self.shapes.describe(design.candidate.shape) + " (rotated)" * bool(width and width.bases)
        blocks = [shape for kept in design.blocks.values() for shape in kept.values()]
        widths, heads = ([shape[field] for shape in blocks] for field in (MLP, HEADS))
        even = {f: size for f, size in design.candidate.shape.items() if f.endswith((HIDDEN, LAYERS))}
        return (
            f"{self.shapes.describe(self.structure.shape | even)}, uneven MLPs of {min(widths)} to {max(widths)} "
            f"neurons, {min(heads)} to {max(heads)} heads"
        )

    def _say(self, design: Design, width: Plan | None) -> None:
        layers = []
        for tower in self.towers:
            kept, name = design.blocks[tower.name], f"{tower.name} " * (len(self.towers) > 1)
            dropped = [layer for layer in range(self.structure.depth(tower)) if layer not in kept]
            layers.append(f"{name}layers {format_layers(list(kept))} (dropping {format_layers(dropped)})")
        self.progress.say(f"Keeping {', '.join(layers)}: {self._describe(design, width)}")
