"""Segmenter's checkpoints as its authors publish them: checkpoint.pth, with variant.yml beside it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor
from transformers import ViTConfig
from transformers.models.vit.image_processing_pil_vit import ViTImageProcessorPil

from paredown.assembly import assemble
from paredown.checkpoint.opaque import IMAGENET
from paredown.checkpoint.settings import check_sizes
from paredown.checkpoint.shards import open_tensors
from paredown.errors import ParedownError, quoted
from paredown.models import Segmenter, SegmenterConfig

_STATISTICS = {"vit": ((0.5,) * 3, (0.5,) * 3), "deit": IMAGENET}
_MOST_BYTES, _MOST_ALIASES = 100_000, 20  # of variant.yml. Aliases of aliases multiply its size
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
    name = file.absolute().parent.name
    try:
        variant = _read_variant(file.with_name("variant.yml"))
        check_sizes(variant["net_kwargs"], f"The variant.yml of {name}")
        config, statistics = _config(variant), _STATISTICS[variant["net_kwargs"]["normalization"]]
    except ParedownError:
        raise
    except Exception as error:  # config validation raises classes of its own
        raise ParedownError(
            f"The variant.yml of {name} is not Segmenter's: {quoted(error)}. Use the one published with it."
        ) from error
    tensors = dict(_renamed(open_tensors(file, name, inside="model")))
    try:
        model = assemble(Segmenter, config, tensors)
    except AssertionError as error:
        raise ParedownError(f"{name} does not match its variant.yml: {error}. Use both files of one model.") from error
    model.name_or_path = str(file.parent)
    return model, window_processor(*statistics)


def window_processor(mean: Any, deviation: Any) -> Any:
    """It only normalises: an image is segmented in windows, and not squeezed into one."""
    return ViTImageProcessorPil(do_resize=False, image_mean=list(mean), image_std=list(deviation))


def _read_variant(file: Path) -> Any:
    if file.stat().st_size > _MOST_BYTES or (content := file.read_bytes()).count(b"*") > _MOST_ALIASES:
        raise ValueError(f"it has more than {_MOST_BYTES:,} bytes or {_MOST_ALIASES} aliases")
    return yaml.load(content, _Loader)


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
