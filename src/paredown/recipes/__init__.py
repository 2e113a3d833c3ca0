"""A recipe is a versioned list of commands, each of which works on the result of the one before."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from paredown.errors import ParedownError
from paredown.options import (
    CompressOptions,
    DataOptions,
    ExportOptions,
    FinetuneOptions,
    JobOptions,
    PruneOptions,
    QuantizeOptions,
    StudentOptions,
    as_path,
    build,
    choices_of,
    given,
)
from paredown.recipes.files import find, load, parse

_COMMANDS: dict[str, Any] = {
    "compress": CompressOptions,
    "prune": PruneOptions,
    "distill": StudentOptions,
    "finetune": FinetuneOptions,
    "quantize": QuantizeOptions,
    "export": ExportOptions,
    "eval": DataOptions,
}
_SERVING = "export", "gguf_type", "push_to_hub", "public"
_LENGTHS = {"tokens", "steps", "epochs"}
_MOST_STEPS = 100
# A recipe may come from anyone. Only its user may ask to write elsewhere, replace a result or show private things.
_USERS_OWN = {"cache", "tensorboard", "overwrite", "push_to_hub", "public", "show_data"}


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


def read_recipe(
    recipe: str | os.PathLike[str], model: Any, data: Any, output: Any, options: Mapping[str, Any]
) -> Recipe:
    """With all steps' options checked. What the caller gives overrides the recipe's own."""
    file = find(os.fspath(recipe))
    content = load(file)
    model, output = content.get("model") if model is None else model, output or _own_output(content, file.name)
    if model is None or not output:
        missing = "model. Add --model MODEL" if model is None else "output folder. Add -o DIR"
        raise ParedownError(f"The recipe {file.name} names no {missing}.")
    listed, shared = content.get("steps"), content.get("options") or {}
    if not isinstance(listed, list) or not 0 < len(listed) <= _MOST_STEPS or not isinstance(shared, dict):
        raise ParedownError(
            f"{file.name} needs `steps`, a list of 1 to {_MOST_STEPS} commands; `options` is a mapping."
        )
    model = as_path("model", model) if model is content.get("model") else model
    defaults, overrides = _from_file(shared) | {"data": content.get("data")}, _keywords(options)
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
    return Recipe(model, as_path("output", output), _served_last(steps, serving))


def _own_output(content: dict[str, Any], name: str) -> str | None:
    output = as_path("output", content["output"]) if content.get("output") else None
    if output and (output.startswith("~") or not Path(output).resolve().is_relative_to(Path.cwd().resolve())):
        raise ParedownError(
            f"{name} would write to {output}, outside the current folder. If you want that, give it as -o."
        )
    return output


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
        settings[key] = parse(value.encode(), f"--set {key}")
    return _keywords(settings)


def _step(entry: Any, defaults: dict[str, Any], overrides: dict[str, Any]) -> Step:
    entry = {entry: None} if isinstance(entry, str) else entry
    if not isinstance(entry, dict) or len(entry) != 1 or not isinstance(next(iter(entry.values())) or {}, dict):
        raise ParedownError("A step is one command with its options under it, such as `- prune: {keep: 50%}`.")
    ((command, own),) = entry.items()
    if command not in _COMMANDS:
        raise ParedownError(f"There is no command {command!r}. A step is one of {', '.join(_COMMANDS)}.")
    kind, own = _COMMANDS[command], _from_file(own or {})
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
    return Step(command, build(kind, shared), None if teacher is None else as_path("teacher", teacher))


def _takes(kind: type[DataOptions], key: str, value: Any) -> bool:
    """`method` is one option for pruning, and another for distill."""
    if key == "method" and (value in choices_of(StudentOptions.__annotations__[key])) != (kind is StudentOptions):
        return False
    return hasattr(kind(), key)


def _from_file(options: Mapping[Any, Any]) -> dict[str, Any]:
    keywords = _keywords(options)
    if barred := sorted(key for key in keywords.keys() & _USERS_OWN if keywords[key]):
        raise ParedownError(
            f"A recipe cannot set {barred[0]}, since that is for its user to decide. Take it out of the file, and "
            f"add --set {barred[0]}=VALUE to the command."
        )
    return keywords


def _keywords(options: Mapping[Any, Any]) -> dict[str, Any]:
    return {"for_" if key == "for" else str(key).replace("-", "_"): value for key, value in options.items()}
