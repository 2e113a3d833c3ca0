"""Results as text on stdout."""

import re
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.tree import Tree

from paredown.report.summary import remarks, summary
from paredown.sizes import format_bytes, format_count


def printable(text: str) -> str:
    """Without the control characters by which a file's name or a model's output could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", text)


def show_results(record: dict[str, Any]) -> None:
    console = _console()
    console.print(_table(summary(record)))
    for remark in remarks(record):
        console.print(printable(f"Note: {remark}"), soft_wrap=True)


def show_inspection(found: dict[str, Any]) -> None:
    console, total = _console(), found["parameters"]
    size = f"{total:,} parameters, {format_bytes(found['bytes'])} in {found['dtype']}"
    console.print(printable(f"{found['name']}: {found['model_type']}, {size}\n"), soft_wrap=True)
    console.print(_tree(found["modules"]))
    for name, owner in found["tied"].items():
        console.print(f"{name} is tied to {owner}, and is counted once.")
    parts = [[part, f"{count:,}", f"{count / total:.1%}"] for part, count in found["parts"].items()]
    console.print(_table([["Part", "Parameters", "Share"], *parts]))
    shape = [[field, str(value), found["meanings"][field]] for field, value in found["shape"].items()]
    console.print(_table([["Field", "Value", "Meaning"], *shape], last="left"))
    if shapes := found["candidates"]:
        rows = [[*map(str, shape.values()), f"{shape['parameters'] / total:.1%}"] for shape in shapes]
        console.print("These shapes meet the size. Pruning measures which of them loses least.")
        console.print(_table([[*shapes[0], "share"], *rows]))


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def _table(rows: list[list[str]], last: Any = "right") -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for number, title in enumerate(rows[0], 1):
        justify: Any = "left" if number == 1 else last if number == len(rows[0]) else "right"
        table.add_column(printable(title), justify=justify, overflow="fold")
    for row in rows[1:]:
        if len(row) == 1:
            table.add_section()
        table.add_row(*map(printable, row), style="bold" if len(row) == 1 else None)
    return table


def _tree(module: dict[str, Any]) -> Tree:
    label = module["name"] + (f": {module['class']}" if module["name"] != module["class"] else "")
    shapes = [" x ".join(map(str, shape)) for shape in module["weights"].values()]
    details = ", ".join(shapes or [format_count(module["parameters"])])
    tree = Tree(f"{label} ({details})" if module["parameters"] else label)
    tree.children = [_tree(child) for child in module["children"]]
    return tree
