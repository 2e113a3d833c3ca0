"""The data of a chat model that sees: images, chats, and prompts to draw."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from paredown.checkpoint.source import Source
from paredown.data.corpus import HELD_OUT_SHARE, Corpus
from paredown.data.image_files import is_plain_text, read_scenes
from paredown.data.reading import Reading, read
from paredown.data.samples import digest
from paredown.data.scenes import Scene, to_draw
from paredown.data.subjects import BUILT_IN, drawing_prompts
from paredown.errors import ParedownError
from paredown.options import DataOptions, JobOptions
from paredown.tasks.talks import DRAWING, Listener

_FEW_PROMPTS, _DRAWINGS = 200, 2000  # so few are each drawn several times, to make so many
_RARE, _LOOKED_OVER = 0.05, 500  # a share of the data that is too small to count on; the samples that show it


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


def distinct_prompts(name: str, column: str | None = None) -> Reading:
    """Its documents are texts."""
    reading = read(name, column, prompts=True)
    texts = list(dict.fromkeys(chat[-1][1] for chat in reading.documents))  # type: ignore[index]
    repeats = len(reading.documents) - len(texts)
    notes = reading.notes + [f"{reading.name}: {repeats:,} prompts that repeat were used once."] * bool(repeats)
    return Reading(reading.name, list(texts), notes)


def _prompts(name: str, column: str | None) -> Reading:
    reading = distinct_prompts(name, column)
    return replace(reading, documents=[to_draw(str(text)) for text in reading.documents])


def _repeated(reading: Reading, barred: set[Any]) -> Reading:
    scenes = [scene for scene in reading.documents if isinstance(scene, Scene) and scene not in barred]
    if not 0 < len(scenes) < _FEW_PROMPTS or not all(scene.captions and not scene.images for scene in scenes):
        return reading
    times = math.ceil(_DRAWINGS / len(scenes))
    note = f"{reading.name}: its {len(scenes)} prompts are drawn several times, so held-out drawings share them."
    documents = [to_draw(scene.captions[0], number) for scene in scenes for number in range(times)]
    return replace(reading, documents=list(documents), notes=[*reading.notes, note])
