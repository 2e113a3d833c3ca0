"""report.html: one file with no script and no request."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from paredown.report.summary import remarks, summary
from paredown.sizes import format_count, format_layers, format_seconds

_CURVE_POINTS = 150


def render_page(record: dict[str, Any]) -> str:
    environment = Environment(
        loader=PackageLoader("paredown.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"amount": format_count, "seconds": format_seconds, "ranges": format_layers}
    return environment.get_template("page.html").render(
        record=record,
        table=summary(record),
        remarks=remarks(record),
        curves=_curves(record["training"]["history"]) if "training" in record else None,
    )


def _curves(history: dict[str, Any]) -> dict[str, Any] | None:
    """Points in percent of the plot, whose loss axis starts at zero."""
    losses = [sum(step.values()) for step in history["losses"]]
    if not losses:
        return None
    stride = max(3, len(losses) // _CURVE_POINTS)
    groups = {start: losses[start : start + stride] for start in range(0, len(losses), stride)}
    training = [(start + (len(group) + 1) / 2, sum(group) / len(group)) for start, group in groups.items()]
    top = 1.05 * max(1e-6, *(loss for _, loss in (*training, *history["validation"])))

    def place(points: list[Any]) -> list[tuple[float, float]]:
        return [(round(100 * step / len(losses), 2), round(100 - 100 * loss / top, 2)) for step, loss in points]

    tenth = max(1, len(losses) // 10)
    ends = history["losses"][:tenth], history["losses"][-tenth:]
    terms = {name: [sum(step[name] for step in end) / tenth for end in ends] for name in history["losses"][0]}
    points = {"training": place(training), "validation": place(history["validation"])}
    return points | {"top": top, "steps": len(losses), "terms": terms}
