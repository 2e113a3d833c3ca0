"""Trains a model, on a teacher's predictions or on the data itself, from stored weights to stored weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from paredown.checkpoint.source import Source
from paredown.data.writing import most_rows
from paredown.distillation.cache import Cache
from paredown.distillation.features import Matching, pair
from paredown.distillation.feed import Feed
from paredown.distillation.lessons import Lessons
from paredown.distillation.objective import Distillation, Learning
from paredown.distillation.setup import Setup
from paredown.distillation.student import (
    compile_blocks,
    default_rate,
    finished_tensors,
    save_memory,
    share_frozen,
    working_copy,
)
from paredown.distillation.teacher import Teacher
from paredown.hardware import Hardware
from paredown.options import DistillOptions, TrainOptions
from paredown.plan import Plan
from paredown.processes import ALONE
from paredown.progress import Advance
from paredown.shelf import Shelf
from paredown.tasks.sight import Sight
from paredown.training.checkpoints import Checkpoints
from paredown.training.curves import watching
from paredown.training.fit import History, fit
from paredown.training.placement import Placement
from paredown.training.schedule import Schedule
from paredown.tuning import attention, fuse_norms, release_memory, strip_attention

_SHELF = 4_000_000_000  # bytes of the teacher's streams that may wait in RAM
_STILL_FALLING = 0.99  # the last validation loss, as a share of the one before


@dataclass(frozen=True)
class Training:
    loss: str
    learning_rate: float
    anti_loop: float
    tokens: int
    cached_tokens: int  # for which this process found the teacher's part in the cache
    setup: Setup
    history: History

    def to_json(self) -> dict[str, Any]:
        content = asdict(self)
        content["history"]["clock"] = [round(seconds, 3) for seconds in self.history.clock]
        return content

    @property
    def still_falling(self) -> bool:
        *earlier, (step, loss) = self.history.validation or [(0, 0)]
        return bool(earlier) and step == self.history.kept_step and loss < _STILL_FALLING * earlier[-1][1]


@dataclass(frozen=True)
class Recovery:
    student: Source
    teacher: Source | None  # None in fine-tuning
    plan: Plan | None  # that made the student from the teacher
    options: TrainOptions
    hardware: Hardware
    setup: Setup
    folder: Path  # for its files
    cache: Cache | None = None
    learner: Callable[[Any, Source, TrainOptions, float], Learning] = Learning  # the objective, if there is no teacher
    sights: tuple[Sight | None, Sight | None] = None, None  # the student's and the teacher's

    def run(
        self,
        lessons: Lessons,
        schedule: Schedule,
        checkpoints: Checkpoints,
        advance: Advance,
        say: Callable[[str], None],
    ) -> tuple[Iterator[dict[str, Tensor]], Training]:
        """The trained tensors, and how training went. `advance` is told shares of the whole."""
        setup, team = self.setup, self.hardware.team
        hardware = replace(self.hardware, pass_tokens=setup.pass_tokens)
        validation = self.student.task.batches(lessons.corpus.validation, hardware)
        with ExitStack() as stack:
            objective = self._objective(stack, lessons.width)
            objective.sight = self.sights[0]
            teacher = objective.teacher if isinstance(objective, Distillation) else None
            if teacher and (own_loss := teacher.own_loss(validation)) is not None:
                say(f"The teacher's own loss on the validation data is {own_loss:.3f}")
            writers = ALONE if setup.shard else team
            feed = Feed(lessons, objective, hardware, schedule.steps, writers, self._writing_rows())
            placement = Placement(hardware.device, hardware.dtype, team, setup.shard, setup.offload)
            watch = stack.enter_context(watching(self.options.tensorboard if team.is_chief else None, advance))
            history = fit(objective, feed, validation, schedule, placement, checkpoints, watch)
        release_memory(setup.memory)
        steering, cached = objective.memory.get("steering", 0.0), teacher.cached_tokens if teacher else 0
        tokens = history.counts.get("tokens", 0)
        training = Training(objective.name, objective.learning_rate, steering, tokens, cached, setup, history)
        return finished_tensors(self.student, objective.student), training

    def _writing_rows(self) -> int:
        """For the student's attempts, whose keys and values get half of the memory that training leaves."""
        if not self.student.task.generates:
            return 0
        each = self.student.structure.cache_values(1) * self.hardware.dtype.itemsize
        return most_rows(each, (self.hardware.memory() - self.setup.memory) // 2, self.hardware)

    def _objective(self, stack: ExitStack, width: int) -> Learning:
        student, options = self.student, self.options
        rate = options.learning_rate or default_rate(student)
        model = working_copy(student, self.setup, options.seed)
        self._tune(stack, student, model, width)
        save_memory(student, model, self.setup)
        if not (self.teacher and isinstance(options, DistillOptions)):
            return self.learner(model, student, options, rate)
        teacher = stack.enter_context(
            teaching(self.teacher, self.hardware, self.setup.paged_teacher, self.folder, self.cache)
        )
        teacher.sight = self.sights[1]
        if not self.setup.paged_teacher:
            share_frozen(model, teacher.model)
        self._tune(stack, self.teacher, teacher.model, width)
        structures = student.structure, self.teacher.structure
        towers = range(not self.setup.vision, len(student.structure.family.towers) * options.matches_features)
        matchings = (Matching(*structures, pair(*structures, self.plan, options.seed, n), options, n) for n in towers)
        return Distillation(model, student, options, rate, teacher, *(each for each in matchings if each.terms))

    def _tune(self, stack: ExitStack, source: Source, model: Any, width: int) -> None:
        if isinstance(self.options, DistillOptions) and self.options.attention_weight:
            stack.enter_context(attention(model, "eager"))  # no other kernel gives its maps
        elif self.hardware.is_cpu:
            stack.enter_context(strip_attention(model))
        if self.options.compile:  # which fuses the norms itself, and would compile each block anew for ours
            compile_blocks(source, model, width)
        else:
            fuse_norms(model, source.structure.family.norm_offset)


@contextmanager
def teaching(
    source: Source, hardware: Hardware, paged: bool, folder: Path, cache: Cache | None = None
) -> Iterator[Teacher]:
    ram = _SHELF // (20 if hardware.is_cpu else hardware.team.local_size)
    with source.placed(hardware, not paged) as model, closing(Shelf(ram, folder)) as shelf:
        yield Teacher(model, source, shelf if paged else None, cache)
