"""A recipe is a versioned list of commands, each of which works on the result of the one before."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from paredown.errors import ParedownError, first_line
from paredown.options import (
    CompressOptions,
    DataOptions,
    ExportOptions,
    FinetuneOptions,
    JobOptions,
    PruneOptions,
    QuantizeOptions,
    StudentOptions,
    build,
    choices_of,
    given,
)

VERSION = 1
_COMMANDS: dict[str, Any] = {
    "compress": CompressOptions,
    "prune": PruneOptions,
    "distill": StudentOptions,
    "finetune": FinetuneOptions,
    "quantize": QuantizeOptions,
    "export": ExportOptions,
    "eval": DataOptions,
}
_KEYS = ("version", "description", "model", "data", "output", "options", "steps")
_SERVING = "export", "gguf_type", "push_to_hub", "public"
_LENGTHS = {"tokens", "steps", "epochs"}
_MOST_BYTES, _MOST_STEPS = 100_000, 100


@dataclass(frozen=True)
class Step:
    command: str
    options: DataOptions
    teacher: str | None = None


@dataclass(frozen=True)
class Recipe:
    model: Any
    output: str
    steps: list[Step]


def bundled() -> dict[str, Path]:
    return {file.stem: file for file in sorted(Path(__file__).parent.glob("*.yaml"))}


def descriptions() -> dict[str, str]:
    return {name: _load(file)["description"] for name, file in bundled().items()}


def copy(recipe: str, target: str | None = None) -> Path:
    """Write a recipe to a new file, by default in the current folder, to be edited."""
    source = _find(recipe)
    path = Path(target or ".").expanduser()
    path = path / source.name if path.is_dir() else path
    if path.exists():
        raise ParedownError(f"{path} already exists. Move it away, or give another -o.")
    path.write_bytes(source.read_bytes())
    return path


def read_recipe(
    recipe: str | os.PathLike[str], model: Any, data: Any, output: Any, options: Mapping[str, Any]
) -> Recipe:
    """With all steps' options checked. What the caller gives overrides the recipe's own."""
    file = _find(os.fspath(recipe))
    content = _load(file)
    model, output = content.get("model") if model is None else model, output or content.get("output")
    if model is None or not isinstance(output, str | os.PathLike):
        missing = "model. Add --model MODEL" if model is None else "output folder. Add -o DIR"
        raise ParedownError(f"The recipe {file.name} names no {missing}.")
    listed, shared = content.get("steps"), content.get("options") or {}
    if not isinstance(listed, list) or not 0 < len(listed) <= _MOST_STEPS or not isinstance(shared, dict):
        raise ParedownError(
            f"{file.name} needs `steps`, a list of 1 to {_MOST_STEPS} commands; `options` is a mapping."
        )
    defaults, overrides = _keywords(shared) | {"data": content.get("data")}, _keywords(options)
    overrides |= {"data": data} if data else {}
    serving = {key: part.pop(key) for part in (defaults, overrides) for key in _SERVING if key in part}
    steps = []
    for number, entry in enumerate(listed, 1):
        try:
            steps.append(_step(entry, defaults, overrides))
        except ParedownError as error:
            raise ParedownError(f"{file.name}, step {number}: {error}") from error
    if unused := sorted(key for key in defaults | overrides if not any(hasattr(step.options, key) for step in steps)):
        raise ParedownError(f"No step of {file.name} has the option {unused[0]!r}.")
    if not any(isinstance(step.options, JobOptions) for step in steps):
        raise ParedownError(f"{file.name} makes no model. Add a step that does, or use `paredown eval` or `export`.")
    return Recipe(model, os.fspath(output), _served_last(steps, serving))


def _served_last(steps: list[Step], shared: dict[str, Any]) -> list[Step]:
    """An export step becomes an option of the step that makes the last model. Earlier pruning suits its formats."""
    last = max(number for number, step in enumerate(steps) if isinstance(step.options, JobOptions))
    exports = [step.options for step in steps[last:] if isinstance(step.options, ExportOptions)]
    if len(exports) > 1 or any(step.command == "export" or given(step.options, _SERVING) for step in steps[:last]):
        raise ParedownError("A recipe exports and uploads once, after the last step that makes a model.")
    asked = {name: getattr(each, name) for each in exports for name in given(each, _SERVING)}
    asked |= {"export": exports[0].to} if exports else {}
    final: Any = build(type(steps[last].options), asdict(steps[last].options) | asked | shared)
    earlier = [
        replace(step, options=replace(step.options, align=step.options.align or final.alignment))
        if isinstance(step.options, PruneOptions) and final.alignment > 1
        else step
        for step in steps[:last]
    ]
    return [*earlier, replace(steps[last], options=final), *(s for s in steps[last + 1 :] if s.command != "export")]


def read_settings(pairs: Sequence[str]) -> dict[str, Any]:
    """Options from KEY=VALUE, with each value read as it would be in a recipe."""
    settings = {}
    for key, equals, value in (pair.partition("=") for pair in pairs):
        if not equals:
            raise ParedownError(f"--set {key} has no value. Write it as --set {key}=VALUE.")
        settings[key] = _parse(value.encode(), f"--set {key}")
    return _keywords(settings)


def _step(entry: Any, defaults: dict[str, Any], overrides: dict[str, Any]) -> Step:
    entry = {entry: None} if isinstance(entry, str) else entry
    if not isinstance(entry, dict) or len(entry) != 1 or not isinstance(next(iter(entry.values())) or {}, dict):
        raise ParedownError("A step is one command with its options under it, such as `- prune: {keep: 50%}`.")
    ((command, own),) = entry.items()
    if command not in _COMMANDS:
        raise ParedownError(f"There is no command {command!r}. A step is one of {', '.join(_COMMANDS)}.")
    kind, own = _COMMANDS[command], _keywords(own or {})
    if "output" in own | defaults:
        raise ParedownError("A step has no output of its own. Name the recipe's `output`.")
    teacher = own.pop("teacher", None) if command == "distill" else None
    if command == "eval" and own.keys() & {"data", "tasks"}:  # held-out data, which the training data must not replace
        defaults, overrides = ({k: value for k, value in part.items() if k != "data"} for part in (defaults, overrides))
    elif command == "eval":
        raise ParedownError("eval needs `data` of its own, on which no step has trained.")
    shared, chosen = (
        {k: value for k, value in part.items() if _takes(kind, k, value)} for part in (defaults, overrides)
    )
    for stronger in (own, chosen):
        if stronger.keys() & _LENGTHS:  # they exclude each other
            shared |= dict.fromkeys(shared.keys() & _LENGTHS)
        shared |= stronger
    return Step(command, build(kind, shared), teacher and str(teacher))


def _takes(kind: type[DataOptions], key: str, value: Any) -> bool:
    """`method` is one option for pruning, and another for distill."""
    if key == "method" and (value in choices_of(StudentOptions.__annotations__[key])) != (kind is StudentOptions):
        return False
    return hasattr(kind(), key)


def _keywords(options: Mapping[Any, Any]) -> dict[str, Any]:
    return {"for_" if key == "for" else str(key).replace("-", "_"): value for key, value in options.items()}


def _find(recipe: str) -> Path:
    path = Path(recipe).expanduser()
    if path.is_file() or recipe in bundled():
        return path if path.is_file() else bundled()[recipe]
    raise ParedownError(f"The recipe {recipe} is no file, and none of the bundled ones: {', '.join(bundled())}.")


class _Loader(yaml.SafeLoader):
    """Plain YAML reads 1e-4 as text and 010 as 8, lets aliases expand without bound, and a key repeat unnoticed."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [str(key.value) for key, _ in node.value]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise yaml.YAMLError(f"{repeated} is given twice, near line {node.start_mark.line + 1}")
        return super().construct_mapping(node, deep)

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("it uses an alias; put what steps share under `options`")
        return super().compose_node(parent, index)


# YAML also reads 2:4 as a number, in base 60.
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: node.value if ":" in node.value else int(node.value))
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^\d+\.?\d*[eE][-+]?\d+$"), list("0123456789"))


def _load(file: Path) -> dict[str, Any]:
    if file.stat().st_size > _MOST_BYTES:
        raise ParedownError(f"{file.name} is not a recipe: it has more than {_MOST_BYTES:,} bytes.")
    content = _parse(file.read_bytes(), file.name)
    if not isinstance(content, dict) or content.get("version") != VERSION:
        raise ParedownError(f"{file.name} must say `version: {VERSION}`. A later version needs a later paredown.")
    for key in content.keys() - _KEYS:
        nearest = difflib.get_close_matches(str(key), _KEYS, n=1, cutoff=0)[0]
        raise ParedownError(f"{file.name} has the unknown key {key!r}. The nearest is {nearest!r}.")
    return content


def _parse(text: bytes, name: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"{error.problem} in line {mark.line + 1}" if mark else first_line(error)  # type: ignore[union-attr]
        raise ParedownError(f"{name} cannot be read as YAML: {cause}.") from error
