"""What commands do differently for a model that reads images: its data, its defaults and its checks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from paredown.checkpoint.processors import same_pixels
from paredown.checkpoint.source import Source
from paredown.data.image_files import read_classes, read_scenes
from paredown.data.reading import Reading, read
from paredown.data.samples import Encoder
from paredown.errors import ParedownError
from paredown.evaluation.texts import check_caption_metrics
from paredown.hardware import Hardware
from paredown.options import IMAGE_OPTIONS, TEXT_OPTIONS, DataOptions, DistillOptions, JobOptions, flag, given
from paredown.progress import Advance
from paredown.tasks.images import Eye, Shot
from paredown.tasks.retrieval import Retrieval
from paredown.tasks.seeing import ImageClassification
from paredown.tasks.segmentation import Segmentation
from paredown.tasks.speaking import Captioning, VisualQuestions, written_key

T = TypeVar("T", bound=JobOptions)
# Samples, by whether it is a CPU.
_EVALUATED, VALIDATED = {True: 1000, False: 5000}, {True: 64, False: 512}
_BATCH, _COUPLED_BATCH = {True: 8, False: 64}, {True: 32, False: 128}
_HIDDEN_WEIGHT = 16.0


def reader(source: Source, options: DataOptions) -> Callable[..., Reading]:
    """Reads a source of data as this model needs it, once the options are known to suit the model."""
    task = source.task
    if unfit := given(options, TEXT_OPTIONS if task.sees else IMAGE_OPTIONS):
        kind = "reads images" if task.sees else "reads no images"
        raise ParedownError(f"{flag(unfit[0])} does not apply to {source.name}, which {kind}. Leave it out.")
    if options.multi_scale and not isinstance(task, Segmentation):
        raise ParedownError(f"--multi-scale is for segmentation, which {source.name} does not do. Leave it out.")
    if not task.sees:
        return partial(read, column=options.column)
    if not options.data:
        raise ParedownError(f"{source.name} cannot make its own data. Give --data: {task.columns}.")  # type: ignore[attr-defined]
    return partial(read_scenes, column=options.column, images=options.images)


def encoder_for(source: Source, length: int, options: DataOptions) -> Encoder:
    if isinstance(encoder := source.encoder(length), Eye):
        encoder.classes = read_classes(options.classes) if options.classes else ()
        count = source.structure.shape.get("num_labels")
        if encoder.classes and isinstance(source.task, ImageClassification) and len(encoder.classes) != count:
            raise ParedownError(
                f"--classes lists {len(encoder.classes)} classes, and {source.name} has {count}. List all in order."
            )
        encoder.prompt_form, encoder.augments = options.class_prompt, not getattr(options, "no_augment", False)
    return encoder


def evaluated_tokens(options: DataOptions, eye: Eye, hardware: Hardware) -> int:
    return int(options.eval_tokens or (options.eval_samples or _EVALUATED[hardware.is_cpu]) * eye.length)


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
        if captions and any(shot.label >= 0 for shot in shots):
            check_caption_metrics()
        for shot in shots if isinstance(task, Segmentation) else ():
            shot.eye.task.classes_of(shot.scene, shot.eye, shot.scene.images[0].rgb().size)


def unwritten(shots: Iterable[Any]) -> list[Shot]:
    """Each with only those of its prompts that still lack a text."""
    found = ((shot, shot.eye.task.unwritten(shot)) for shot in shots if isinstance(shot, Shot))
    return [replace(shot, texts=tuple((prompt, None) for prompt in prompts)) for shot, prompts in found if prompts]


def write_texts(model: Any, shots: Sequence[Shot], hardware: Hardware, advance: Advance) -> dict[str, str]:
    """The model's captions or answers, as `Eye.written` holds them."""
    written, task, count = dict[str, str](), shots[0].eye.task, max(1, 4 * hardware.pass_tokens // len(shots[0]))
    assert isinstance(task, Captioning)
    for some in (shots[start : start + count] for start in range(0, len(shots), count)):
        keys = (written_key(shot, prompt) for shot in some for prompt, _ in shot.texts)
        written |= dict(zip(keys, task.write(model, some, hardware), strict=True))
        advance(len(some))
    return written
