"""What a student learns from: hard labels, or a teacher's soft ones."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from paredown.distillation.steering import FULL_AT_LOSS, shifts
from paredown.losses import RowLoss, divergence, output_loss
from paredown.options import DistillOptions, TrainOptions
from paredown.tasks import Batch, Task
from paredown.training.objective import Objective, Phase

# A step of AdamW has the size of the learning rate, so the default follows the size of the weights. Those of published
# models differ tenfold, which no fixed rate serves.
_RATE_PER_WEIGHT = 1.2e-3


class Learning(Objective):
    """The cross-entropy with the data's own labels."""

    def __init__(self, student: Any, task: Task, options: TrainOptions) -> None:
        super().__init__()
        self.student, self.task, self.name, self.steering = student, task, "cross_entropy", 0.0
        self.trained = [parameter for parameter in student.parameters() if parameter.requires_grad]
        sizes = torch.stack([weight.detach().square().mean().sqrt() for weight in self.trained if weight.ndim > 1])
        self.learning_rate = options.learning_rate or float(f"{_RATE_PER_WEIGHT * sizes.median().item():.2g}")

    def phases(self) -> list[Phase]:
        return [Phase("student", self.trained, self.learning_rate)]

    def counts(self, batch: Batch) -> dict[str, int]:
        return {self.name: int((batch.labels >= 0).sum())}

    def forward(self, batch: Batch, phase: str | None) -> dict[str, Tensor]:
        def loss_for(rows: slice) -> RowLoss:
            return lambda logits, at: cross_entropy(
                logits.float(), batch.labels[rows][at], ignore_index=-1, reduction="none"
            )

        return {self.name: output_loss(self.task.features(self.student, batch), self.task.head(self.student), loss_for)}


class Distillation(Learning):
    """The divergence between two models' predictions, over their first `classes` classes: heads may be padded."""

    def __init__(
        self, student: Any, teacher: Any, task: Task, classes: int, options: DistillOptions, ends: Collection[int] = ()
    ) -> None:
        super().__init__(student, task, options)
        self.name, self.classes, self.options, self.ends = options.loss, classes, options, ends
        self.teachers = (teacher,)  # not a submodule: it is neither trained, wrapped nor saved
        self.validation_features: dict[int, Tensor] = {}  # by the batch's identity

    def before_training(self, loss: float) -> None:
        self.steering = round(self.options.anti_loop * self.task.generates * min(1.0, loss / FULL_AT_LOSS), 2)

    def counts(self, batch: Batch) -> dict[str, int]:
        return {self.options.loss: len(batch.labels)}

    def forward(self, batch: Batch, phase: str | None) -> dict[str, Tensor]:
        options, task, teacher = self.options, self.task, self.teachers[0]
        taught = self.validation_features.get(id(batch))
        if taught is None:
            with torch.no_grad():
                taught = task.features(teacher, batch)
            if phase is None:
                self.validation_features[id(batch)] = taught

        steer = shifts(batch.samples, self.ends, self.steering) if self.steering and phase else None

        def loss_for(rows: slice) -> RowLoss:
            target = self._head(teacher, taught[rows])
            if steer:
                target = steer.apply(target, rows)
            return lambda logits, at: divergence(
                logits, target[at], options.loss, options.temperature, options.jsd_beta
            )

        features = task.features(self.student, batch)
        return {options.loss: output_loss(features, partial(self._head, self.student), loss_for)}

    def _head(self, model: Any, features: Tensor) -> Tensor:
        logits = self.task.head(model)(features)
        return logits if logits.shape[1] == self.classes else logits[:, : self.classes]
