"""Images that a classifier makes for itself, as the data on which it is pruned."""

import base64
from typing import Any

import torch
from torch import Tensor

from paredown.checkpoint.source import Source
from paredown.classifiers.gallery import describe_supply
from paredown.classifiers.images import Pool, random_shapes
from paredown.classifiers.objective import seeded
from paredown.classifiers.replay import Replay, Settings
from paredown.classifiers.subject import Subject
from paredown.commands.work import Work
from paredown.data.pictures import Picture, picture_of
from paredown.data.reading import Reading
from paredown.data.scenes import Scene
from paredown.data.subjects import drawing_prompts
from paredown.progress import Advance
from paredown.tasks.pixels import to_image
from paredown.tasks.retrieval import Retrieval
from paredown.tasks.seeing import ImagePairs
from paredown.tasks.speaking import VisualQuestions
from paredown.training.curves import watching
from paredown.training.fit import fit
from paredown.training.placement import Placement
from paredown.training.schedule import Schedule

_BUILT_IN = 160  # samples, of which a twentieth is scored
GENERATED = "generated images"
UNKNOWN = "No real image was measured, so the real accuracy is unknown. --eval-data reports it."
_PAINTED, _SHAPES = {True: 16, False: 1024}, {True: 500, False: 4000}  # images, by whether it is a CPU


def paint(teacher: Subject, count: int, seed: int, advance: Advance) -> Replay:
    """A generator that has run without a student until it has finished `count` images."""
    hardware = teacher.hardware
    settings = Settings.of(teacher, None, 16 if hardware.is_cpu else 128)
    steps = settings.round_steps * -(-count // settings.images)
    with seeded(seed, hardware.device) as updates, watching(None, advance) as watch:
        supply = Replay(teacher, None, settings, Pool(2 * steps * settings.images, teacher.pixels.shape))
        fit(supply, updates, [], Schedule(steps), Placement(hardware.device, torch.float32), watch=watch)
    return supply


def invent(work: Work) -> Reading:
    source, hardware, seed = work.source, work.hardware, work.options.seed

    def compute() -> list[str]:
        count = _PAINTED[hardware.is_cpu]
        with work.progress.stage("Generating images", 1.0) as advance:
            supply = paint(Subject(hardware.place_exactly(source.model), source.pixels, hardware), count, seed, advance)
            images = torch.cat([supply.latest(count).cpu(), _shapes(source, _SHAPES[hardware.is_cpu], seed)])
        work.record["generated"] = {"method": "replay", "images": len(images)} | describe_supply(supply, count)
        work.record["notes"] += [UNKNOWN] * (not work.options.eval_data)
        files: list[Any] = [picture_of(to_image(image)).content for image in images]
        return [base64.b64encode(file).decode() for file in files]

    files = map(base64.b64decode, work.once("invented", compute))
    return Reading(GENERATED, [Scene((Picture.of(file, GENERATED),)) for file in files], [])


def placeholders(source: Source) -> Reading:
    """They stand in until there are weights, and are enough to measure what a sample costs."""
    return Reading(GENERATED, [Scene((picture_of(to_image(image)),)) for image in _shapes(source, 8, 0)], [])


def built_in(source: Source) -> Reading:
    """For any model that cannot make data: enough to see how close another is to it."""
    texts = drawing_prompts()[::41][:_BUILT_IN]
    if not source.task.sees:
        return Reading("built-in samples", list(texts), [])
    with seeded(0, cpu := torch.device("cpu")):
        images = (255 * random_shapes(len(texts) + 1, (3, 64, 64), cpu)).byte()
    pictures, each = [picture_of(to_image(image)) for image in images], getattr(source.task, "images", 1)
    captions, asks = isinstance(source.task, Retrieval), isinstance(source.task, VisualQuestions | ImagePairs)
    scenes = (
        Scene(tuple(pictures[n : n + each]), None, (t,) * captions, ((t, ()),) * asks) for n, t in enumerate(texts)
    )
    return Reading("built-in samples", list(scenes), [])


def _shapes(source: Source, count: int, seed: int) -> Tensor:
    with seeded(seed, cpu := torch.device("cpu")):
        return (255 * random_shapes(count, source.pixels.shape, cpu)).byte()
