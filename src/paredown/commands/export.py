"""`export`, and the same at the end of a job."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from paredown.checkpoint.companions import LICENCES
from paredown.checkpoint.delivery import Delivery
from paredown.checkpoint.saving import copy_companions, in_stock_layout, save_companions
from paredown.checkpoint.source import Source
from paredown.commands.record import describe_model, new_record, repeat_command, write_record
from paredown.deploy.gguf import check_gguf, export_gguf
from paredown.deploy.graphs import check_graphs, graphs
from paredown.deploy.hub import check_repository, push
from paredown.deploy.tracing import export_graph
from paredown.errors import ParedownError, require_packages
from paredown.hardware import Hardware, choose_hardware
from paredown.options import ExportOptions
from paredown.progress import Progress
from paredown.report.card import model_card


def check_export(source: Source, to: str, gguf_type: str) -> None:
    source.refuse_if_quantized()
    if to == "gguf":
        return check_gguf(source, gguf_type)
    require_packages("ONNX", *("onnx", "onnxscript", "onnxruntime") * (to == "onnx"))
    return check_graphs(source)


def export_to(
    folder: Path,
    stem: str,
    source: Source,
    to: str,
    gguf_type: str,
    hardware: Hardware,
    progress: Progress,
    name: str = "",
) -> dict[str, Any]:
    """Into an empty folder. Returns the record's `export`."""
    check_export(source, to, gguf_type)
    if to == "gguf":
        with progress.stage("Exporting", 1), tempfile.TemporaryDirectory(dir=folder) as work:
            stock = in_stock_layout(source, Path(work, "stock"))
            stock.weight_files()
            found = export_gguf(stock, folder / f"{stem}.gguf", gguf_type, Path(work), hardware, name or source.name)
    else:
        found = {"verified": True, "graphs": {}, "notes": []}
        with source.placed(choose_hardware("cpu", "float32")) as model, torch.no_grad():
            parts = graphs(source, model)
            with progress.stage("Exporting", len(parts)) as advance:
                for part, graph in parts.items():
                    file = f"{stem}.{to}" if part == "model" else f"{stem}-{part}.{to}"
                    found["graphs"][file] = export_graph(graph, folder / file)
                    advance(1)
    config = source.structure.part().own_config if source.writes else None
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "dynamic":
        found["notes"].append(f"The export has no dynamic rope, and is right only up to {source.context:,} tokens.")
    return found | {"format": to, "files": {file.name: file.stat().st_size for file in sorted(folder.iterdir())}}


def export(source: Source, options: ExportOptions) -> dict[str, Any]:
    if not (options.output and options.to):
        raise ParedownError("No output was given. Add -o, with a folder or a file's name.")
    path, hardware = Path(options.output).expanduser(), choose_hardware(options.device, options.dtype)
    single = path.suffix.lower() == f".{options.to}"
    check_export(source, options.to, options.gguf_type)
    if options.push_to_hub and single:
        raise ParedownError("--push-to-hub uploads a folder. Name one with -o.")
    if options.push_to_hub:
        check_repository(options)
    if single:
        _check_free([path], options.overwrite)
    record = new_record("export", options, hardware) | {"source": {"name": source.name}}
    record["repeat"] = repeat_command("export", [source.name], options, {})
    # A single file is made in a folder that is never delivered.
    with Delivery(
        f"{path}.part" if single else options.output, options.overwrite, source.paths * (not single)
    ) as delivery:
        source.read([])
        delivery.check_room(source.structure.count() * 4 * (2 if options.to == "gguf" else 1))
        given = source, options.to, options.gguf_type, hardware, Progress(options.quiet)
        record["export"] = export_to(delivery.staging, path.stem if single else "model", *given)
        record["models"], record["notes"] = [describe_model(source.name, source)], record["export"].pop("notes")
        if single:
            _place_beside(path, delivery.staging, record["export"], options.overwrite)
            return record
        (delivery.staging / "README.md").write_text(model_card(record, source.folder), encoding="utf-8")
        if options.to == "gguf":
            copy_companions(source, delivery.staging, LICENCES)
        else:
            source.structure.config.save_pretrained(delivery.staging)
            save_companions(source, delivery.staging)
        write_record(record, delivery)
    if options.push_to_hub:
        push(path, options)
    return record


def _place_beside(path: Path, staging: Path, found: dict[str, Any], overwrite: bool) -> None:
    """A Modelfile that is there already is the user's, or another model's."""
    names = {name: name for name in found["files"]}
    if "Modelfile" in names and path.with_name("Modelfile").exists():
        names["Modelfile"] = f"{path.stem}.Modelfile"
    _check_free([path.with_name(name) for name in names.values()], overwrite)
    for made, name in names.items():
        shutil.move(staging / made, path.with_name(name))
    found["files"] = {names[made]: size for made, size in found["files"].items()}


def _check_free(files: list[Path], overwrite: bool) -> None:
    if taken := [file for file in files if file.is_dir() or (file.exists() and not overwrite)]:
        raise ParedownError(f"{taken[0]} already exists. Choose another -o, or add --overwrite to replace a file.")
