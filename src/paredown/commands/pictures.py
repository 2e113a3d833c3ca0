"""What commands do differently for a model that reads images: its data, its defaults and its checks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from paredown.checkpoint.processors import same_pixels
from paredown.checkpoint.source import Source
from paredown.commands.suiting import check_suiting
from paredown.commands.talk_data import read_talks
from paredown.commands.talks import instruct
from paredown.data.image_files import read_classes, read_scenes
from paredown.data.reading import Reading, read
from paredown.data.samples import Encoder
from paredown.errors import ParedownError
from paredown.evaluation.talks import questions
from paredown.evaluation.texts import check_caption_metrics
from paredown.hardware import Hardware
from paredown.options import (
    DataOptions,
    DistillOptions,
    JobOptions,
    given,
)
from paredown.tasks.images import Eye, Shot
from paredown.tasks.retrieval import Retrieval
from paredown.tasks.seeing import ImageClassification
from paredown.tasks.segmentation import Segmentation
from paredown.tasks.speaking import Captioning, VisualQuestions
from paredown.tasks.talks import Listener

T = TypeVar("T", bound=JobOptions)
# Samples, by whether it is a CPU.
_EVALUATED, _VALIDATED = {True: 1000, False: 5000}, {True: 64, False: 512}
_BATCH, _COUPLED_BATCH = {True: 8, False: 64}, {True: 32, False: 128}
_HIDDEN_WEIGHT = 16.0


def reader(source: Source, options: DataOptions, invents: bool = False) -> Callable[..., Reading]:
    """Reads a source of data as this model needs it, once the options are known to suit the model."""
    task = source.task
    check_suiting(source, options)
    if not task.sees:
        return partial(read, column=options.column)
    if source.guessed_pixels and given(options, ("data", "eval_data")):
        raise ParedownError(f"To read images for a {source.name}, give mean= and std=, or processor=.")
    if not (options.data or task.draws or invents):
        raise ParedownError(f"{source.name} cannot make its own data. Give --data: {task.columns}.")  # type: ignore[attr-defined]
    if task.talks:
        return partial(read_talks, source=source, options=options)
    return partial(read_scenes, column=options.column, images=options.images)


def encoder_for(source: Source, length: int, options: DataOptions) -> Encoder:
    if isinstance(encoder := source.encoder(length), Listener):
        instruct(encoder, options)
    elif isinstance(encoder, Eye):
        encoder.classes = read_classes(options.classes) if options.classes else ()
        count = source.structure.shape.get("num_labels")
        if encoder.classes and isinstance(source.task, ImageClassification) and len(encoder.classes) != count:
            raise ParedownError(
                f"--classes lists {len(encoder.classes)} classes, and {source.name} has {count}. List all in order."
            )
        encoder.prompt_form, encoder.augments = options.class_prompt, not getattr(options, "no_augment", False)
    return encoder


def evaluated_tokens(options: DataOptions, eye: Eye, hardware: Hardware) -> int:
    usual = _EVALUATED[hardware.is_cpu] // (10 if eye.task.talks else 1)
    return int(options.eval_tokens or (options.eval_samples or usual) * eye.length)


def validated_tokens(eye: Eye, hardware: Hardware) -> int:
    return _VALIDATED[hardware.is_cpu] // (2 if eye.task.talks else 1) * eye.length


def with_defaults(options: T, eye: Eye, hardware: Hardware, related: bool) -> T:
    """Counts of samples as tokens. `related`: student and teacher cut an image into the same tokens."""
    settled: dict[str, Any] = {"eval_tokens": evaluated_tokens(options, eye, hardware)}
    if hasattr(options, "batch_tokens"):
        settled["batch_tokens"] = options.batch_tokens or batch_size(options, eye, hardware) * eye.length
    if isinstance(options, DistillOptions):
        if options.matches_features and not related:
            raise ParedownError(
                "The student and its teacher cut an image into different tokens. Match predictions alone."
            )
        if options.hidden_weight is None and related and options.soft_weight:
            settled["hidden_weight"] = _HIDDEN_WEIGHT
    return replace(options, **settled)


def batch_size(options: JobOptions, eye: Eye, hardware: Hardware) -> int:
    usual = _COUPLED_BATCH if eye.task.couples and eye.supervised else _BATCH
    return options.batch_size or usual[hardware.is_cpu] * hardware.team.size


def check_same_inputs(student: Source, teacher: Source) -> None:
    if (
        isinstance(task := student.task, Retrieval)
        and len({task.width(each.structure.config) for each in (student, teacher)}) > 1
    ):
        raise ParedownError(
            f"The embeddings of {student.name} and {teacher.name} differ in size, so the one cannot learn the other's. "
            "Start from a pruned teacher, or from a bare config with its embedding size."
        )
    if student.task.talks and (
        student.structure.family is not teacher.structure.family
        or len({each.structure.family.towers[0].tokens(each.structure.config) for each in (student, teacher)}) > 1  # type: ignore[misc]
    ):
        raise ParedownError(
            f"{student.name} and {teacher.name} make different tokens of an image, so they cannot be given the same "
            "inputs. Start from a pruned teacher, or from a config with its model type and image size."
        )
    tokens = [source.tokenizer and source.tokenizer.get_vocab() for source in (student, teacher)]
    if tokens[0] != tokens[1] or not same_pixels(student.processor, teacher.processor):
        what = "tokenizers" if tokens[0] != tokens[1] else "image processors"
        raise ParedownError(
            f"{student.name} and {teacher.name} have different {what}, so they cannot be given the same inputs. "
            "Start from a pruned teacher or from a bare config."
        )


def check_metrics(held_out: Iterable[Sequence[Any]]) -> None:
    """That the held-out samples can be scored."""
    for shots in held_out:
        task = shots[0].eye.task if isinstance(shots[0], Shot) else None
        captions = isinstance(task, Captioning) and not isinstance(task, VisualQuestions)
        if task and task.talks and any(q.references and not q.is_short for q in questions(shots)):
            check_caption_metrics()
        if captions and any(shot.label >= 0 for shot in shots):
            check_caption_metrics()
        for shot in shots if isinstance(task, Segmentation) else ():
            shot.eye.task.classes_of(shot.scene, shot.eye, shot.scene.images[0].rgb().size)


def unwritten(shots: Iterable[Any]) -> list[Shot]:
    """Those for which the original has yet to write something."""
    return [shot for shot in shots if isinstance(shot, Shot) and shot.eye.task.unwritten(shot)]
