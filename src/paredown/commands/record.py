"""paredown.json: what was done, to which data, with what result. The report is drawn from it alone."""

import json
import math
import platform
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, fields
from importlib.metadata import version
from typing import Any

from paredown.checkpoint.delivery import RECORD, Delivery
from paredown.checkpoint.source import Source
from paredown.data.reading import public_name
from paredown.hardware import Hardware, dtype_name
from paredown.options import DistillOptions, JobOptions, TrainOptions, flag
from paredown.report.page import render_page
from paredown.structure import stored_shapes
from paredown.version import __version__

FORMAT_VERSION = 1
_CONTEXT = 512  # tokens, at which FLOPs are counted


def new_record(command: str, options: Any, hardware: Hardware) -> dict[str, Any]:
    libraries = {name: version(name) for name in ("torch", "transformers")}
    return {
        "format_version": FORMAT_VERSION,
        "command": command,
        "models": [],
        "notes": [],
        "options": public_options(options),
        "protocol": {"hardware": str(hardware), "dtype": dtype_name(hardware.dtype)},
        "data": {},
        "versions": {"paredown": __version__, **libraries, "python": platform.python_version()},
    }


def describe_model(name: str, source: Source) -> dict[str, Any]:
    structure = source.structure
    sizes = {
        "parameters": structure.count() + structure.spare,
        "bytes": source.size + structure.spare * source.dtype.itemsize,
        "shape": structure.shape,
        "parts": structure.parts(),
        "layers": structure.layers(),
        "stock": source.is_stock,
    }
    if source.writes:
        shapes = [structure.block_shape(structure.tower, block) for block in range(structure.depth(structure.tower))]
        context, each = min(_CONTEXT, source.context), source.dtype.itemsize
        sizes["kv_bytes_per_token"] = sum(structure.cache_values(1, shape) for shape in shapes) * each // len(shapes)
        sizes["flops_per_token"] = sum(structure.flops(context, shape) for shape in shapes) // len(shapes)
    sizes |= {"quantization": source.quantization} if source.quantization else {}
    sizes |= {"sparsity": source.sparsity} if source.sparsity else {}
    if module := getattr(structure.config, "module", None):
        sizes["module"] = module
    if files := source.is_stored and source.weight_files():
        sizes["disk_bytes"] = sum(file.stat().st_size for file in files)
    sizes |= {"bytes": sizes["disk_bytes"]} if source.quantization else {}
    return {"name": name, **sizes} | ({"uneven": stored_shapes(structure.uneven)} if structure.uneven else {})


def repeat_command(command: str, models: Sequence[str], options: Any, settled: Mapping[str, Any]) -> str:
    words = ["paredown", command, *models]
    values = public_options(options) | dict(settled)
    for option in fields(options):
        value, default = values[option.name], [] if option.default is MISSING else option.default
        if value != default and option.name not in ("overwrite", "quiet", "resume", "push_to_hub", "public"):
            for item in value if isinstance(value, list) else [value]:
                words += [flag(option.name)] if item is True else [flag(option.name), str(item)]
    return shlex.join(words)


def further_command(options: JobOptions, teacher: str, tokens: int) -> str:
    """How to train the result for twice as long again, on other samples."""
    if options.output is None:
        return "Train the result for longer to gain more."
    kind = DistillOptions if isinstance(options, DistillOptions) else TrainOptions
    same = kind(**{option.name: getattr(options, option.name) for option in fields(kind)})
    output = public_name(options.output).rstrip("/")
    changed = dict.fromkeys(("steps", "epochs", "max_time", "warmup_steps", "easiest", "tensorboard", "cache"))
    changed |= {"export": None, "gguf_type": "auto"}
    changed |= {"own_tokens": 0 if options.own_tokens == 0 else None, "seed": options.seed + 1}
    changed |= {"tokens": f"{math.ceil(2 * tokens / 1000)}k", "output": f"{output}-more"}
    command = ("distill", [output, "--teacher", teacher]) if kind is DistillOptions else ("finetune", [output])
    return f"To go on: {repeat_command(*command, same, changed)}"


def publish(record: dict[str, Any], delivery: Delivery) -> None:
    (delivery.staging / "report.html").write_text(render_page(record), encoding="utf-8")
    write_record(record, delivery)


def write_record(record: dict[str, Any], delivery: Delivery) -> None:
    record["files"] = delivery.files()
    (delivery.staging / RECORD).write_text(_to_json(record), encoding="utf-8")
    delivery.deliver()


def _to_json(record: dict[str, Any]) -> str:
    """Indented, but with the plan's many thousand indices on one line."""
    text = json.dumps({key: value for key, value in record.items() if key != "plan"}, indent=2, allow_nan=False)
    if "plan" in record:
        text = text.removesuffix("\n}") + f',\n  "plan": {json.dumps(record["plan"])}\n}}'
    return text + "\n"


def public_options(options: Any) -> dict[str, Any]:
    values = asdict(options)
    for name in values.keys() & {"data", "eval_data", "prompts", "tasks"}:
        values[name] = [public_name(path) for path in values[name]]
    for name in values.keys() & {"output", "cache", "tensorboard", "images", "classes", "questions", "feature_model"}:
        values[name] = values[name] and public_name(values[name])
    return values
