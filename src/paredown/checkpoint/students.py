"""Image classifiers as students: the built-in ones, and how any takes its teacher's labels, size and normalisation."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paredown.checkpoint.configs import model_class
from paredown.checkpoint.processors import same_pixels
from paredown.checkpoint.source import Source, unwrapped
from paredown.errors import ParedownError, first_line
from paredown.families import family_of

SAME = "same"  # the teacher's own architecture
BUILT_IN: dict[str, tuple[str, dict[str, Any]]] = {
    "lenet5": ("LeNetConfig", {}),
    "lenet5-half": ("LeNetConfig", {"hidden_sizes": [3, 8, 60, 42]}),
    **{f"resnet{6 * n + 2}": ("CifarResNetConfig", {"depths": [n] * 3}) for n in (1, 2, 3, 5, 7, 9, 18)},
}


def is_built_in(name: Any) -> bool:
    return isinstance(name, str) and name in (*BUILT_IN, SAME) and not Path(name).exists()


def built_in_config(name: str) -> Any:
    from paredown import models

    kind, settings = BUILT_IN[name]
    return getattr(models, kind)(num_labels=10, **settings)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Leaves the caller's random numbers as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def new_model(config: Any, kind: str | None, name: str, seed: int, dtype: torch.dtype = torch.float32) -> Any:
    """With random weights. `kind` is the name of its class, if that is not the family's usual one."""
    with seeded(seed):
        try:
            model = model_class(family_of(config.model_type, name, kind), config)._from_config(config, dtype=dtype)
        except (ValueError, RuntimeError, ImportError, TypeError) as error:
            raise ParedownError(f"No model can be built from {name}: {first_line(error)}.") from error
    return model.eval()


def untrained(name: str, seed: int) -> Source:
    """A built-in one for `finetune`: ten classes, on 32 pixels that are normalised like MNIST's or ImageNet's."""
    from paredown.checkpoint.opaque import IMAGENET, resizing_processor

    config = built_in_config(name)
    scale = (0.1307, 0.3081) if config.num_channels == 1 else IMAGENET
    source = Source(
        new_model(config, None, name, seed), None, resizing_processor((config.num_channels, 32, 32), *scale)
    )
    source.name, source.fresh = name, True
    return source


def started_anew(teacher: Source, seed: int) -> Any:
    """A user's own module, with each layer reset as it knows how."""
    model = copy.deepcopy(teacher.model)
    with seeded(seed):
        for layer in unwrapped(model).modules():
            getattr(layer, "reset_parameters", lambda: None)()
    return model


def adopt_classes_and_pixels(config: Any, teacher: Source) -> None:
    theirs, (channels, height, width) = teacher.structure.config, teacher.pixels.shape
    config.id2label, config.label2id, config.num_channels = theirs.id2label, theirs.label2id, channels
    if hasattr(config, "image_size") and (config.image_size, config.image_size) != (height, width):
        config.image_size = height if height == width else [height, width]
    if config.model_type == "timm_wrapper":
        published = getattr(config, "pretrained_cfg", {})
        sized = {"img_size": [height, width]} if published.get("fixed_input_size") else {}
        config.model_args = (config.model_args or {}) | sized | (
            {"in_chans": channels} if channels != 3 else {}
        ) or None
        config.pretrained_cfg = published | _timm_transform(teacher)


def following(student: Source, teacher: Source, seed: int, notes: list[str]) -> Source:
    """A pretrained student with the teacher's labels and processor. Tensors that then change their shape start anew."""
    ours, theirs = student.structure.config, teacher.structure.config
    own = unwrapped(student.skeleton) is not student.skeleton
    alike = ours.num_labels == theirs.num_labels and student.pixels.shape == teacher.pixels.shape
    if alike and ours.id2label == theirs.id2label and same_pixels(student.processor, teacher.processor):
        return student
    if own and not alike:
        raise ParedownError(f"{student.name} gives {ours.num_labels} scores, and its teacher {theirs.num_labels}.")
    adopt_classes_and_pixels(config := copy.deepcopy(ours), teacher)
    if alike:
        model = copy.deepcopy(student.model)
        model.config.update({key: value for key, value in vars(config).items() if not key.startswith("_")})
    else:
        model = new_model(config, student.structure.family.kind, student.name, seed, student.dtype)
        model.name_or_path, shapes = student.location, {key: value.shape for key, value in model.state_dict().items()}
        inherit(
            model, {key: value for key, value in student.model.state_dict().items() if value.shape == shapes.get(key)}
        )
    notes += [f"{student.name} took its teacher's labels, input size and normalisation."] * (not own)
    result = Source(model, None, teacher.processor)
    result.name, result.fresh, result.record = student.name, student.fresh, student.record
    result.new = {name for name, value in model.named_parameters() if value.shape != _shape_in(student, name)}
    return result


@torch.no_grad()
def inherit(model: Any, tensors: Mapping[str, Tensor]) -> None:
    """Each of its tensors takes the leading part of the one of that name."""
    for name, own in model.state_dict().items():
        if name in tensors:
            own.copy_(tensors[name][tuple(map(slice, own.shape))])


def _shape_in(source: Source, name: str) -> tuple[int, ...] | None:
    return source.structure.tensor_shape(name) if name in source.structure.weights else None


def _timm_transform(teacher: Source) -> dict[str, Any]:
    """The teacher's processor in timm's words."""
    processor, shape, (mean, std) = teacher.processor, list(teacher.pixels.shape), teacher.pixels.mean_and_std
    edge = getattr(processor.size, "shortest_edge", None)
    crop = (getattr(processor, "crop_pct", None) or shape[1] / edge) if edge else shape[1] / processor.size.height
    return {
        **{"input_size": shape, "test_input_size": shape, "mean": mean, "std": std},
        **{"crop_pct": crop, "test_crop_pct": crop, "crop_mode": "center" if edge else "squash"},
        "interpolation": "bicubic" if processor.resample == 3 else "bilinear",
    }
