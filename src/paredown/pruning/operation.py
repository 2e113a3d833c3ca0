"""Carries one design out in one tower, and measures the result on the held-out batches."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from paredown.assembly import skeleton
from paredown.calibration import Calibration
from paredown.family import Shape
from paredown.losses import cached_rows, chunks, embedding_divergence, forward_kl, log_probabilities
from paredown.paging import placed
from paredown.plan import Plan
from paredown.progress import Advance, unwatched
from paredown.pruning.pooling import cut_pool
from paredown.pruning.repair import Care, Patient, Repair
from paredown.pruning.width import Ends, Width
from paredown.structure import Structure
from paredown.surgery import cut

_STEP = 0.07  # between the three scales of the final norm that are tried


class Operation:
    """`shapes` has the sizes of each kept block, and `narrowing` the plan for the stream's width."""

    def __init__(
        self,
        patient: Patient,
        streams: Calibration,
        shapes: Mapping[int, Shape],
        narrowing: Plan | None,
        care: Care,
    ) -> None:
        self.patient, self.structure, self.streams, self.shapes = patient, patient.part.whole, streams, shapes
        care = care if streams.learning else Care.NONE  # Janus's vision tower sees nothing if it is only to draw
        self.tower, self.care, self.pooled = patient.part.tower, care, Plan()
        self.layers = Plan({self.tower.name: list(shapes)})
        width = Width(self.structure, narrowing, patient.hardware.device) if narrowing else None
        self.ends = Ends(width, patient.read) if width else None
        if self.ends and care:
            self.ends.repair(patient.model, patient.survey)
        self.repair = Repair(patient, streams, width, care)
        streams.enter(patient.model, "original")
        with self._outer() as model:
            streams.enter(model, "pruned")

    @property
    def plan(self) -> Plan:
        return self.layers | Plan(indices=self.repair.indices) | self.pooled | (self.ends.plan if self.ends else Plan())

    def blocks(self, advance: Advance = unwatched) -> Iterator[dict[str, Tensor]]:
        return map(partial(cut, self.structure, self.layers), self.repair.blocks(self.shapes, advance))

    def tensors(self, outer: Sequence[str], pool: int, advance: Advance = unwatched) -> Iterator[dict[str, Tensor]]:
        """The pruned blocks and then the `outer` tensors, one at a time. Any pool's MLP gets `pool` neurons."""
        yield from self.blocks(advance)
        scale, offset, fitted = self._scale(), self.structure.family.norm_offset, dict[str, Tensor]()
        if self.tower.pool and pool < self.patient.part.size("pool"):
            self.pooled, fitted = cut_pool(self.patient, self.streams, pool, self.care)
        frozen = list(filter(self.structure.family.is_frozen, outer))
        yield self.patient.read(frozen)
        for name in (name for name in outer if name not in frozen):
            tensor = (
                fitted[name] if name in fitted else (self.ends.read if self.ends else self.patient.read)([name])[name]
            )
            if scale != 1 and name.startswith(f"{self.tower.norm}."):
                tensor = ((tensor.float() + offset) * scale - offset).to(tensor.dtype)
            yield {name: tensor}
            del tensor

    def divergences(self, scales: Sequence[float]) -> list[float]:
        """The KL divergence from the original after the last block, with the head's input at each of the `scales`."""
        streams, original, totals = self.streams, self.patient.model, [0.0] * len(scales)
        balance = streams.balance(streams.held_out)
        expected = [streams.leave(original, streams["original", index], index) for index in streams.held_out]
        with self._outer() as model:
            found = [streams.leave(model, streams["pruned", index], index) for index in streams.held_out]
            for index, theirs, ours in zip(streams.held_out, expected, found, strict=True):
                batch = streams.inputs[index]
                head, weight = partial(streams.task.head, kind=batch.kind), balance[batch.kind]
                if batch.embeds:
                    turned = weight * (embedding_divergence(ours, theirs) @ batch.row_weights).item()
                    totals = [total + turned for total in totals]
                    continue
                for rows in chunks(ours):
                    wanted, logits = head(original)(theirs[rows]), [head(model)(ours[rows] * s) for s in scales]
                    for at in chunks(wanted, cached_rows(wanted)):
                        goal = log_probabilities(wanted[at])
                        for number, each in enumerate(logits):
                            totals[number] += weight * forward_kl(log_probabilities(each[at]), goal).sum().item()
        return totals

    def _scale(self) -> float:
        """The final norm restores the stream's size though some of its content is gone, which is overconfident."""
        if not (self.tower.norm and self.streams.held_out):
            return 1.0
        high, middle, low = self.divergences([1, 1 - _STEP, 1 - 2 * _STEP])
        if not (middle < high and high + low > 2 * middle):
            return 1.0
        return max(0.75, 1 - _STEP + _STEP * (low - high) / (2 * (high + low - 2 * middle)))  # the parabola's vertex

    def _outer(self) -> AbstractContextManager[Any]:
        """The pruned model, of which only the parts outside its blocks may be called."""
        if self.ends is None:
            return nullcontext(self.patient.model)
        part = self.patient.part
        whole = {"vocab_size": part.size("vocab"), "num_hidden_layers": part.depth}
        config = self.structure.resized(part.qualified({**next(iter(self.shapes.values())), **whole}), {})
        structure = Structure(self.structure.family, skeleton(self.structure.kind, config))
        return placed(structure, self.ends.read, self.patient.hardware, whole=False)
