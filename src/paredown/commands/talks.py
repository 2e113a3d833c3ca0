"""What commands do differently for a chat model that sees, and for one that also draws."""

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from paredown.checkpoint.processors import changed
from paredown.checkpoint.source import Source
from paredown.data.corpus import HELD_OUT_SHARE, Corpus
from paredown.data.image_files import is_plain_text, read_scenes
from paredown.data.reading import Reading, public_name, read
from paredown.data.samples import digest
from paredown.data.scenes import Scene, to_draw
from paredown.data.subjects import BUILT_IN, drawing_prompts
from paredown.errors import ParedownError
from paredown.evaluation.drawings import DEFAULT_JUDGE, Judge
from paredown.evaluation.talks import drawn_of, questions
from paredown.hardware import Hardware
from paredown.options import DataOptions, DistillOptions, JobOptions, QuantizeOptions
from paredown.progress import Advance
from paredown.shelf import Shelf
from paredown.tasks.sight import Sight, Views
from paredown.tasks.talking import LONGEST, rows_at_once
from paredown.tasks.talks import DRAWING, Listener
from paredown.tuning import strip_attention

_FEW_PROMPTS, _DRAWINGS = 200, 2000  # so few are each drawn several times, to make so many
_COSTLY = 2e10  # operations of a vision tower on one image, from which that may be too much for a CPU
_RARE, _LOOKED_OVER = 0.05, 500  # a share of the data that is too small to count on; the samples that show it
_VISION_WEIGHT = 1.0
_HIDDEN_WEIGHT = 10.0  # behind a frozen tower, the language model must make up for what that has lost
_CODEBOOK = "model.vqmodel.quantize.embedding.weight"


def tiled(sources: Sequence[Source], options: DataOptions, hardware: Hardware, notes: list[str]) -> list[Source]:
    """With processors that all split images, or all do not. The last one's has the say."""
    splits = [
        getattr(s.processor.image_processor, "do_image_splitting", None) if s.task.talks else None for s in sources
    ]
    known = [each for each in splits if each is not None]
    if not known and options.image_splitting == "on" and sources[-1].task.talks:
        raise ParedownError(f"--image-splitting does not apply to {sources[-1].name}, which sees each image whole.")
    affordable = not hardware.is_cpu or isinstance(options, QuantizeOptions)  # which must change nothing else
    wanted = {"on": True, "off": False, "auto": known[-1:] == [True] and affordable}[options.image_splitting]
    if known and known[-1] != wanted:
        notes.append(f"Image splitting was turned {'on' if wanted else 'off'}, also in any processor that is saved.")
    return [
        source if own in (None, wanted) else source.with_processor(changed(source.processor, do_image_splitting=wanted))
        for source, own in zip(sources, splits, strict=True)
    ]


def instruct(eye: Listener, options: DataOptions) -> None:
    eye.caption_prompt, eye.guidance, eye.seed = options.caption_prompt, options.guidance, options.seed
    eye.draw_share = float(options.draw_share if options.draw_share is not None else 0.5 * eye.task.draws)
    eye.asks = isinstance(options, JobOptions)
    if isinstance(options, JobOptions):
        eye.rewrites = options.answers == "teacher"
        eye.questions = _lines(options.questions, None) if options.questions else eye.questions


def read_talks(name: str, source: Source, options: DataOptions, held_out: bool = False) -> Reading:
    if not is_plain_text(name):
        return read_scenes(name, options.column, options.images, held_out, talks=True, draws=source.task.draws)
    if not source.task.draws:
        raise ParedownError(
            f"{name} holds text, and {source.name} needs images. --questions takes what to ask of them."
        )
    return _prompts(name, None)


def readings(
    eye: Listener, options: DataOptions, data: list[Reading], held_out: Sequence[Reading] = ()
) -> list[Reading]:
    """The data, with prompts to draw where it has none."""
    data = data + [_prompts(name, options.column) for name in getattr(options, "prompts", ())]
    scenes: list[Any] = [scene for reading in data for scene in reading.documents]
    if not eye.draw_share and not any(scene.images for scene in scenes):
        raise ParedownError(f"The data has no images, and the model draws none. Give --data: {eye.task.columns}.")
    drawable = sum(bool(scene.captions) * (1 if scene.images else _DRAWINGS) for scene in scenes)
    if eye.draw_share and not eye.supervised and drawable <= _RARE * len(scenes):
        built_in = sorted(map(to_draw, drawing_prompts()), key=lambda scene: digest(scene.key))
        if isinstance(options, JobOptions):
            data.append(Reading(BUILT_IN, list(built_in), []))
        elif not data:  # those that no job learns from
            data.append(Reading(BUILT_IN, list(built_in[: int(len(built_in) * HELD_OUT_SHARE)]), []))
    barred = {scene for reading in held_out for scene in reading.documents}
    return [_repeated(reading, barred) for reading in data] if isinstance(options, JobOptions) else data


def remembers(eye: Listener, options: JobOptions, hardware: Hardware, fresh: bool) -> bool:
    """Whether the vision tower stays as pruning leaves it, so that it need look at each image only once."""
    if (asked := getattr(options, "train_vision", "auto")) != "auto" or fresh:
        return asked == "off"
    vision, text = (part.depth * part.block_count({}) for part in map(eye.structure.part, eye.structure.family.towers))
    looking, reading = 2 * vision * eye.image_patches, 2 * text * eye.text_length
    return hardware.is_cpu and looking > max(_COSTLY, reading)


