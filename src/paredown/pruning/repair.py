"""Cuts one block after another, and refits what stays so that the stream follows the original's."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paredown.assembly import resize, skeleton
from paredown.calibration import Calibration, run_branch
from paredown.checkpoint.weights import Read
from paredown.family import Branch, Shape
from paredown.hardware import Hardware
from paredown.plan import Plan, block_key
from paredown.progress import Advance, unwatched
from paredown.pruning.draft import Draft
from paredown.pruning.polish import polish
from paredown.pruning.refit import DAMPING, Refit, Run
from paredown.pruning.survey import Survey, metric_of
from paredown.pruning.width import Narrowing, Width
from paredown.solvers import Surgeon
from paredown.structure import Part, sized_config
from paredown.taps import Site, record

_POLISH_FROM = 16  # tokens for each neuron; with fewer, gradient steps only overfit


class Care(IntEnum):
    """How much is repaired. Each level includes those before it."""

    NONE = 0  # blocks are only cut, and the streams only show what that does
    ATTENTION = 1  # with the readers of a narrowed stream; this needs none of the MLP's large matrices
    MLP = 2
    POLISH = 3


@dataclass(frozen=True)
class Patient:
    """The model that is being pruned."""

    model: Any  # on the device
    part: Part  # one of its towers
    read: Read  # its tensors as they are stored
    hardware: Hardware
    survey: Survey
    seed: int


class Repair:
    """Two streams pass through the tower: the "original" and the "pruned".

    Their difference is the drift, from whatever went earlier. Each block that stays learns to cancel a part of it.
    """

    def __init__(self, patient: Patient, streams: Calibration, width: Width | None, care: Care) -> None:
        self.patient, self.streams, self.width, self.care = patient, streams, width, care
        self.part, self.survey, self.tower = patient.part, patient.survey, patient.part.tower
        *self.attentions, self.mlp = self.tower.branches
        self.originals = self.part.blocks(patient.model)
        self.generator = torch.Generator().manual_seed(patient.seed)
        # Attention's regressions have fewer unknowns than the MLP's, and so need fewer batches.
        stride = streams.tokens // (32 * self.part.size("hidden")) if len(self.attentions) == 1 else 1
        self.few = streams.learning[:: max(1, stride) | (len(streams.balance(streams.all)) > 1)]  # kinds take turns
        self.share = DAMPING[streams.visual].share
        self.indices: dict[str, list[int]] = {}  # of the blocks so far
        self.templates: dict[tuple[int, ...], list[nn.Module]] = {}

    @torch.no_grad()
    def blocks(self, shapes: Mapping[int, Shape], advance: Advance = unwatched) -> Iterator[dict[str, Tensor]]:
        """The tensors of each kept block, under their names in the source. `shapes` has the sizes of each."""
        starts, depth = [*shapes, len(self.originals)], len(self.originals)
        self._advance(range(starts[0]))
        advance(starts[0])
        for number, following in zip(shapes, starts[1:], strict=True):
            tensors = self.patient.read(self.part.whole.names(self.tower, number))
            draft = Draft(self.part, number, tensors, self.patient.hardware, self._templates)
            del tensors
            self.streams.emphasis = self.survey.emphasis(following - 1)
            self._attention(draft, shapes[number])
            self._advance(range(number + 1, following))  # its MLP also stands in for those that are dropped after it
            self._mlp(draft, shapes[number], following - 1, self.share if following < depth else 1.0)
            yield draft.tensors
            advance(following - number)

    def _attention(self, draft: Draft, shape: Shape) -> None:
        """Cut heads and channels. Moves the pruned stream up to the MLP, and the original one past the block."""
        streams, number = self.streams, draft.number
        fewer = [branch for branch in self.attentions if self.part.size(branch.dim, shape) < self.part.size(branch.dim)]
        heads = {branch: Refit(draft, branch, streams, self._metric(number, None)) for branch in fewer if self.care}
        narrowing = Narrowing(self.width, self.originals[number]) if self.width else None
        refits = self.care and bool(heads or narrowing)
        if refits:
            self._watch(number, [*heads.values()], narrowing)
        else:
            self._advance([number])
        for branch in fewer:
            self._cut_heads(draft, branch, shape, heads[branch].surgeon() if heads else None)
        if narrowing:
            narrowing.apply(draft)

        def run(block: nn.Module, index: int) -> Tensor:
            return streams.call_until(block, number, "pruned", index, self.mlp)

        if refits and len(self.attentions) == 1:  # after two, the MLP alone follows the drift
            refit = Refit(draft, self.attentions[0], streams, self._metric(number, self.width))
            refit.follow(run, partial(self._target, "middle"), self.share, self.few)
        self._move(draft, run, "pruned")

    def _mlp(self, draft: Draft, shape: Shape, last: int, share: float) -> None:
        """Cut neurons, and move the pruned stream to where the original one is: after the block `last`."""
        streams, branch, full, size = self.streams, self.mlp, self.part.size("mlp"), self.part.size("mlp", shape)

        def run(block: nn.Module, index: int) -> Tensor:
            return run_branch(block, branch, streams["pruned", index])

        refit = Refit(draft, branch, streams, self._metric(last, self.width)) if self.care >= Care.MLP else None
        if refit:
            refit.follow(run, partial(self._target, "original"), share, streams.learning)
        if size < full:
            polishes = self.care >= Care.POLISH and streams.held_out and streams.tokens >= _POLISH_FROM * size
            if refit and polishes:
                # The whole MLP's output is a better goal than the original's stream, much of whose drift is noise.
                self._move(draft, run, "goal")
            surgeon = refit.surgeon() if refit else None
            (kept,) = self._thin(surgeon, torch.arange(full).view(1, -1, 1), size, self.survey.scores.mlp[draft.number])
            self._cut(draft, branch, surgeon, mlp=kept)
            del surgeon
            if refit and polishes:
                draft.store(polish(draft.module(), branch, refit.metric, streams, self.generator))
        self._move(draft, run, "pruned")

    def _watch(self, number: int, heads: list[Refit], narrowing: Narrowing | None) -> None:
        """Move the original stream through its block, keeping its "middle" and noting what the cuts will need."""
        streams, block, middle = self.streams, self.originals[number], Site(self.mlp.entry, "input")
        sites = [middle, *(site for refit in heads for site in refit.sites), *(narrowing.sites if narrowing else ())]
        for index in streams.all:
            with record(block, *sites) as seen:
                streams["original", index] = streams.call(block, number, streams["original", index], index)
            streams["middle", index], real = seen[middle], streams.batches[index].real
            for refit in heads if index in self.few else ():
                if refit.sites[0] in seen:
                    refit.observe(seen, seen[middle], streams.counted(index))
            if narrowing and index in self.few:
                # Tied embeddings differ from the projected ones. Later, fitting readers to the drift measures worse.
                narrowing.observe(seen, real, streams["pruned", index] if number == 0 else None)

    def _cut_heads(self, draft: Draft, branch: Branch, shape: Shape, surgeon: Surgeon | None) -> None:
        """Whole groups first, and then equally many query heads from each group."""
        part, dim = self.part, branch.dim
        grouping = "kv_heads" if "kv_heads" in part.dims else dim
        heads = torch.arange(part.size(dim)).view(part.size(grouping), -1)
        columns = torch.arange(heads.numel() * part.size(str(branch.head_dim))).view(*heads.shape, -1)
        scores, count = getattr(self.survey.scores, dim)[draft.number][heads], part.size(grouping, shape)
        each = part.size(dim, shape) // count
        (groups,) = self._thin(surgeon, columns.flatten(1)[None], count, scores.topk(each).values.sum(1))
        kept = heads[groups].gather(1, self._thin(surgeon, columns[groups], each, scores[groups]))
        self._cut(draft, branch, surgeon, **{grouping: groups, dim: kept.flatten()})

    def _thin(self, surgeon: Surgeon | None, units: Tensor, keep: int, scores: Tensor) -> Tensor:
        scores = scores.view(units.shape[:2])
        if surgeon is None:
            return scores.topk(keep).indices.sort().values
        return surgeon.thin(units, keep, None if self.survey.method == "obs" else scores)

    def _cut(self, draft: Draft, branch: Branch, surgeon: Surgeon | None, **kept: Tensor) -> None:
        if surgeon:
            draft.store_matrix(branch.output, surgeon.weight)
        indices = {block_key(self.tower, draft.number, dim): units.tolist() for dim, units in kept.items()}
        dims = self.part.dims
        draft.cut(Plan(indices=indices), {dims[dim].field: len(units) for dim, units in kept.items()})
        self.indices |= indices

    def _move(self, draft: Draft, run: Run, into: str) -> None:
        block = draft.module()
        for index in self.streams.all:
            self.streams[into, index] = run(block, index)

    def _target(self, stream: str, index: int) -> Tensor:
        return self.width.project(self.streams[stream, index]) if self.width else self.streams[stream, index]

    def _advance(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.streams.advance(self.originals[number], number, "original")

    def _metric(self, number: int, width: Width | None) -> Tensor:
        sensitivity = self.survey.sensitivity(number).to(self.patient.hardware.device)
        if width:
            sensitivity = width.matrix.T @ sensitivity @ width.matrix
        return metric_of(sensitivity)

    def _templates(self, shape: Shape) -> list[nn.Module]:
        part, config = self.part, self.patient.model.config
        if (key := tuple(shape.values())) in self.templates:
            return self.templates[key]
        if self.tower.resizable and shape != part.shape:
            blocks = copy.deepcopy(self._templates(part.shape))
            for block in blocks:
                resize(block, part.family, self.tower, part.qualified(shape))
        else:
            blocks = part.blocks(skeleton(part.whole.kind, sized_config(part.family, config, part.qualified(shape))))
        return self.templates.setdefault(key, blocks)
