"""The model card."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from paredown.report.summary import summary
from paredown.report.verdict import exported, warnings

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def model_card(record: dict[str, Any], source_folder: Path | None) -> str:
    inherited: dict[str, Any] = {}
    if source_folder:
        with suppress(OSError, ValueError, yaml.YAMLError):  # a source needs no card
            inherited = metadata_load(source_folder / "README.md") or {}
    metadata = {key: inherited[key] for key in _INHERITED if key in inherited}
    metadata |= {"library_name": "transformers", "tags": ["paredown"]}
    base = record["source"].get("student", record["source"]["name"])
    header, *rows = ([_escape(cell) for cell in row] for row in summary(record, spread=False))
    table = [header, ["---", *["---:"] * (len(header) - 1)], *(r if len(r) > 1 else [f"**{r[0]}**"] for r in rows)]
    loader = "`paredown.load` alone" if not record["models"][-1]["stock"] else "plain `from_pretrained`"
    loader = "`safetensors.torch.load_model`, into its own class" if record["models"][-1].get("module") else loader
    loader = f"a runtime for {record['export']['format']}" if record["command"] == "export" else loader
    lines = [
        f"---\n{yaml.safe_dump(metadata)}---\n",
        f"# A smaller {_escape(record['source']['name'])}\n",
        f"Made from {_escape(base)} with `paredown {record['command']}`. The licence of that model applies.",
        f"It loads with {loader}. Any figures of quality are from held-out data.\n",
        *("| " + " | ".join(row) + " |" for row in table),
        "",
        *(f"{_escape(remark)}\n" for remark in (*warnings(record), *exported(record), *record["notes"])),
        "To repeat the run:\n",
        *(f"    {line}" for line in record["repeat"].splitlines()),
    ]
    return "\n".join(lines) + "\n"


def _escape(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~#$])", r"\\\1", " ".join(text.split()))
