"""Soft-label distillation."""

from typing import Any

import torch
from torch import Tensor

from paredown.losses import chunked_sum, divergence
from paredown.options import DistillOptions
from paredown.tasks import Batch, Task
from paredown.training.objective import Objective, Phase

# A step of AdamW has the size of the learning rate, so the default follows the size of the weights. Those of published
# models differ tenfold, which no fixed rate serves.
_RATE_PER_WEIGHT = 3e-3


class Distillation(Objective):
    """The divergence between two models' predictions, over their first `classes` classes: heads may be padded."""

    def __init__(self, student: Any, teacher: Any, task: Task, classes: int, options: DistillOptions) -> None:
        super().__init__()
        self.student, self.task, self.classes, self.options = student, task, classes, options
        self.teachers = (teacher,)  # not a submodule: it is neither trained, wrapped nor saved
        self.validation_features: dict[int, Tensor] = {}  # by the batch's identity
        self.trained = [parameter for parameter in student.parameters() if parameter.requires_grad]
        sizes = torch.stack([weight.detach().square().mean().sqrt() for weight in self.trained if weight.ndim > 1])
        self.learning_rate = options.learning_rate or float(f"{_RATE_PER_WEIGHT * sizes.median().item():.2g}")

    def phases(self) -> list[Phase]:
        return [Phase("student", self.trained, self.learning_rate)]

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

        def loss(features: Tensor, rows: slice) -> Tensor:
            logits, target = task.head(self.student)(features), task.head(teacher)(taught[rows])
            logits, target = (x if x.shape[1] == self.classes else x[:, : self.classes] for x in (logits, target))
            return divergence(logits, target, options.loss, options.temperature, options.jsd_beta)

        return {options.loss: chunked_sum(task.features(self.student, batch), loss)}
