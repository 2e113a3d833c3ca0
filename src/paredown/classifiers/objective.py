"""A student learns from a supply of images: the teacher's predictions and features, or the images' own labels."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paredown.classifiers.subject import Grid, Seen, Subject
from paredown.classifiers.supply import Examples, Supply
from paredown.losses import output_loss, taught_loss
from paredown.options import DistillOptions
from paredown.training.objective import Objective, Phase
from paredown.training.optimizers import Muon
from paredown.training.schedule import Schedule

_LEAST_FOR_NORMS = 16  # images in a batch. With fewer, trained batch norms keep their statistics
_NEW_RATE = 3e-3  # for the random weights in a student that is otherwise trained


class Teaching(Objective):
    """Its batch is the number of the step, or for validation a list of examples.

    Features are matched where both models have some on the same grid. A `fresh` student reaches the teacher's through
    projections, which are not exported.
    """

    def __init__(
        self,
        student: Subject,
        teacher: Subject | None,
        supply: Supply,
        options: DistillOptions,
        schedule: Schedule,
        fresh: bool,
        optimizer: Callable[[Sequence[Tensor], float], torch.optim.Optimizer] | None = None,
    ) -> None:
        super().__init__()
        self.model, self.supply, self.student, self.teacher = student.model, supply, student, teacher
        self.options, self.schedule, self.fresh, self.optimizer = options, schedule, fresh, optimizer
        self.memory, self.keeps = supply.memory, supply.keeps
        self.memory["hints"] = 1.0
        self.renews_norms = fresh or (options.batch_size or 0) >= _LEAST_FOR_NORMS
        self.grids = _shared_grids(student, teacher, options.hidden_loss) if teacher and options.hidden_weight else []
        if teacher and not (fresh or options.hard_weight):
            equal = _freeze_what_is_equal(student, teacher)
            self.grids = [grid for grid in self.grids if grid not in equal] or self.grids
        self.projections = nn.ModuleList(self._projections(teacher) if teacher else ())
        weights = {options.loss: options.soft_weight, "cross_entropy": options.hard_weight}
        self.terms = [name for name, weight in weights.items() if weight]
        self.name = " + ".join(self.terms + [f"hidden_{options.hidden_loss}"] * bool(self.grids))

    def phases(self) -> list[Phase]:
        parameters, decay = [*self.student.trained, *self.projections.parameters()], self.options.weight_decay
        # A model that learns from labels alone may become a teacher, and one that Muon has trained is a harder one.
        weights = {id(weight) for name, weight in self.student.matrices.items() if name != self.student.head}
        matrices = [index for index, parameter in enumerate(parameters) if id(parameter) in weights and self.teacher]
        rate, new = (
            self.options.learning_rate or 0,
            {*map(id, self.projections.parameters()), *map(id, self.student.new)},
        )
        scales = [max(1, _NEW_RATE / rate) if id(parameter) in new else 1 for parameter in parameters]
        usual = partial(Muon, matrices=matrices, decay=decay, scales=scales, dtype=self.student.hardware.dtype)
        optimizer: Any = self.optimizer or usual
        return [*self.supply.phases(), Phase("student", parameters, rate, optimizer, self.supply.repeats)]

    def statistics(self) -> dict[str, Tensor]:
        return {f"statistics.{name}": buffer for name, buffer in self.model.named_buffers()}

    def stores(self) -> dict[str, Tensor]:
        return self.supply.stores()

    def counts(self, batch: Any) -> dict[str, int]:
        return {"images": self.supply.repeats * (self.options.batch_size or 0)}

    def forward(self, batch: Any, phase: str | None) -> dict[str, Tensor]:
        if (learns := self.renews_norms and phase == "student") != self.model.training:
            self.student.train(learns)
        if phase is None:
            sums = sum(self._losses(part, validating=True).sum() * len(part.inputs) for part in batch)
            return {"validation": torch.as_tensor(sums / sum(len(part.inputs) for part in batch))}
        if phase != "student":
            return self.supply(batch, phase)
        losses = self._losses(self.supply.examples(self.options.batch_size or 0))
        return dict(zip(self.name.split(" + "), losses, strict=True))

    def after_step(self, step: int, steps: int) -> None:
        """Features lead the way, and then fade with the rate: a narrow student cannot match answers and features."""
        if self.fresh and self.terms and step > self.schedule.held_until(steps):
            self.memory["hints"] = self.schedule.learning_share(step, steps)

    def _losses(self, examples: Examples, validating: bool = False) -> Tensor:
        options, grids = self.options, [] if validating and self.terms else self.grids
        with torch.no_grad():
            taught = examples.taught or (self.teacher and self.teacher(examples.inputs, grids))
        seen, losses = self.student(examples.inputs, grids), []
        target, temperature = (taught or seen).logits, 1 if validating else options.temperature

        def loss(rows: slice, logits: Tensor, at: slice) -> tuple[Tensor, Tensor]:
            labels = target if examples.labels is None else examples.labels
            return taught_loss(logits, target[rows][at], labels[rows][at], options, temperature)

        if self.terms:
            losses.append(output_loss(seen.logits, nn.Identity(), lambda rows: partial(loss, rows)) / len(target))
        if taught and grids:
            losses.append(self._hints(seen, taught)[None] * (options.hidden_weight or 0) * self.memory["hints"])
        return torch.cat(losses)

    def _hints(self, seen: Seen, taught: Seen) -> Tensor:
        losses = []
        for grid, projection in zip(self.grids, self.projections, strict=True):
            ours, theirs = projection(seen.features[grid].float()), taught.features[grid].float()
            if self.options.hidden_loss == "cosine":
                losses.append(1 - nn.functional.cosine_similarity(ours, theirs, dim=-1).mean())
            else:
                losses.append(nn.functional.mse_loss(ours, theirs) / theirs.var().clamp(min=1e-12))
        return torch.stack(losses).mean()

    @torch.no_grad()
    def _projections(self, teacher: Subject) -> Iterator[nn.Module]:
        ours, theirs = (subject(subject.blank, self.grids).features for subject in (self.student, teacher))
        related = self.model.config.model_type == teacher.model.config.model_type and not self.fresh
        for narrow, wide in ((ours[grid].shape[-1], theirs[grid].shape[-1]) for grid in self.grids):
            yield nn.Identity() if related and narrow == wide else nn.Linear(narrow, wide)


def _freeze_what_is_equal(student: Subject, teacher: Subject) -> list[Grid]:
    """Layers that give just the teacher's features can only get worse, and so can its head. Returns their grids."""
    inputs, grids = torch.randn_like(student.blank), [grid for grid in student.sites if grid in teacher.sites]
    ours, theirs = (subject(inputs, grids).features for subject in (student, teacher))
    equal = [grid for grid in grids if torch.equal(ours[grid], theirs[grid]) and ours[grid].requires_grad]
    if equal:
        slopes = torch.autograd.grad([ours[grid].sum() for grid in equal], student.trained, allow_unused=True)
        for parameter, slope in zip(student.trained, slopes, strict=True):
            parameter.requires_grad_(slope is None)
    heads: Any = [subject.model.get_submodule(subject.head) for subject in (student, teacher)]
    if student.head and teacher.head and len(equal) < len(grids) and torch.equal(heads[0].weight, heads[1].weight):
        heads[0].requires_grad_(False)
    return equal


def _shared_grids(student: Subject, teacher: Subject, loss: str) -> list[Grid]:
    grids = [grid for grid in student.sites if grid in teacher.sites]
    return [grids[(len(grids) - 1) // 2]] if loss == "hint" and grids else grids


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[Callable[[int], Iterator[list[int]]]]:
    """Yields the updates for `fit`. Each step seeds torch anew, so a resumed run draws what an unbroken one would."""

    def reseed(step: int) -> list[int]:
        torch.default_generator.manual_seed(number := hash((seed, step)) % 2**63)
        if device.type != "cpu":
            with torch.accelerator.device_index(device.index):
                torch.get_device_module(device).manual_seed(number)
        return [step]

    with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
        reseed(-1)
        yield lambda done: map(reseed, itertools.count(done))
