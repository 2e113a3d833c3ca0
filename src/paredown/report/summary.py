"""The before-and-after table, which the terminal, the page and the card share."""

from typing import Any

from paredown.sizes import format_bytes, format_count

_SHAPE = {"num_hidden_layers": "Layers", "intermediate_size": "MLP width"}
_QUALITY = {
    "perplexity": ("Perplexity", "{:,.2f}"),
    "bits_per_byte": ("Bits per byte", "{:.3f}"),
    "kl": ("KL to {first}", "{:.3f}"),
    "top1_agreement": ("Same top token", "{:.1%}"),
}
_MUCH_WORSE = 2.0


def summary(record: dict[str, Any]) -> list[list[str]]:
    """Rows of cells. The first row is the header, and a row of one cell is a heading."""
    models = record["models"]
    total = models[0]["parameters"]
    rows = [
        ["", *(model["name"] for model in models)],
        ["Parameters", *(f"{format_count(m['parameters'])} ({m['parameters'] / total:.1%})" for m in models)],
        ["Weights", *(format_bytes(model["bytes"]) for model in models)],
        *([title, *(str(model["shape"][field]) for model in models)] for field, title in _SHAPE.items()),
    ]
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
    ratios = {name: figures["perplexity"] / before[name]["perplexity"] for name, figures in after.items()}
    worse = [
        f"Perplexity on {name} is {ratio:.1f} times the original's. Train for longer, or keep more of the model."
        for name, ratio in ratios.items()
        if ratio >= _MUCH_WORSE and record["command"] != "eval"
    ]
    return worse + record["notes"]
