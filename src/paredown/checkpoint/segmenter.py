"""Segmenter's checkpoints as its authors publish them: checkpoint.pth, with variant.yml beside it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor
from transformers import ViTConfig
from transformers.models.vit.image_processing_pil_vit import ViTImageProcessorPil

from paredown.assembly import assemble
from paredown.checkpoint.weights import explained
from paredown.errors import ParedownError, first_line
from paredown.models import Segmenter, SegmenterConfig

_STATISTICS = {"vit": ((0.5,) * 3, (0.5,) * 3), "deit": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}
_HEAD_SIZE = 64  # of the decoder
_NAMES = {
    ".blocks.": ".layers.",
    ".norm1.": ".layernorm_before.",
    ".norm2.": ".layernorm_after.",
    ".attn.proj.": ".attention.o_proj.",
    "encoder.patch_embed.proj.": "encoder.embeddings.patch_embeddings.projection.",
    "encoder.cls_token": "encoder.embeddings.cls_token",
    "encoder.dist_token": "encoder.embeddings.distillation_token",
    "encoder.pos_embed": "encoder.embeddings.position_embeddings",
    "encoder.norm.": "encoder.layernorm.",
    "decoder.proj_dec.": "decoder.projection.",
    "decoder.cls_emb": "decoder.classes",
    "decoder.decoder_norm.": "decoder.layernorm.",
}
_TRANSPOSED = {
    "decoder.proj_patch": "decoder.patch_projection.weight",
    "decoder.proj_classes": "decoder.class_projection.weight",
}


class _Loader(yaml.SafeLoader):
    """The image size is written as a Python tuple."""


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_sequence)


def read_segmenter(file: Path) -> tuple[Any, Any]:
    """The model and its image processor."""
    try:
        variant = yaml.load(file.with_name("variant.yml").read_bytes(), _Loader)
        config, statistics = _config(variant), _STATISTICS[variant["net_kwargs"]["normalization"]]
    except (yaml.YAMLError, LookupError, TypeError) as error:
        raise ParedownError(
            f"The variant.yml beside {file} is not Segmenter's: {first_line(error)}. Use the one published with it."
        ) from error
    with explained(str(file)):
        tensors = dict(_renamed(torch.load(file, "cpu", weights_only=True)["model"]))
    try:
        model = assemble(Segmenter, config, tensors)
    except AssertionError as error:
        raise ParedownError(f"{file} does not match its variant.yml: {error}. Use both files of one model.") from error
    model.name_or_path = str(file.parent)
    return model, window_processor(*statistics)


def window_processor(mean: Any, deviation: Any) -> Any:
    """It only normalises: an image is segmented in windows, and not squeezed into one."""
    return ViTImageProcessorPil(do_resize=False, image_mean=list(mean), image_std=list(deviation))


def _config(variant: Mapping[str, Any]) -> SegmenterConfig:
    net = variant["net_kwargs"]
    if net["decoder"]["name"] != "mask_transformer":
        raise ParedownError(
            f"This Segmenter has the decoder {net['decoder']['name']!r}. Give one with a mask transformer."
        )
    width = net["d_model"]
    shared = {"hidden_size": width, "intermediate_size": 4 * width, "layer_norm_eps": 1e-5}
    window = {"image_size": net["image_size"], "patch_size": net["patch_size"]}
    return SegmenterConfig(
        encoder_config=ViTConfig(
            num_hidden_layers=net["n_layers"], num_attention_heads=net["n_heads"], **shared, **window
        ),
        decoder_config=ViTConfig(
            num_hidden_layers=net["decoder"]["n_layers"], num_attention_heads=width // _HEAD_SIZE, **shared
        ),
        distilled=bool(net.get("distilled")),
        ignore_label=0 if variant.get("dataset_kwargs", {}).get("dataset") == "ade20k" else None,
        num_labels=net["n_cls"],
    )


def _renamed(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors.items():
        for published, ours in _NAMES.items():
            name = name.replace(published, ours)
        if name in _TRANSPOSED:
            yield _TRANSPOSED[name], tensor.T.contiguous()
        elif ".attn.qkv." in name:
            names = (name.replace(".attn.qkv.", f".attention.{letter}_proj.") for letter in "qkv")
            yield from zip(names, (part.clone() for part in tensor.chunk(3)), strict=True)
        elif not re.match(r"encoder\.head(_dist)?\.", name):  # the ImageNet classifier, which nothing calls
            yield name, tensor
