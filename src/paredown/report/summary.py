"""The before-and-after table, which the terminal, the page and the card share."""

from collections.abc import Callable, Iterator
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
    "accuracy_norm": ("Accuracy, by likelihood per character", "{:.1%}"),
    "answer_accuracy": ("Right answers", "{:.1%}"),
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
    "looping": ("Answers that loop", "{:.0%}"),
    "unended": ("Answers that do not stop", "{:.0%}"),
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
SPEEDS = {"prefill": "Prefill, tokens/s", "decode": "Decode, tokens/s", "samples": "Samples/s"}
_COSTS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "quantization": ("Quantization", str),
    "sparsity": ("Zeros in the blocks", lambda share: share if isinstance(share, str) else f"{share:.0%}"),
    "flops": ("FLOPs for a sample", lambda flops: f"{flops / 1e9:.3g} G"),
    "flops_per_token": ("FLOPs for a token", lambda flops: f"{flops / 1e9:.3g} G"),
    "kv_bytes_per_token": ("KV cache for a token", lambda size: f"{size / 1e3:.3g} kB"),
    "load_seconds": ("Time to load", "{:.2g} s".format),
    "peak_ram_bytes": ("Peak RAM", format_bytes),
    "peak_gpu_bytes": ("Peak GPU memory", format_bytes),
}
_SOAK: dict[str, tuple[str, Callable[[Any], str]]] = {
    "batches": ("Batches", str),
    "failures": ("Failures", str),
    "tokens_per_second": ("Tokens/s", format_count),
    "slowdown": ("Slowdown", "{:+.1%}".format),
    "memory_growth_bytes": ("Memory growth", lambda size: f"{size / 1e6:+.1f} MB"),
}
_UNSHOWN = {"loss", "image_loss"}

Row = list[str]


def summary(record: dict[str, Any], spread: bool = True) -> list[Row]:
    """The first row is the header, and a row of one cell is a heading. A cell's `spread` is on a second line."""
    models = record["models"]
    rows = [["", *(model["name"] for model in models)], *_sizes(models), *_speeds(models), *_shapes(models)]
    for source in dict.fromkeys(name for model in models for name in model.get("quality", {})):
        rows += [f"On {source}{_drawn(record, source)}"], *_quality(record, source)
    rows += _checks(record)
    return rows if spread else [rows[0], *([cell.partition("\n")[0] for cell in row] for row in rows[1:])]


def figure(key: str, value: float) -> str:
    return QUALITY.get(key, (key, "{:.4g}"))[1].format(value)


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _listed(found: list[dict[str, Any]], titles: dict[str, tuple[str, Callable[[Any], str]]]) -> Iterator[Row]:
    for key, (title, form) in titles.items():
        if any(key in each for each in found):
            yield [title, *(form(each[key]) if key in each else "-" for each in found)]


def _sizes(models: list[dict[str, Any]]) -> Iterator[Row]:
    total, stored = models[0]["parameters"], all("disk_bytes" in model for model in models)
    yield ["Parameters", *(f"{format_count(m['parameters'])} ({m['parameters'] / total:.1%})" for m in models)]
    yield [
        "Weights on disk" if stored else "Weights",
        *(format_bytes(m["disk_bytes" if stored else "bytes"]) for m in models),
    ]
    yield from _listed(models, _COSTS)


def _speeds(models: list[dict[str, Any]]) -> Iterator[Row]:
    def cell(speed: dict[str, float]) -> str:
        return f"{rate(speed['median'])}\n{rate(speed['least'])} to {rate(speed['most'])}"

    return _listed([model.get("speed", {}) for model in models], {key: (title, cell) for key, title in SPEEDS.items()})


def _shapes(models: list[dict[str, Any]]) -> Iterator[Row]:
    known = dict.fromkeys(field for model in models for field in model["shape"])
    for config in dict.fromkeys(field.rpartition(".")[0] for field in known):
        for own, title in _SHAPE.items():
            cells = [_size(model, field := f"{config}.{own}".lstrip(".")) for model in models]
            if field in known and (len(set(cells)) > 1 or own in ("num_hidden_layers", "intermediate_size")):
                yield [f"{title} ({config.removesuffix('_config')})" if config else title, *cells]


def _quality(record: dict[str, Any], source: str) -> Iterator[Row]:
    def cell(model: dict[str, Any], key: str) -> str:
        if (value := model.get("quality", {}).get(source, {}).get(key)) is None:
            return "-"
        bounds = model.get("intervals", {}).get(source, {}).get(key)
        return figure(key, value) + (f"\n{figure(key, bounds[0])} to {figure(key, bounds[1])}" if bounds else "")

    present = dict.fromkeys(key for model in record["models"] for key in model.get("quality", {}).get(source, {}))
    first = "first" if record["command"] == "eval" else "original"
    for key in dict.fromkeys([*QUALITY, *present]):
        if key in present and key not in _UNSHOWN:
            title = QUALITY[key][0].format(first=first) if key in QUALITY else key
            yield [title, *(cell(model, key) for model in record["models"])]


def _checks(record: dict[str, Any]) -> Iterator[Row]:
    models = record["models"]
    if all("languages" in model for model in models):
        yield ["Built-in questions: right / in their language / asked"]
        for name in models[0]["languages"]:
            yield [name, *("{right} / {in_language} / {asked}".format(**model["languages"][name]) for model in models)]
        yield from _listed([m["endings"] for m in models], {k: (t, form.format) for k, (t, form) in QUALITY.items()})
    if all("needle" in model for model in models):
        yield [f"Needle in up to {models[0]['needle']['lengths'][-1]:,} tokens"]
        yield [
            "Longest context that passed",
            *(f"{m['needle']['longest']:,}" if m["needle"]["longest"] else "none" for m in models),
        ]
        found = [[each for row in model["needle"]["found"] for each in row] for model in models]
        yield ["Found", *(f"{sum(each)} of {len(each)}" for each in found)]
    if all("soak" in model for model in models):
        yield ["Soak"]
        yield from _listed([model["soak"] for model in models], _SOAK)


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