def talk_defaults(options: JobOptions, eye: Listener, frozen: bool) -> dict[str, Any]:
    if eye.supervised and eye.rewrites:
        raise ParedownError("--answers teacher leaves no labels to learn. Leave it out, or distil with soft labels.")
    if getattr(options, "method", None) == "upop":
        raise ParedownError("--method upop is not for chat models. Leave it out.")
    if getattr(options, "compile", False):
        raise ParedownError("--compile needs rows of one length, which chats about images are not. Leave it out.")
    settled: dict[str, Any] = {"train_vision": "off"} if frozen and hasattr(options, "train_vision") else {}
    if isinstance(options, DistillOptions):
        if frozen and options.vision_weight:
            raise ParedownError("--vision-weight needs a vision tower that learns. Add --train-vision on.")
        matches = bool(options.soft_weight and not options.cache and eye.draw_share < 1)
        usual = {"hidden_weight": _HIDDEN_WEIGHT * frozen, "vision_weight": _VISION_WEIGHT * (not frozen)}
        settled |= {name: weight * matches for name, weight in usual.items() if getattr(options, name) is None}
        settled["prompts"] = []
    return settled


def mix(corpus: Corpus, eye: Listener) -> None:
    """Set the kinds' shares. Processes that have to idle need a validation sample of each kind."""
    corpus.load(_LOOKED_OVER * eye.length)
    examples = {talk.kind: talk for talk in corpus.user}
    if len(examples) > 1:
        corpus.shares = {"": 1 - eye.draw_share, DRAWING: eye.draw_share}
    elif 0 < eye.draw_share < 1:
        lacking = "chats, questions or captions" if DRAWING in examples else "images with captions"
        corpus.notes.append(f"The data has no {lacking}, so only one of the two abilities was trained.")
    corpus.validation += [examples[kind] for kind in sorted(examples.keys() - {t.kind for t in corpus.validation})]


def decoding_steps(talks: Sequence[Any], hardware: Hardware) -> float:
    """For one such sample, on average. Each step is shared by all rows."""
    eye, codes = talks[0].eye, talks[0].eye.patches["vision"]
    drawn = sum(not talk.scene.images for talk in talks if talk.draws)
    answered = sum(len(eye.unanswered_chats(talk)) for talk in talks if not talk.draws)
    return (2 * drawn * codes + answered * LONGEST[hardware.is_cpu]) / rows_at_once(eye, hardware) / len(talks)


def exam_steps(talks: Sequence[Any], options: DataOptions, hardware: Hardware) -> int:
    """For one model, with the samples that the report shows."""
    eye, rows = talks[0].eye, rows_at_once(talks[0].eye, hardware)
    drawing = (1 + math.ceil(2 * len(drawn_of(talks, options, hardware)) / rows)) * eye.patches["vision"]
    return drawing * bool(eye.draw_share) + (1 + math.ceil(len(questions(talks)) / rows)) * LONGEST[hardware.is_cpu]


def check_same_images(student: Source, teacher: Source) -> None:
    """Needs their weights."""
    if student.task.draws:
        ours, theirs = (source.read([_CODEBOOK])[_CODEBOOK].float() for source in (student, teacher))
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=0.02, atol=1e-4):
            raise ParedownError(
                f"{student.name} and {teacher.name} have different image tokenizers, so the one cannot learn the "
                "other's drawings. Start from a pruned teacher or from a bare config, or give --draw-share 0."
            )


@contextmanager
def sights(folder: Path, hardware: Hardware) -> Iterator[Callable[[], Sight]]:
    """Yields what makes one. Two of them get a part of the RAM, and half of the free disk."""
    ram, team = hardware.memory() // 8 if hardware.is_cpu else 2**31, hardware.team.local_size
    with closing(Shelf(ram, folder)) as shelf:
        yield lambda: Sight(shelf, (ram + shutil.disk_usage(folder).free // 2 // team) // 2)


def look(model: Any, sight: Sight, talks: Sequence[Any], hardware: Hardware, advance: Advance) -> None:
    """Ahead of training, whose first steps must take as long as the later ones."""
    with strip_attention(model):
        for talk in talks:
            if picture := not talk.draws and talk.eye.picture(talk):
                Views([picture], talk.eye, hardware, sight).states(model)
            advance(1)


def choose_judge(eye: Any, options: DataOptions, notes: list[str]) -> Judge | None:
    """The default one is left out where it cannot be had."""
    if not getattr(eye, "draw_share", 0) or options.feature_model == "none":
        return None
    try:
        return Judge(options.feature_model or DEFAULT_JUDGE)
    except ParedownError as error:
        if options.feature_model:
            raise
        notes.append(f"Drawings were not scored. {error}")
        return None


def _lines(name: str, column: str | None) -> list[str]:
    return list(dict.fromkeys(chat[-1][1] for chat in read(name, column, prompts=True).documents))  # type: ignore[index]


def _prompts(name: str, column: str | None) -> Reading:
    return Reading(public_name(name), list(map(to_draw, _lines(name, column))), [])


def _repeated(reading: Reading, barred: set[Any]) -> Reading:
    scenes = [scene for scene in reading.documents if isinstance(scene, Scene) and scene not in barred]
    if not 0 < len(scenes) < _FEW_PROMPTS or not all(scene.captions and not scene.images for scene in scenes):
        return reading
    times = math.ceil(_DRAWINGS / len(scenes))
    note = f"{reading.name}: its {len(scenes)} prompts are drawn several times, so held-out drawings share them."
    documents = [to_draw(scene.captions[0], number) for scene in scenes for number in range(times)]
    return replace(reading, documents=list(documents), notes=[*reading.notes, note])
