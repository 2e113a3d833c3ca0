"""Tiny models that read images, and pictures with something to learn: a square of some colour, left or right."""

import io
import itertools
import json
import random

import pyarrow
import pyarrow.parquet
import torch
import transformers
from PIL import Image, ImageDraw
from transformers import BertTokenizer
from transformers.models.vit.image_processing_pil_vit import ViTImageProcessorPil

from paredown.models import BlipForImagePairs, BlipPairConfig, Segmenter, SegmenterConfig

COLOURS = ["red", "green", "blue", "yellow", "white", "purple"]
WORDS = "a photo of picture the in on and or with square is what colour which side left right first same both . ?"
QUICK = {"quiet": True, "device": "cpu", "dtype": "float32"}
SIDE = 16

_TOWER = {"num_hidden_layers": 3, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 128}
_VISION = _TOWER | {"image_size": SIDE, "patch_size": 4, "initializer_range": 0.1}
_IDS = {"pad_token_id": 0, "bos_token_id": 4, "eos_token_id": 3, "sep_token_id": 3}
_TEXT = _TOWER | _IDS | {"vocab_size": 40, "max_position_embeddings": 12, "initializer_range": 0.1}
_BOTH = {"vision_config": _VISION, "text_config": _TEXT}
_CLASSES = {"id2label": dict(enumerate(COLOURS))}
_BLIP = _BOTH | {"image_text_hidden_size": 16, "initializer_range": 0.1}
MODELS = {
    "vit": (transformers.ViTForImageClassification, transformers.ViTConfig, _VISION | _CLASSES),
    "deit": (transformers.DeiTForImageClassification, transformers.DeiTConfig, _VISION | _CLASSES),
    "distilled deit": (transformers.DeiTForImageClassificationWithTeacher, transformers.DeiTConfig, _VISION | _CLASSES),
    "clip": (transformers.CLIPModel, transformers.CLIPConfig, _BOTH | {"projection_dim": 16}),
    "siglip": (transformers.SiglipModel, transformers.SiglipConfig, _BOTH),
    "blip retrieval": (transformers.BlipForImageTextRetrieval, transformers.BlipConfig, _BLIP),
    "blip captions": (transformers.BlipForConditionalGeneration, transformers.BlipConfig, _BLIP),
    "blip questions": (transformers.BlipForQuestionAnswering, transformers.BlipConfig, _BLIP),
    "blip pair": (BlipForImagePairs, BlipPairConfig, _BLIP),
    "segmenter": (
        Segmenter,
        SegmenterConfig,
        {"encoder_config": _VISION, "decoder_config": _TOWER | {"num_hidden_layers": 2}, "num_labels": 7},
    ),
}


def make_tokenizer():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *COLOURS, *WORDS.split()]
    return BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})


def make_processor(name="vit"):
    return ViTImageProcessorPil(size={"height": SIDE, "width": SIDE}, do_resize=name != "segmenter")


def make(name, seed=0, **changes):
    """Its biases and gains are random too: at their initial values, a wrong cut of them would not show."""
    kind, config, settings = MODELS[name]
    torch.manual_seed(seed)
    model = kind(config(**json.loads(json.dumps(settings)) | changes)).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def readers(name):
    return {"processor": make_processor(name)} | ({"tokenizer": make_tokenizer()} if "lip" in name else {})


def save(name, folder, model=None):
    for part in (model or make(name), *readers(name).values()):
        part.save_pretrained(folder)
    return folder


def draw(rng):
    """An image, its mask, its colour's number and its side. The background is class 6 in the mask."""
    colour, side = rng.randrange(len(COLOURS)), rng.choice(["left", "right"])
    image, mask = Image.new("RGB", (24, 20), tuple(rng.choices(range(40), k=3))), Image.new("L", (24, 20), 6)
    left, top = rng.randint(0, 2) + 11 * (side == "right"), rng.randint(2, 7)
    for canvas, fill in ((image, COLOURS[colour]), (mask, colour)):
        ImageDraw.Draw(canvas).rectangle((left, top, left + 10, top + 10), fill)
    return image, mask, colour, side


def encoded(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def rows(name, count, seed=0):
    rng = random.Random(seed)
    for _ in range(count):
        image, mask, colour, side = draw(rng)
        row = {"image": {"bytes": encoded(image)}}
        if name == "segmenter":
            yield row | {"annotation": {"bytes": encoded(mask)}}
        elif name == "blip pair":
            other = next(each for each in (draw(rng) for _ in itertools.count()) if (each[2] < 3) == (colour < 3))
            pair = {"image0": row["image"], "image1": {"bytes": encoded(other[0])}}
            yield pair | {"sentence": "both red or green or blue", "label": str(colour < 3)}
        elif name == "blip questions":
            yield row | {"questions": ["what colour?", "which side?"], "answers": [COLOURS[colour], side]}
        elif "lip" in name:
            yield row | {"captions": [f"a {COLOURS[colour]} square on the {side}", f"{side} is {COLOURS[colour]}"]}
        else:
            yield row | {"label": colour}


def table(path, content):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(content)), path)
    return path
