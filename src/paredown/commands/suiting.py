"""Which options apply to which kind of model. One that would be ignored is refused."""

from dataclasses import fields

from paredown.checkpoint.source import Source
from paredown.errors import ParedownError
from paredown.options import (
    DRAW_OPTIONS,
    GENERATOR_OPTIONS,
    IMAGE_OPTIONS,
    LANGUAGE_OPTIONS,
    TALK_OPTIONS,
    TEXT_OPTIONS,
    DataOptions,
    JobOptions,
    StudentOptions,
    refuse,
)
from paredown.tasks.segmentation import Segmentation

_WHOLE = {
    *(option.name for option in fields(DataOptions)),
    *("eval_data", "max_memory", "batch_size", "keep", "steps", "max_time", "learning_rate", "warmup_steps"),
    *("weight_decay", "max_grad_norm", "save_every", "resume", "tensorboard", "loss", "temperature", "jsd_beta"),
    *("soft_weight", "hidden_weight", "hidden_loss", "export", "push_to_hub", "public"),
}
_WITH_DATA = {"epochs", "max_samples", "no_augment", "hard_weight"}
_BY_METHOD = {
    "replay": set(GENERATOR_OPTIONS) - {"latent_size"},
    "dafl": set(GENERATOR_OPTIONS) - {"statistics_weight", "disagreement_weight"},
    "noise": set(),
}


def check_suiting(source: Source, options: DataOptions) -> None:
    task = source.task
    also = ("easiest", "cache", "vocab_size") * task.talks + ("prompts",) * task.draws
    unfitting = {
        "reads no images": [
            name for name in IMAGE_OPTIONS if not (task.sees or (task.generates and name == "eval_samples"))
        ],
        "is no language model": LANGUAGE_OPTIONS * (not task.generates),
        "reads images": [name for name in TEXT_OPTIONS if task.sees and name not in also],
        "is no chat model that sees": TALK_OPTIONS * (not task.talks),
        "is a chat model": ("classes", "class_prompt", "no_augment") * task.talks,
        "does not draw": DRAW_OPTIONS * (not task.draws),
    }
    for kind, names in unfitting.items():
        refuse(options, names, f"does not apply to {source.name}, which {kind}")
    if options.multi_scale and not isinstance(task, Segmentation):
        raise ParedownError(f"--multi-scale is for segmentation, which {source.name} does not do. Leave it out.")


def check_suiting_whole(source: Source, options: JobOptions) -> None:
    """For an image classifier that is held whole."""
    suiting, generating = _WHOLE | _WITH_DATA, ("method", *GENERATOR_OPTIONS)
    if not options.data:
        refuse(options, sorted(_WITH_DATA), "needs --data")
    if isinstance(options, StudentOptions):
        suiting |= set(generating)
        refuse(options, generating * bool(options.data), "is for a run without --data")
        unused = [name for name in GENERATOR_OPTIONS if name not in _BY_METHOD[options.method]]
        refuse(options, unused, f"does not go with --method {options.method}")
    others = [option.name for option in fields(options) if option.name not in suiting]
    refuse(options, others, f"does not apply to {source.name}, which is taught as a whole")
