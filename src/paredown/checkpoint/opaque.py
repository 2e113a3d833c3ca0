"""What opaque image classifiers need besides transformers: timm's, a published CIFAR ResNet, and any module."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers.models.bit.image_processing_pil_bit import BitImageProcessorPil

from paredown.checkpoint.shards import open_tensors
from paredown.errors import ParedownError, first_line
from paredown.models import CifarResNet, CifarResNetConfig, Wrapped, WrappedConfig
from paredown.models.wrapped import first_output

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # means and deviations
_UNKNOWN = 0.5, 0.25  # from -2 to 2, which holds the inputs of most models


def resizing_processor(shape: Sequence[int], mean: Any, std: Any, **settings: Any) -> Any:
    channels, height, width = shape
    mean, std = (list(each) if isinstance(each, Sequence) else [each] * channels for each in (mean, std))
    usual = {"size": {"height": height, "width": width}, "do_center_crop": False, "do_convert_rgb": channels == 3}
    usual |= {"image_mean": mean, "image_std": std, "resample": Image.Resampling.BILINEAR}
    return BitImageProcessorPil(**usual | settings)


def timm_processor(config: Any) -> Any:
    """timm's evaluation transform, in a form that any student can be saved with."""
    published = config.pretrained_cfg
    shape, mean, std = published["input_size"], published["mean"], published["std"]
    height, width = (math.floor(side / (published.get("crop_pct") or 0.875)) for side in shape[1:])
    squashed = published.get("crop_mode") == "squash" or height != width
    return resizing_processor(
        shape,
        mean,
        std,
        size={"height": height, "width": width} if squashed else {"shortest_edge": height},
        do_center_crop=True,
        crop_size={"height": shape[1], "width": shape[2]},
        resample=Image.Resampling[published.get("interpolation", "bilinear").upper()],
    )


def read_cifar_resnet(file: Path) -> tuple[Any, Any]:
    """The model and its processor, from a file in the layout of akamaster/pytorch_resnet_cifar10."""
    stored = open_tensors(file, "this model", inside="state_dict")
    tensors = {key.removeprefix("module."): tensor for key, tensor in stored.items()}
    ends = {key: len(tensor) for key, tensor in tensors.items() if key.endswith(".conv2.weight")}
    depths = Counter(key.partition(".")[0] for key in ends)
    try:
        stages = [f"layer{number + 1}" for number in range(len(depths))]
        config = CifarResNetConfig(
            depths=[depths[stage] for stage in stages],
            hidden_sizes=[ends[f"{stage}.0.conv2.weight"] for stage in stages],
            num_labels=len(tensors["linear.weight"]),
        )
        (model := CifarResNet(config).eval()).load_state_dict(tensors)
    except (LookupError, RuntimeError) as error:
        raise ParedownError(
            f"{file.name} holds weights alone, and not those of a CIFAR ResNet. Give a folder with config.json, or "
            "pass the model from Python with input_shape=."
        ) from error
    model.name_or_path = str(file)
    return model, resizing_processor((3, 32, 32), *IMAGENET)


def wrap(module: nn.Module, shape: Any, mean: Any = None, std: Any = None, processor: Any = None) -> tuple[Any, Any]:
    """A copy of the module as a transformers model, and its processor."""
    name = type(module).__name__
    if not (isinstance(shape, Sequence) and len(shape) == 3 and shape[0] in (1, 3) and min(shape) > 0):
        raise ParedownError(
            f"For a {name}, give input_shape=(channels, height, width) with 1 or 3 channels, such as (3, 32, 32)."
        )
    if (mean is None) != (std is None) or any(isinstance(v, Sequence) and len(v) != shape[0] for v in (mean, std)):
        raise ParedownError(f"Give both mean= and std=, each as one number or as {shape[0]}, one for each channel.")
    module = copy.deepcopy(module).cpu().eval()
    try:
        with torch.no_grad():
            dtype = next((parameter.dtype for parameter in module.parameters()), None)
            scores = first_output(module(torch.rand(2, *shape, generator=torch.Generator()).to(dtype)))
    except (RuntimeError, TypeError, ValueError) as error:
        raise ParedownError(f"{name} cannot take inputs of the shape {tuple(shape)}: {first_line(error)}.") from error
    if not (dtype and isinstance(scores, Tensor) and scores.ndim == 2 and scores.shape[1] > 1):
        raise ParedownError(f"{name} is no classifier: it must have weights, and give a score for each of its classes.")
    config = WrappedConfig(
        module=name,
        num_labels=scores.shape[1],
        num_channels=shape[0],
        probabilities=bool((scores >= 0).all() and ((scores.float().sum(1) - 1).abs() < 1e-2).all()),
        knows_pixels=mean is not None or processor is not None,
    )
    return Wrapped(config, module), processor or resizing_processor(shape, *(_UNKNOWN if mean is None else (mean, std)))
