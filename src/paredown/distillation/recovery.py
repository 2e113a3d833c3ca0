"""Trains a model, on a teacher's predictions or on the data itself, from stored weights to stored weights."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from paredown.checkpoint.source import Source, check_comparable
from paredown.data.corpus import Corpus
from paredown.data.decoding import end_tokens
from paredown.data.samples import take
from paredown.distillation.objective import Distillation, Learning
from paredown.errors import ParedownError
from paredown.hardware import Hardware
from paredown.options import DistillOptions, TrainOptions
from paredown.progress import Advance, unwatched
from paredown.tasks import Batch, Task
from paredown.training.fit import History, fit
from paredown.tuning import strip_attention


@dataclass(frozen=True)
class Training:
    loss: str
    learning_rate: float
    anti_loop: float
    tokens: int
    history: History

    def notes(self) -> list[str]:
        history, notes = self.history, []
        if history.stopped:
            notes.append(f"Training stopped early: {history.stopped}.")
        if history.kept_step == 0:
            notes.append(
                "Training did not help on the validation data, so the model from before it was kept. "
                "Try more data or a lower --learning-rate."
            )
        elif history.kept_step < len(history.losses):
            notes.append(f"Validation was best at step {history.kept_step}, so that step's weights were kept.")
        return notes


def check_pair(student: Source, teacher: Source) -> None:
    check_comparable([teacher, student])
    if student.tokenizer.get_vocab() != teacher.tokenizer.get_vocab():
        raise ParedownError(
            f"{student.name} and {teacher.name} have different tokenizers, so their predictions cannot be compared. "
            "Choose a teacher with the student's tokenizer, or train the student on text that this teacher wrote."
        )


def recover(
    student: Source,
    teacher: Any,
    corpus: Corpus,
    options: TrainOptions,
    hardware: Hardware,
    *,
    steps: int,
    batch_tokens: int,
    deadline: float | None = None,
    advance: Advance = unwatched,
) -> tuple[dict[str, Tensor], Training]:
    """The trained tensors of `student`. `teacher` is already on the device, and is not used in fine-tuning."""
    structure, task = student.structure, student.task
    # The vocabulary matrices stay frozen: a short run sees few of their rows, and would pull those away from the rest.
    trained = [name for name, weight in structure.weights.items() if not weight.dims & {"vocab", "labels"}]
    model = hardware.place(student.model, trained)
    objective: Learning = Learning(model, task, options)
    if isinstance(options, DistillOptions):
        heads = model.config.vocab_size, teacher.config.vocab_size
        classes = heads[0] if heads[0] == heads[1] else min(*heads, len(student.tokenizer))
        ends = end_tokens(teacher, student.tokenizer) if task.generates else set()
        objective = Distillation(model, teacher, task, structure.shape.get("num_labels", classes), options, ends)
    given = 0  # tokens

    def updates(batches: Iterator[Batch]) -> Iterator[list[Batch]]:
        nonlocal given
        for step in itertools.count(1):
            update: list[Batch] = []
            while not update or given < (step - 0.5) * batch_tokens:  # what one step takes extra, the next spares
                update.append(next(batches))
                given += update[-1].tokens
            yield update

    passes = replace(hardware, pass_tokens=min(hardware.pass_tokens, batch_tokens))
    stream = _batches(corpus, task, passes, random.Random(options.seed))
    validation = task.batches(corpus.validation, hardware)
    with strip_attention(objective.student):
        history = fit(objective, updates(stream), validation, steps, hardware.dtype, deadline, advance)
    stored = {name: parameter.detach() for name, parameter in student.model.named_parameters()}
    stored |= {name: model.get_parameter(name).detach().to(stored[name]) for name in trained}
    return stored, Training(objective.name, objective.learning_rate, objective.steering, given, history)


def _batches(corpus: Corpus, task: Task, hardware: Hardware, rng: random.Random) -> Iterator[Batch]:
    """Many steps' samples are batched at once, so that each batch is full and has rows of like length."""
    samples = corpus.endless(rng)
    while True:
        batches = task.batches(take(samples, 12 * hardware.pass_tokens), hardware)
        yield from rng.sample(batches, len(batches))
