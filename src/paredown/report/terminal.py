"""Results as text on stdout."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from paredown.errors import printable
from paredown.report.summary import summary
from paredown.report.verdict import exported, warnings
from paredown.sizes import format_bytes, format_count

_MOST_SHAPES = 20
_FIELDS = {
    "num_hidden_layers": "layers",
    "hidden_size": "hidden",
    "intermediate_size": "MLP",
    "num_attention_heads": "heads",
    "num_key_value_heads": "KV",
    "vocab_size": "vocab",
}


def show_results(record: dict[str, Any], stderr: bool = False) -> None:
    console = _console(stderr)
    console.print(_table(summary(record)))
    for remark in (*warnings(record), *exported(record), *record["notes"]):
        console.print(printable(f"Note: {remark}"), soft_wrap=True)


def show_export(record: dict[str, Any]) -> None:
    console = _console()
    console.print(
        _table([["File", "Size"], *([name, format_bytes(size)] for name, size in record["export"]["files"].items())])
    )
    for remark in (*exported(record), *record["notes"]):
        console.print(printable(remark), soft_wrap=True)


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
        _show_candidates(console, found, shapes)


def _show_candidates(console: Console, found: dict[str, Any], shapes: list[dict[str, Any]]) -> None:
    shown = shapes[:: -(-len(shapes) // _MOST_SHAPES)]
    fields = [
        f
        for own in _FIELDS
        for f, size in found["shape"].items()
        if f.rpartition(".")[2] == own and any(s[f] != size for s in shown)
    ]
    titles = (
        " ".join([*(part.removesuffix("_config") for part in config), _FIELDS[own]])
        for *config, own in (f.split(".") for f in fields)
    )
    rows = [[*titles, "parameters", "share", "FLOPs", "weights", "KV cache"]]
    for shape in (found | found["shape"], *shown):
        counts = [f"{shape['parameters']:,}", f"{shape['parameters'] / found['parameters']:.1%}"]
        costs = format_count(shape["flops"]), format_bytes(shape["bytes"]), format_bytes(shape["kv_cache_bytes"])
        rows.append([*(str(shape[field]) for field in fields), *counts, *costs])
    some = f"{len(shown)} of the {len(shapes)} shapes" if len(shown) < len(shapes) else "the shapes"
    console.print(f"The original, and {some} that meet the size. Pruning measures which loses least.")
    if found["reads_images"]:
        rows = [row[:-1] for row in rows]
        console.print(f"FLOPs are those of the blocks, for one image and any text of {found['context']:,} tokens.")
    else:
        console.print(f"FLOPs are for one token, and the cache for one sequence, at a context of {found['context']:,}.")
    console.print(_table(rows, padding=0))


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def _table(rows: list[list[str]], last: Any = "right", padding: int = 1) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, padding))
    for number, title in enumerate(rows[0], 1):
        justify: Any = "left" if number == 1 else last if number == len(rows[0]) else "right"
        table.add_column(printable(title), justify=justify, overflow="fold")
    for row in rows[1:]:
        if len(row) == 1:
            table.add_section()
        cells = [Text(printable(cell)) for cell in row]
        for cell in cells[1:]:
            cell.highlight_regex(r"\n.*", "dim")
        table.add_row(*cells, style="bold" if len(row) == 1 else None)
    return table


def _tree(module: dict[str, Any]) -> Tree:
    label = module["name"] + (f": {module['class']}" if module["name"] != module["class"] else "")
    shapes = [" x ".join(map(str, shape)) for shape in module["weights"].values()]
    details = ", ".join(shapes or [format_count(module["parameters"])])
    tree = Tree(f"{label} ({details})" if module["parameters"] else label)
    tree.children = [_tree(child) for child in module["children"]]
    return tree
