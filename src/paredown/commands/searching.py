"""`--method upop`: the stage in which a job trains its original under masks, and then cuts what they removed."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paredown.checkpoint.source import Source
from paredown.distillation.lessons import Lessons
from paredown.distillation.objective import Learning
from paredown.distillation.recovery import Recovery
from paredown.errors import ParedownError
from paredown.options import TrainOptions
from paredown.plan import Plan
from paredown.progress import Progress
from paredown.pruning.upop import Masks, Ratios
from paredown.surgery import cut
from paredown.taps import tap
from paredown.tasks import Batch
from paredown.training.checkpoints import Checkpoints
from paredown.training.schedule import Schedule

_MASK_RATE, _MOST_MASK_RATE = 2.0, 0.02  # the first is divided by the steps, so that a learnt mask can reach zero


class MaskedLearning(Learning):
    """The task's own loss, under masks that shrink. The taps stay for good: its student is a working copy."""

    keeps = "last"

    def __init__(
        self,
        student: Any,
        source: Source,
        options: TrainOptions,
        rate: float,
        *,
        masks: Masks,
        ratios: Ratios,
        steps: int,
    ) -> None:
        super().__init__(student, source, options, rate)
        self.masks, self.ratios, self.mask_rate = masks, ratios, min(_MOST_MASK_RATE, _MASK_RATE / steps)
        # No parameter, so its gradient is never cleared: that sum over all steps is each entry's score.
        self.gates = torch.ones(len(masks.costs), requires_grad=not masks.learnt)
        self.offsets = nn.Parameter(torch.zeros(len(masks.costs))) if masks.learnt else None  # from 1, for precision
        self.stack = ExitStack()
        self.stack.enter_context(tap(student, masks.taps(lambda output: self.values(output.device))))

    def values(self, device: Any = "cpu") -> Tensor:
        if "gates" in self.memory and self.gates.grad is None:  # a resumed run
            self.gates.data, self.gates.grad = (torch.tensor(self.memory[key]) for key in ("gates", "scores"))
        gates = self.gates.to(device)
        return gates if self.offsets is None else gates * (1 + self.offsets.float().to(device))

    def rate_scale(self, name: str) -> float:
        return self.mask_rate / self.learning_rate if name == "offsets" else super().rate_scale(name)

    def counts(self, batch: Batch) -> dict[str, int]:
        return super().counts(batch) | {"masks": 1}

    def forward(self, batch: Batch, phase: str | None) -> dict[str, Tensor]:
        losses = super().forward(batch, phase)
        if self.offsets is not None and phase:
            sizes, attends = (1 + self.offsets.float()).abs(), self.masks.attends
            losses["masks"] = sizes[attends].mean() + sizes[~attends].mean()
        return losses

    @torch.no_grad()
    def after_step(self, step: int, steps: int) -> None:
        share = self.masks.progress(step, steps)
        if self.offsets is None:
            assert self.gates.grad is not None
            self.gates.copy_(1 - share * self.masks.select(self.gates.grad, share, self.ratios))
        else:
            self.gates.grad = -(1 + self.offsets.float().cpu()).abs()
            if share > self.masks.progress(step - 1, steps):
                self.gates.copy_(~self.masks.select(self.gates.grad, share, self.ratios, gone=self.gates == 0))
        self.memory |= {"gates": self.gates.tolist(), "scores": self.gates.grad.tolist()}


@dataclass
class SearchStage:
    recovery: Recovery  # of the original, with no teacher
    masks: Masks
    lessons: Lessons
    steps: int
    saves: int | None  # steps between checkpoints
    progress: Progress

    def run(self, write: Callable[[dict[str, Tensor]], None]) -> tuple[Plan, dict[str, Any]]:
        """On a grid, each allocation is searched in full, and the least loss on the validation data wins."""
        losses: dict[str, float] = {}
        with self.progress.stage("Searching", len(self.masks.allocations)) as advance:
            for number, (name, ratios) in enumerate(self.masks.allocations.items()):
                made: list[MaskedLearning] = []
                recovery = replace(self.recovery, learner=partial(self._learner, made, ratios))
                checkpoints = Checkpoints(recovery.folder / f"search-{number}", self.saves)
                schedule = Schedule(self.steps, warm_up=max(1, self.steps // 25), between=self.steps)
                groups, training = recovery.run(self.lessons, schedule, checkpoints, advance, self.progress.say)
                if training.history.stopped:
                    raise ParedownError(f"The search failed: {training.history.stopped}. Lower --search-rate.")
                losses[name] = training.history.validation[-1][1]
                if len(self.masks.allocations) > 1:
                    self.progress.say(f"  Validation loss {losses[name]:.3f} with {name}")
                if losses[name] <= min(losses.values()):
                    values, best = made[0].values().detach(), (name, list(groups), training)
        (name, tensors, training), plan = best, self.masks.plan(values)
        for group in tensors:
            write(cut(self.masks.structure, plan, self.masks.folded(values, group)))
        return plan, training.to_json() | {"allocation": name, "validation_losses": losses}

    def _learner(self, made: list[MaskedLearning], ratios: Ratios, *given: Any) -> MaskedLearning:
        made.append(MaskedLearning(*given, masks=self.masks, ratios=ratios, steps=self.steps))
        return made[0]
