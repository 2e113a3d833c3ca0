"""Image classifiers that are opaque: any of them can teach or learn, and one with stages can be made smaller."""

from dataclasses import replace
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from paredown.families.common import LABELS
from paredown.family import Family, Stages

_OWN = {"paredown_lenet": "LeNet", "paredown_cifar_resnet": "CifarResNet", "paredown_module": "Wrapped"}


def _resize(config: Any, depths: list[int], widths: list[int]) -> None:
    if hasattr(config, "embedding_size"):  # the stem's, which keeps its ratio to the first stage's
        config.embedding_size = max(1, config.embedding_size * widths[0] // config.hidden_sizes[0])
    config.update({"hidden_sizes": widths} | ({"depths": depths} if depths else {}))


def _by_config(path: str, first: int = 0) -> Stages:
    return Stages(
        lambda model: [path.format(first + number) for number in range(len(getattr(model.config, "depths", ())))],
        lambda model: list(model.config.hidden_sizes),
        _resize,
    )


def _timm_stages(model: Any) -> list[str]:
    return [f"timm_model.layer{number}" for number in range(1, 5)] * (type(model.timm_model).__name__ == "ResNet")


def _timm_widths(model: Any) -> list[int]:
    ends = model.timm_model.feature_info[1:] if _timm_stages(model) else ()
    return [end["num_chs"] // model.timm_model.layer1[0].expansion for end in ends]


def _resize_timm(config: Any, depths: list[int], widths: list[int]) -> None:
    config.model_args = (config.model_args or {}) | {"layers": depths, "channels": widths}


_STAGES = {
    "resnet": _by_config("resnet.encoder.stages.{}.layers"),
    "convnext": _by_config("convnext.encoder.stages.{}.layers"),
    "paredown_cifar_resnet": _by_config("layer{}", first=1),
    "paredown_lenet": _by_config(""),
    "timm_wrapper": Stages(_timm_stages, _timm_widths, _resize_timm),
}
_OPAQUE = Family("image classification", {"labels": LABELS}, (), {})


def opaque_family(model_type: str, kind: str | None) -> Family | None:
    """None unless the model is an image classifier. `kind` is the name of its class, if that is known."""
    known = _OWN.get(model_type) or MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.get(model_type, ())
    kinds = (known,) if isinstance(known, str) else known
    if not kinds or (kind and kind not in kinds):
        return None
    return replace(_OPAQUE, kind=kind or kinds[0], stages=_STAGES.get(model_type))
