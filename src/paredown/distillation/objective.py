"""What a student learns from: the data's own labels, or a teacher's predictions and features."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paredown.checkpoint.source import Source
from paredown.data.decoding import complete, decode
from paredown.distillation.features import Matching
from paredown.distillation.steering import FULL_AT_LOSS, shifts
from paredown.distillation.teacher import Teacher
from paredown.losses import RowLoss, cross_entropy, embedding_divergence, output_loss, taught_loss
from paredown.options import DistillOptions, TrainOptions
from paredown.taps import record
from paredown.tasks import Batch
from paredown.tasks.sight import Sight, remembered
from paredown.training.objective import Objective, Phase
from paredown.training.optimizers import adamw

_LORA_SCALE = 10  # adapters start at zero and have few values, so they need larger steps
_NEW_SCALE = 3  # so does a new head


class Learning(Objective):
    """The cross-entropy with the data's own labels. `student` is a working copy of `source`."""

    def __init__(self, student: Any, source: Source, options: TrainOptions, learning_rate: float) -> None:
        super().__init__()
        self.student, self.structure = student, source.structure
        self.task: Any = source.task
        self.learning_rate, self.decay = learning_rate, options.weight_decay
        self.name, self.new, self.sparse = "cross_entropy", source.new, bool(source.sparsity)
        self.sight: Sight | None = None  # of its frozen vision tower
        # With small batches, a pretrained model recovers far faster with little momentum.
        self.momentum = min(0.9, max(0.4, 1 - 0.6 * math.sqrt(1024 / int(options.batch_tokens or 1024))))
        self.momentum = 0.9 if source.fresh else self.momentum

    def blocks(self) -> Sequence[nn.Module]:
        towers = self.structure.family.towers[bool(self.sight) :]  # no process knows when another has to look
        return [block for tower in towers for block in self.structure.blocks(self.student, tower)]

    def kind(self, batch: Batch) -> str:
        return "embeddings" if batch.embeds else batch.kind

    def features(self, batch: Batch) -> Tensor:
        return self.task.features(self.student, remembered(batch, self.sight))

    def phases(self) -> list[Phase]:
        trained = {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}
        optimizer = partial(adamw, decay=self.decay, momentum=self.momentum, scales=list(map(self.rate_scale, trained)))
        zeroed = {f"student.{name}" for name in self.structure.matrices if self.sparse}
        sparse = {place for place, name in enumerate(trained) if name in zeroed}
        return [Phase("student", list(trained.values()), self.learning_rate, optimizer, sparse=sparse)]

    def rate_scale(self, name: str) -> float:
        return _LORA_SCALE if ".lora_" in name else _NEW_SCALE if name.removeprefix("student.") in self.new else 1

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"tokens": batch.tokens, _named(self.name, batch): int((batch.labels >= 0).sum())}

    def forward(self, batch: Batch, phase: str | None) -> dict[str, Tensor]:
        def loss(rows: slice, logits: Tensor, at: slice) -> tuple[Tensor, Tensor]:
            values, gradient = cross_entropy(logits, batch.labels[rows][at])
            return values.sum(), gradient

        features, head = self.features(batch), self.task.head(self.student, batch.kind)
        if batch.embeds:
            return {self.name: self.task.contrast(self.student, features, batch)}
        return {_named(self.name, batch): output_loss(features, head, lambda rows: partial(loss, rows))}


