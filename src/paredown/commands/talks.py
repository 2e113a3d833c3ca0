"""The defaults and checks for a chat model that sees, and for one that also draws."""

from collections.abc import Sequence
from typing import Any

import torch

from paredown.checkpoint.processors import changed
from paredown.checkpoint.source import Source
from paredown.commands.talk_data import distinct_prompts
from paredown.errors import ParedownError, shareable
from paredown.evaluation.drawings import DEFAULT_JUDGE, Judge
from paredown.hardware import Hardware
from paredown.options import DataOptions, DistillOptions, JobOptions, QuantizeOptions
from paredown.tasks.talks import Listener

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
        if options.questions:
            asked = distinct_prompts(options.questions)
            eye.questions, eye.question_notes = list(map(str, asked.documents)), asked.notes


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


def check_same_images(student: Source, teacher: Source) -> None:
    """Needs their weights."""
    if student.task.draws:
        ours, theirs = (source.read([_CODEBOOK])[_CODEBOOK].float() for source in (student, teacher))
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=0.02, atol=1e-4):
            raise ParedownError(
                f"{student.name} and {teacher.name} have different image tokenizers, so the one cannot learn the "
                "other's drawings. Start from a pruned teacher or from a bare config, or give --draw-share 0."
            )


def choose_judge(eye: Any, options: DataOptions, notes: list[str]) -> Judge | None:
    """The default one is left out where it cannot be had."""
    if not getattr(eye, "draw_share", 0) or options.feature_model == "none":
        return None
    try:
        return Judge(options.feature_model or DEFAULT_JUDGE)
    except ParedownError as error:
        if options.feature_model:
            raise
        notes.append(f"Drawings were not scored. {shareable(error)}.")
        return None
