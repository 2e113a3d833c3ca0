"""The training loop: precision, accumulation, clipping, schedule and validation."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paredown.progress import Advance, unwatched
from paredown.training.objective import Objective, Phase

_WARM_UP = 8  # steps
_VALIDATIONS = 4


@dataclass
class History:
    steps: int  # the length of the schedule
    losses: list[dict[str, float]] = field(default_factory=list)  # of each step that was made
    validation: list[tuple[int, float]] = field(default_factory=list)  # (step, loss)
    kept_step: int = 0
    stopped: str | None = None  # why it ended before its schedule


def fit(
    objective: Objective,
    updates: Iterator[Sequence[Any]],
    validation: Sequence[Any],
    steps: int,
    dtype: torch.dtype,
    deadline: float | None = None,
    advance: Advance = unwatched,
) -> History:
    """Train for `steps`, or for as many as the first steps' timing says will end by `deadline` (of `time.monotonic`).

    `updates` yields the batches of each step, and `advance` is told shares of the whole. Afterwards the objective
    holds the step that it keeps, in fp32.
    """
    phases = [_Optimised(phase, dtype) for phase in objective.phases()]
    history, best = History(steps), _Best([master for phase in phases for master in phase.masters])
    clock, shown = [time.monotonic()], 0.0
    best.offer(history, 0, starting_loss := _validate(objective, validation))
    objective.before_training(starting_loss)
    clock.append(time.monotonic())
    for step in itertools.count(1):
        batches = next(updates)
        losses: dict[str, float] = {}
        for phase in phases:
            losses |= phase.update(objective, batches, learning_share(step, history.steps))
        if not all(map(math.isfinite, losses.values())):
            history.stopped = f"the loss was not finite at step {step}"
            break
        objective.after_step(step, history.steps)
        history.losses.append(losses)
        clock.append(time.monotonic())
        if deadline is not None and step <= _held_until(history.steps):
            history.steps = min(steps, _affordable(clock, deadline))
        elif deadline is not None and step < history.steps and clock[-1] > deadline:
            history.stopped = f"its time ran out at step {step}, so the recorded command will train a little longer"
        last = step >= history.steps or history.stopped is not None
        if last or (step > _WARM_UP and step % math.ceil(history.steps / _VALIDATIONS) == 0):
            best.offer(history, step, _validate(objective, validation))
        advance(step / history.steps - shown)
        shown = step / history.steps
        if last:
            break
    if objective.keeps == "best" or len(history.losses) < step:
        best.restore()
    else:
        history.kept_step = step
    for phase in phases:
        phase.finish()
    return history


def learning_share(step: int, steps: int) -> float:
    """A linear warm-up, the peak until a quarter is done, then a cosine decay that stops just short of zero."""
    if step <= (held := _held_until(steps)):
        return min(1.0, step / _WARM_UP)
    return (1 + math.cos(math.pi * (step - held) / (steps + 1 - held))) / 2


def _held_until(steps: int) -> int:
    """Up to this step no rate depends on `steps`. So `steps` can still be timed, and given later it repeats the run."""
    return max(_WARM_UP, steps // 4)


class _Optimised:
    """A phase in mixed precision: the model computes in `dtype`; gradients add up, and updates are made, in fp32."""

    def __init__(self, phase: Phase, dtype: torch.dtype) -> None:
        self.name, self.parameters, self.peak = phase.name, phase.parameters, phase.learning_rate
        self.masters = [parameter.detach() for parameter in self.parameters]
        self.sums = [torch.zeros_like(master) for master in self.masters]
        for parameter, master, total in zip(self.parameters, self.masters, self.sums, strict=True):
            parameter.data, master.grad = master.to(dtype), total
        self.optimizer = phase.optimizer(self.masters, self.peak)

    def update(self, objective: Objective, batches: Sequence[Any], share: float) -> dict[str, float]:
        counts, means = _total_counts(objective, batches), Counter[str]()
        for number, batch in enumerate(batches):
            losses = {name: total / max(counts[name], 1) for name, total in objective(batch, self.name).items()}
            torch.stack(list(losses.values())).sum().backward(inputs=self.parameters)
            for parameter, total in zip(self.parameters, self.sums, strict=True):
                gradient = total.new_zeros(()) if parameter.grad is None else parameter.grad
                (total.add_ if number else total.copy_)(gradient)
                parameter.grad = None
            means.update({name: loss.item() for name, loss in losses.items()})
        if not torch.nn.utils.clip_grad_norm_(self.masters, 1.0).isfinite():
            return dict.fromkeys(means, math.nan)
        for group in self.optimizer.param_groups:
            group["lr"] = self.peak * share * group.get("scale", 1)
        self.optimizer.step()
        torch._foreach_copy_([parameter.data for parameter in self.parameters], self.masters)
        return dict(means)

    def finish(self) -> None:
        for parameter, master in zip(self.parameters, self.masters, strict=True):
            parameter.data, master.grad = master, None


class _Best:
    """The weights with the least validation loss so far, kept off the device."""

    def __init__(self, masters: list[Tensor]) -> None:
        self.masters, self.loss = masters, math.inf
        self.saved = [master.to("cpu", copy=True) for master in masters]

    def offer(self, history: History, step: int, loss: float) -> None:
        if math.isfinite(loss):
            history.validation.append((step, loss))
        if loss < self.loss:
            self.loss, history.kept_step = loss, step
            for saved, master in zip(self.saved, self.masters, strict=True):
                saved.copy_(master)

    def restore(self) -> None:
        for saved, master in zip(self.saved, self.masters, strict=True):
            master.copy_(saved)


@torch.no_grad()
def _validate(objective: Objective, batches: Sequence[Any]) -> float:
    counts = _total_counts(objective, batches)
    return sum(total.item() / max(counts[name], 1) for b in batches for name, total in objective(b, None).items())


def _total_counts(objective: Objective, batches: Sequence[Any]) -> Counter[str]:
    return sum((Counter(objective.counts(batch)) for batch in batches), Counter())


def _affordable(clock: list[float], deadline: float) -> int:
    """Steps in all. `clock` was read at the start, after the first validation, and after each step so far."""
    made = len(clock) - 2
    timed = made - made // 2  # the later half: the first steps are slow
    left = deadline - clock[-1] - _VALIDATIONS * (clock[1] - clock[0])
    affordable = made + max(0, int(0.97 * left * timed / (clock[-1] - clock[-1 - timed])))
    return affordable if made <= _WARM_UP else max(affordable, 4 * made)
