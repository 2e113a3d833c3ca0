"""The before-and-after table, which the terminal, the page and the card share."""

import math
from typing import Any

from paredown.sizes import format_bytes, format_count

_SHAPE = {
    "num_hidden_layers": "Layers",
    "hidden_size": "Hidden width",
    "intermediate_size": "MLP width",
    "num_attention_heads": "Heads",
    "num_key_value_heads": "Key-value heads",
    "head_dim": "Head size",
    "cross_heads": "Cross-attention heads",
    "cross_head_dim": "Cross-attention head size",
    "vocab_size": "Vocabulary",
}
_WAYS = {"image_to_text": "Image to text", "text_to_image": "Text to image"}
QUALITY = {
    "accuracy": ("Accuracy", "{:.1%}"),
    "top5": ("Top-5 accuracy", "{:.1%}"),
    **{f"{way}_r{k}": (f"{title} R@{k}", "{:.1%}") for way, title in _WAYS.items() for k in (1, 5, 10)},
    "cider": ("CIDEr", "{:.3f}"),
    "bleu4": ("BLEU-4", "{:.3f}"),
    "rouge_l": ("ROUGE-L", "{:.3f}"),
    "spice": ("SPICE", "{:.3f}"),
    "vqa_accuracy": ("VQA accuracy", "{:.1%}"),
    "miou": ("mIoU", "{:.1%}"),
    "miou_multi_scale": ("mIoU, multi-scale", "{:.1%}"),
    "pixel_accuracy": ("Pixel accuracy", "{:.1%}"),
    "perplexity": ("Perplexity", "{:,.2f}"),
    "bits_per_byte": ("Bits per byte", "{:.3f}"),
    "kl": ("KL to {first}", "{:.3f}"),
    "top1_agreement": ("Same top choice", "{:.1%}"),
    "same_answer": ("Same answer", "{:.1%}"),
    "answer_overlap": ("Words shared with that answer", "{:.1%}"),
    "image_kl": ("KL of image codes", "{:.3f}"),
    "image_top1_agreement": ("Same top image code", "{:.1%}"),
    "fid": ("FID to real images", "{:.3g}"),
    "fid_to_first": ("FID to drawings of {first}", "{:.3g}"),
    "clip_score": ("CLIP score", "{:.1f}"),
    "diversity": ("Diversity of drawings", "{:.3f}"),
    "image_cosine": ("Cosine of image embeddings", "{:.3f}"),
    "text_cosine": ("Cosine of text embeddings", "{:.3f}"),
}
# What a model is judged by: the first of these that was measured.
MAIN = ("accuracy", "image_to_text_r1", "cider", "vqa_accuracy", "miou", "bits_per_byte", "top1_agreement")
_MUCH_WORSE = 2.0
_MUCH_LESS_ACCURATE = 0.05


def summary(record: dict[str, Any]) -> list[list[str]]:
    """Rows of cells. The first row is the header, and a row of one cell is a heading."""
    models = record["models"]
    total = models[0]["parameters"]
    rows = [
        ["", *(model["name"] for model in models)],
        ["Parameters", *(f"{format_count(m['parameters'])} ({m['parameters'] / total:.1%})" for m in models)],
        ["Weights", *(format_bytes(model["bytes"]) for model in models)],
    ]
    if all("flops" in model for model in models):
        rows.append(["FLOPs for a sample", *(f"{model['flops'] / 1e9:.3g} G" for model in models)])
        rows.append(["Time for a sample", *(f"{1000 * model['seconds_per_sample']:.3g} ms" for model in models)])
    known = dict.fromkeys(field for model in models for field in model["shape"])
    for config in dict.fromkeys(field.rpartition(".")[0] for field in known):
        for own, title in _SHAPE.items():
            cells = [_size(model, field := f"{config}.{own}".lstrip(".")) for model in models]
            if field in known and (len(set(cells)) > 1 or own in ("num_hidden_layers", "intermediate_size")):
                rows.append([f"{title} ({config.removesuffix('_config')})" if config else title, *cells])
    for source in models[0].get("quality", {}):
        rows.append([f"On {source}{_drawn(record, source)}"])
        for key, (title, form) in QUALITY.items():
            values = [model.get("quality", {}).get(source, {}).get(key) for model in models]
            if any(value is not None for value in values):
                title = title.format(first="first" if record["command"] == "eval" else "original")
                rows.append([title, *("-" if value is None else form.format(value) for value in values)])
    return rows


def remarks(record: dict[str, Any]) -> list[str]:
    """The record's notes, after a plain statement of whatever got much worse."""
    before, after = (record["models"][index].get("quality", {}) for index in (0, -1))
    worse = []
    for name, figures in after.items() if record["command"] != "eval" else ():
        was = before[name]
        key = next((key for key in MAIN if key in was and key in figures), None)
        if was.get("bits_per_byte"):
            # For each of the original's tokens, since the vocabulary may have been trimmed.
            ratio = math.exp(min(was["loss"] * (figures["bits_per_byte"] / was["bits_per_byte"] - 1), 700))
            if ratio >= _MUCH_WORSE:
                worse.append(f"Perplexity on {name} is {ratio:.1f} times the original's.")
        elif key and (lost := was[key] - figures[key]) >= _MUCH_LESS_ACCURATE:
            worse.append(f"{QUALITY[key][0]} on {name} is {100 * lost:.0f} points below the original's.")
    return [f"{remark} Train for longer, or keep more of the model." for remark in worse] + record["notes"]


def _drawn(record: dict[str, Any], source: str) -> str:
    protocol = record["protocol"]
    count = protocol.get("held_out", {}).get(source, {}).get("drawings", 0)
    return (
        f" ({count} drawings, scored by {protocol['feature_model']})"
        if count > 1 and "feature_model" in protocol
        else ""
    )


def _size(model: dict[str, Any], field: str) -> str:
    uneven = model.get("uneven", [])
    blocks = [block for tower in uneven.values() for block in tower] if isinstance(uneven, dict) else uneven
    sizes = [block[field] for block in blocks if field in block] or [model["shape"].get(field, "-")]
    return str(sizes[0]) if len(set(sizes)) == 1 else f"{min(sizes)}-{max(sizes)}"
