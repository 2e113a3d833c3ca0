"""What a command has finished so far, for `--resume` and for the other processes of a team."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from paredown.checkpoint.delivery import Delivery
from paredown.errors import ParedownError
from paredown.options import Options, flag

VERSION = 1
FOLDER = "progress"
# These say how to run, and where things are. They may change on resuming; models and data are known by their content.
_FREE = {"resume", "quiet", "overwrite", "output", "data", "eval_data", "prompts", "tensorboard", "cache", "device"}
_FREE |= {"save_every", "max_memory", "activation_checkpointing", "parallel", "compile", "images", "questions", "tasks"}
_FREE |= {"push_to_hub", "public", "export", "gguf_type"}
_FREE |= {"speed", "needle", "soak", "languages", "replies", "reply_tokens", "shots"}


class Journal:
    """Without a folder, nothing is stored."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """The stored result of that name, or else that of `compute`, which must be plain JSON."""
        if self.folder is None:
            return compute()
        file = self.folder / f"{name}.json"
        if not file.exists():
            text = json.dumps(compute())
            with (partial := file.with_suffix(".part")).open("w", encoding="utf-8") as opened:
                opened.write(text)
                opened.flush()
                os.fsync(opened.fileno())
            partial.replace(file)
        return json.loads(file.read_bytes())

    def forget(self, name: str) -> None:
        if self.folder:
            (self.folder / f"{name}.json").unlink(missing_ok=True)

    def has(self, name: str) -> bool:
        return self.folder is not None and (self.folder / f"{name}.json").exists()


def deciding(options: Options) -> dict[str, Any]:
    """The options on which a result depends, by flag."""
    return {flag(name): value for name, value in asdict(options).items() if name not in _FREE}


def journal_of(delivery: Delivery, identity: dict[str, Any], resume: bool) -> Journal:
    """A new one; or, to `resume`, that of the latest unfinished run with this identity, whose folder is taken over."""
    identity = json.loads(json.dumps(identity))
    if earlier := _find(delivery, identity) if resume else None:
        delivery.adopt(earlier)
    (folder := delivery.work / FOLDER).mkdir(exist_ok=True)
    journal = Journal(folder)
    journal.once("identity", lambda: {"version": VERSION, "identity": identity})
    return journal


def reminder(delivery: Delivery) -> str | None:
    """Of what earlier runs have left beside the output, which may be large, or worth going on with."""
    if not (left := [work for work in delivery.leftovers if work != delivery.work]):
        return None
    resumable = any((work / FOLDER).is_dir() for work in left)
    advice = "Its command with --resume goes on from there; or delete it." if resumable else "It can be deleted."
    return f"An earlier run has left unfinished work in {', '.join(map(str, left))}. {advice}"


def _find(delivery: Delivery, identity: dict[str, Any]) -> Path | None:
    files = sorted(delivery.work.parent.glob(f"run-*/{FOLDER}/identity.json"), key=lambda file: -file.stat().st_mtime)
    refusal = None
    for file in files:
        stored, work = json.loads(file.read_bytes()), file.parent.parent
        if stored["version"] != VERSION:
            raise ParedownError(f"The run in {work} has format version {stored['version']}. Upgrade paredown.")
        if stored["identity"]["kind"] == identity["kind"]:
            if not (
                changed := [key for key, value in stored["identity"].items() if not _agree(value, identity.get(key))]
            ):
                return work
            key = changed[0]
            values = f" ({stored['identity'][key]}, and now {identity.get(key)})" if key.startswith("--") else ""
            refusal = refusal or f"The unfinished run in {work} differs in {key}{values}."
    if refusal:
        raise ParedownError(f"{refusal} Give the same as then, or leave out --resume to start anew.")
    return None


def _agree(stored: Any, present: Any) -> bool:
    """A later release may have further options."""
    if isinstance(stored, dict) and isinstance(present, dict):
        return all(_agree(value, present.get(key)) for key, value in stored.items())
    if isinstance(stored, list) and isinstance(present, list):
        return len(stored) == len(present) and all(map(_agree, stored, present))
    return stored == present
