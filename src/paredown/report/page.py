"""report.html: one file with no script and no request."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from paredown.report.summary import MAIN, QUALITY, summary
from paredown.report.verdict import exported, headline, warnings
from paredown.sizes import format_count, format_layers, format_seconds

_CURVE_POINTS = 150


def render_page(record: dict[str, Any]) -> str:
    environment = Environment(
        loader=PackageLoader("paredown.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"amount": format_count, "seconds": format_seconds, "ranges": format_layers}
    return environment.get_template("page.html").render(
        record=record,
        table=summary(record),
        headline=headline(record),
        warnings=warnings(record),
        notes=exported(record) + record["notes"],
        remains=_remains(record) if "plan" in record else None,
        tradeoff=_tradeoff(record),
        curves=_curves(record["training"]["history"]) if "training" in record else None,
    )


def _remains(record: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By tower: its kept and dropped layers, and the share that remains of each branch in each of its layers."""
    towers = {}
    for (name, before), after in zip(
        record["models"][0]["layers"].items(), record["models"][-1]["layers"].values(), strict=True
    ):
        kept = dict(zip(record["plan"]["layers"].get(name, range(len(before))), after, strict=False))
        shares = {
            branch: [kept[layer][branch] / block[branch] if layer in kept else 0 for layer, block in enumerate(before)]
            for branch in before[0]
        }
        towers[name] = {
            "kept": list(kept),
            "dropped": [n for n in range(len(before)) if n not in kept],
            "shares": shares,
        }
    return towers


def _tradeoff(record: dict[str, Any]) -> dict[str, Any] | None:
    """Quality on the first source against size, in percent of the plot. Both axes start at zero."""
    models = [*record["models"], *record.get("sweep", ())]
    figures: list[dict[str, float]] = [next(iter(model.get("quality", {}).values()), {}) for model in models]
    figures[0] = {"top1_agreement": 1.0} | figures[0]
    key = next((key for key in MAIN if all(key in each for each in figures)), None)
    if key is None or len({model["parameters"] for model in models}) < 3:
        return None
    (title, form), largest = QUALITY[key], max(model["parameters"] for model in models)
    top = 1.05 * max(1e-6, *(each[key] for each in figures))
    points = [
        {
            "name": model["name"],
            "parameters": model["parameters"],
            "value": form.format(each[key]),
            "x": round(96 * model["parameters"] / largest, 2),
            "y": round(100 - 100 * each[key] / top, 2),
            "trained": model["name"] == "recovered",
        }
        for model, each in zip(models, figures, strict=True)
    ]
    return {"title": title, "top": form.format(top), "points": sorted(points, key=lambda point: point["parameters"])}


def _curves(history: dict[str, Any]) -> dict[str, Any] | None:
    """The student's loss, and each of a generator's. An entry of the history may be the mean of several steps."""
    steps, made = history["losses"], history.get("made", len(history["losses"]))
    if not steps:
        return None
    names = dict.fromkeys(name for step in steps for name in step)
    generators = [name for name in names if name.startswith("generator ")]
    own = [sum(loss for name, loss in step.items() if name not in generators) for step in steps]
    tenth = max(1, len(steps) // 10)
    return {
        "student": _plot(own, made, history["validation"]),
        "generator": {name: _plot([step[name] for step in steps], made, []) for name in generators},
        "terms": {
            n: [sum(step.get(n, 0) for step in end) / tenth for end in (steps[:tenth], steps[-tenth:])] for n in names
        },
    }


def _plot(losses: list[float], steps: int, dots: list[Any]) -> dict[str, Any]:
    """Points in percent of the plot, whose loss axis includes zero."""
    size = max(min(3, len(losses) // 4), len(losses) // _CURVE_POINTS, 1)
    groups = {start: losses[start : start + size] for start in range(0, len(losses), size)}
    stride = steps / len(losses)
    line = [((start + (len(group) + 1) / 2) * stride, sum(group) / len(group)) for start, group in groups.items()]
    values = [0, *(loss for _, loss in (*line, *dots))]
    bottom, top = 1.05 * min(values), 1.05 * max(values) + 1e-9

    def place(points: list[Any]) -> list[tuple[float, float]]:
        return [(round(100 * step / steps, 2), round(100 * (top - loss) / (top - bottom), 2)) for step, loss in points]

    return {"line": place(line), "dots": place(dots), "top": round(top, 6), "bottom": bottom, "steps": steps}
