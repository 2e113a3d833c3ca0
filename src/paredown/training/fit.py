"""The training loop."""

import math
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from paredown.training.checkpoints import Checkpoints
from paredown.training.objective import Objective
from paredown.training.placement import Placement, place, whole
from paredown.training.schedule import Schedule
from paredown.training.update import Pass, Updater

Updates = Callable[[int], Iterator[Sequence[Any]]]  # steps that are done -> this process's batches of each further one


@dataclass
class History:
    steps: int  # the length of the schedule
    losses: list[dict[str, float]] = field(default_factory=list)  # of each step that was made
    validation: list[tuple[int, float]] = field(default_factory=list)  # (step, loss)
    kept_step: int = 0
    stopped: str | None = None  # why it ended before its schedule
    counts: dict[str, int] = field(default_factory=dict)  # the objective's, over all steps
    clock: list[float] = field(default_factory=list)  # seconds after the first validation, and after each step

    def notes(self) -> list[str]:
        notes = [f"Training stopped early: {self.stopped}."] if self.stopped else []
        if self.kept_step == 0:
            notes.append(
                "Training did not help on the validation data, so the model from before it was kept. "
                "Try more data or a lower --learning-rate."
            )
        elif self.kept_step < len(self.losses):
            notes.append(f"Validation was best at step {self.kept_step}, so that step's weights were kept.")
        return notes


def fit(
    objective: Objective,
    updates: Updates,
    validation: Sequence[Any],
    schedule: Schedule,
    placement: Placement,
    checkpoints: Checkpoints | None = None,
    watch: Callable[[History], None] | None = None,
) -> History:
    """Train, from the latest of the `checkpoints` if there is one. `watch` is called after every step.

    Afterwards the objective holds the step that it keeps, in fp32. Without `validation` that can only be the last.
    """
    return _Run(objective, validation, schedule, placement, checkpoints).train(updates, watch)


