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
    "vocab_size": "Vocabulary",
}
_QUALITY = {
    "accuracy": ("Accuracy", "{:.1%}"),
    "perplexity": ("Perplexity", "{:,.2f}"),
    "bits_per_byte": ("Bits per byte", "{:.3f}"),
    "kl": ("KL to {first}", "{:.3f}"),
    "top1_agreement": ("Same top choice", "{:.1%}"),
}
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
    for field, title in _SHAPE.items():
        cells = [_size(model, field) for model in models]
        if len(set(cells)) > 1 or field in ("num_hidden_layers", "intermediate_size"):
            rows.append([title, *cells])
    for source in models[0].get("quality", {}):
        rows.append([f"On {source}"])
        for key, (title, form) in _QUALITY.items():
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
        if was.get("bits_per_byte"):
            # For each of the original's tokens, since the vocabulary may have been trimmed.
            ratio = math.exp(min(was["loss"] * (figures["bits_per_byte"] / was["bits_per_byte"] - 1), 700))
            if ratio >= _MUCH_WORSE:
                worse.append(f"Perplexity on {name} is {ratio:.1f} times the original's.")
        elif (lost := was.get("accuracy", 0) - figures.get("accuracy", 0)) >= _MUCH_LESS_ACCURATE:
            worse.append(f"Accuracy on {name} is {100 * lost:.0f} points below the original's.")
    return [f"{remark} Train for longer, or keep more of the model." for remark in worse] + record["notes"]


def _size(model: dict[str, Any], field: str) -> str:
    sizes = [block[field] for block in model.get("uneven", ()) if field in block] or [model["shape"].get(field, "-")]
    return str(sizes[0]) if len(set(sizes)) == 1 else f"{min(sizes)}-{max(sizes)}"