class Distillation(Learning):
    """Predictions are compared over their first `classes` classes: heads may be padded.

    Validation is on the predictions alone, at temperature 1, so that no loss on features can hide a worse model.
    """

    entries = ("attempt",)

    def __init__(
        self,
        student: Any,
        source: Source,
        options: DistillOptions,
        learning_rate: float,
        teacher: Teacher,
        *matchings: Matching,
    ) -> None:
        super().__init__(student, source, options, learning_rate)
        self.options, self.teacher, self.ends = options, teacher, teacher.source.ends
        self.matchings: Any = nn.ModuleList(matchings)  # one for each tower
        dim = next((dim for dim in ("labels", "vocab") if dim in source.structure.family.dims), "")
        heads = [each.structure.size(dim) for each in (source, teacher.source)]
        self.classes = heads[0] if heads[0] == heads[1] else min(*heads, len(source.tokenizer))
        weights = {options.loss: options.soft_weight, "cross_entropy": options.hard_weight}
        self.terms = [name for name, weight in weights.items() if weight]  # on the predictions
        self.name = " + ".join(self.terms + [term for matching in matchings for term in matching.terms])

    def rate_scale(self, name: str) -> float:
        if name.startswith("matchings."):
            return self.matchings[int(name.split(".")[1])].learning_rate / self.learning_rate
        return super().rate_scale(name)

    def before_training(self, loss: float) -> None:
        steers = self.task.generates and self.options.soft_weight > 0
        damage = min(1.0, loss / self.options.soft_weight / FULL_AT_LOSS) if steers else 0
        self.memory["steering"] = round(self.options.anti_loop * damage, 2)

    def counts(self, batch: Batch) -> dict[str, int]:
        matchings = (each for each in self.matchings if batch.passes(each.tower))
        features = {term: batch.within(each.tower).tokens for each in matchings for term in each.terms}
        return {_named(term, batch): len(batch.labels) for term in self.terms} | {"tokens": batch.tokens} | features

    def forward(self, batch: Batch, phase: str | None) -> dict[str, Tensor]:
        if not self.matchings or (phase is None and self.terms):
            taught = self.teacher.features(batch, again=phase is None)
            return self._on_predictions(self.features(batch), taught, batch, phase)
        with torch.no_grad(), record(self.teacher.model, *(s for m in self.matchings for s in m.theirs)) as theirs:
            taught = self.teacher.compute(batch)
        with record(self.student, *(site for each in self.matchings for site in each.ours)) as ours:
            features = self.features(batch)
        matchings = (each for each in self.matchings if batch.passes(each.tower))
        losses = {k: v for m in matchings for k, v in m(ours, theirs, batch.within(m.tower).real).items()}
        if self.terms:
            return self._on_predictions(features, taught, batch, phase) | losses
        # A sharded block is gathered for the backward pass only when a gradient reaches its output.
        return {name: loss + 0 * features[0, 0] for name, loss in losses.items()} or {"none": 0 * features[0, 0]}

    def attempt(self, prompts: Sequence[Sequence[int]], limits: Sequence[int], seed: int) -> list[list[int]]:
        """The student's own continuations."""
        return complete(
            decode(self.student, prompts, self.ends, limits, temperature=1, seed=seed, classes=self.classes)
        )

    def _on_predictions(self, features: Tensor, taught: Tensor, batch: Batch, phase: str | None) -> dict[str, Tensor]:
        options, steering = self.options, self.memory.get("steering") if phase else None
        if batch.embeds:
            soft = (
                [options.soft_weight * embedding_divergence(features, taught) @ batch.row_weights]
                if options.soft_weight
                else []
            )
            hard = (
                [options.hard_weight * self.task.contrast(self.student, features, batch)] if options.hard_weight else []
            )
            return dict(zip(self.terms, soft + hard, strict=True))
        steer = shifts(batch.samples, self.ends, steering) if steering else None
        temperature, classes = options.temperature if phase else 1, None if batch.kind else self.classes

        def loss(labels: Tensor, target: Tensor, logits: Tensor, at: slice) -> tuple[Tensor, Tensor]:
            return taught_loss(logits, target[at, :classes], labels[at], options, temperature)

        def loss_for(rows: slice) -> RowLoss:
            target = self.teacher.head(batch)(taught[rows]) if options.soft_weight else taught
            return partial(loss, batch.labels[rows], steer.apply(target, rows) if steer else target)

        terms = output_loss(features, self.task.head(self.student, batch.kind), loss_for, classes)
        return {_named(name, batch): term for name, term in zip(self.terms, terms, strict=True)}


def _named(term: str, batch: Batch) -> str:
    """Each kind has means of its own, so that an image's many codes cannot outweigh an answer's few tokens."""
    return f"{batch.kind} {term}".strip()