class _Run:
    def __init__(
        self,
        objective: Objective,
        validation: Sequence[Any],
        schedule: Schedule,
        placement: Placement,
        checkpoints: Checkpoints | None,
    ) -> None:
        place(objective, placement)
        self.objective, self.validation, self.schedule = objective, validation, schedule
        self.team, self.checkpoints = placement.team, checkpoints
        self.updaters = [Updater(phase, placement) for phase in objective.phases()]
        self.weights = {f"{u.name}.{index}": master for u in self.updaters for index, master in enumerate(u.masters)}
        self.weights |= objective.statistics()
        self.history, self.started = History(schedule.steps), time.monotonic()
        self.best: dict[str, Tensor] = {}  # where there are no files to hold them

    def train(self, updates: Updates, watch: Callable[[History], None] | None) -> History:
        if not self._resume():
            self.objective.before_training(self._validate(0))
            self.history.clock.append(self.team.share(time.monotonic() - self.started))
        history, finite = self.history, True
        steps = updates(len(history.losses))
        saves = self.checkpoints is not None and self.checkpoints.every != 0
        with _deferred_signals(saves) as signals:
            while len(history.losses) < history.steps and not history.stopped:
                step = len(history.losses) + 1
                if not (finite := self._step(step, next(steps))):
                    history.stopped = f"the loss was not finite at step {step}"
                    break
                due = self.checkpoints is not None and self.checkpoints.is_due(step)
                seconds, due = self.team.share((time.monotonic() - self.started, due))
                self._keep_time(step, seconds)
                last = step >= history.steps or history.stopped is not None
                if last or self.schedule.validates(step, history.steps):
                    self._validate(step, last)
                if watch:
                    watch(history)
                interrupted = any(self.team.gather(bool(signals)))
                if interrupted or (due and not last):
                    self._save(step)
                if interrupted:
                    raise KeyboardInterrupt
        return self._finish(finite)

    def _step(self, step: int, batches: Sequence[Any]) -> bool:
        """Whether all was finite."""
        history, losses = self.history, dict[str, float]()
        passes, counts = self._agree(batches)
        share = self.schedule.learning_share(step, history.steps)
        for updater in (each for each in self.updaters for _ in range(each.repeats)):
            means, finite = updater.update(self.objective, passes, counts, share, self.schedule.clip)
            parts = self.team.gather(means)
            losses |= {name: sum(part[name] for part in parts) for name in means}
            if not finite or not all(map(math.isfinite, losses.values())):
                return False
        self.objective.after_step(step, history.steps)
        history.losses.append(losses)
        history.counts = dict(Counter(history.counts) + counts)
        return True

    def _agree(self, batches: Sequence[Any]) -> tuple[list[Pass], Counter[str]]:
        """Of each kind, as many passes as the busiest process has, since each waits for all; and all their counts."""
        objective, passes = self.objective, list[Pass]()
        parts = self.team.gather([(objective.kind(batch), objective.counts(batch)) for batch in batches])
        for kind in sorted({kind for part in parts for kind, _ in part}):
            own = [(batch, 1.0) for batch in batches if objective.kind(batch) == kind]
            lacking = max(sum(each == kind for each, _ in part) for part in parts) - len(own)
            idle = [(batch, 0.0) for batch in self.validation if objective.kind(batch) == kind][-1:]
            passes += own + idle * lacking
        return passes, sum((Counter(counts) for part in parts for _, counts in part), Counter())

    def _keep_time(self, step: int, seconds: float) -> None:
        history, limit = self.history, self.schedule.seconds
        history.clock.append(seconds)
        if limit is not None and step <= self.schedule.held_until(history.steps):
            history.steps = self.schedule.affordable(history.clock)
        elif limit is not None and step < history.steps and seconds > limit:
            history.stopped = f"its time ran out at step {step}, so the recorded command will train a little longer"

    @torch.no_grad()
    def _validate(self, step: int, last: bool = False) -> float:
        if not self.validation:
            return math.nan
        history, (passes, counts) = self.history, self._agree(self.team.part(self.validation))
        sums = [(weight, self.objective(batch, None)) for batch, weight in passes]
        own = sum(weight * total.item() / max(counts[name], 1) for weight, part in sums for name, total in part.items())
        loss = sum(self.team.gather(own))
        if step == 0 or loss < min((earlier for _, earlier in history.validation), default=math.inf):
            history.kept_step = step
            if self.checkpoints and not last:
                self.checkpoints.save_best(step, self.weights)
            elif not last:
                self.best = {name: weight.to("cpu", copy=True) for name, weight in self.weights.items()}
        if math.isfinite(loss):
            history.validation.append((step, loss))
        return loss

    def _tensors(self) -> dict[str, Tensor]:
        states = {name: tensor for updater in self.updaters for name, tensor in updater.state().items()}
        return states | self.objective.statistics() | self.objective.stores()

    def _save(self, step: int) -> None:
        assert self.checkpoints
        # Weights that a finite gradient has overflowed end the run at the next step.
        if whole(torch.nn.utils.get_total_norm([w for u in self.updaters for w in u.masters])).isfinite():
            state = {"history": asdict(self.history), "memory": self.objective.memory}
            self.checkpoints.save(step, self._tensors(), state, self.history.kept_step)

    def _resume(self) -> bool:
        if not (state := self.checkpoints and self.checkpoints.load(self._tensors)):
            return False
        self.history = History(**state["history"])
        self.history.validation = [(step, loss) for step, loss in self.history.validation]
        self.objective.memory.update(state["memory"])
        self.started = time.monotonic() - self.history.clock[-1]
        for updater in self.updaters:
            updater.refresh()
        return True

    def _finish(self, finite: bool) -> History:
        history = self.history
        if self.team.size > 1:  # what lies outside the blocks stays gathered after a validation, and would go stale
            self.objective.reshard()  # type: ignore[operator]
        if finite and self.objective.keeps == "last":
            history.kept_step = len(history.losses)
        elif self.validation and (not finite or history.kept_step < len(history.losses)):
            if self.checkpoints:
                self.checkpoints.load_best(history.kept_step, self.weights)
            for name, weight in self.best.items():
                self.weights[name].copy_(weight)
        for updater in self.updaters:
            updater.finish()
        return history


@contextmanager
def _deferred_signals(wanted: bool) -> Iterator[list[int]]:
    """Ctrl-C and a request to terminate are only noted, so that the step can end and be saved. A second one acts."""
    caught: list[int] = []
    kinds = (signal.SIGINT, signal.SIGTERM) if wanted and threading.current_thread() is threading.main_thread() else ()
    first_at = math.inf

    def note(kind: int, _: object) -> None:
        nonlocal first_at
        if time.monotonic() > first_at + 1:  # torchrun repeats at once what the terminal has sent to all
            raise KeyboardInterrupt
        first_at = min(first_at, time.monotonic())
        caught.append(kind)

    before = {kind: signal.signal(kind, note) for kind in kinds}
    try:
        yield caught
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)
