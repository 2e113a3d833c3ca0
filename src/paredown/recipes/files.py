"""Recipes as files: the bundled ones, and YAML that holds plain values alone."""

import difflib
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from paredown.errors import ParedownError, first_line

VERSION = 1
_KEYS = ("version", "description", "model", "data", "output", "options", "steps")
_MOST_BYTES, _MOST_NESTING = 100_000, 20


def bundled() -> dict[str, Path]:
    return {file.stem: file for file in sorted(Path(__file__).parent.glob("*.yaml"))}


def descriptions() -> dict[str, str]:
    return {name: load(file)["description"] for name, file in bundled().items()}


def copy(recipe: str, target: str | None = None) -> Path:
    """Write a recipe to a new file, by default in the current folder, to be edited."""
    source = find(recipe)
    path = Path(target or ".").expanduser()
    path = path / source.name if path.is_dir() else path
    if path.exists():
        raise ParedownError(f"{path} already exists. Move it away, or give another -o.")
    path.write_bytes(source.read_bytes())
    return path


def find(recipe: str) -> Path:
    path = Path(recipe).expanduser()
    if path.is_file() or recipe in bundled():
        return path if path.is_file() else bundled()[recipe]
    raise ParedownError(f"The recipe {recipe} is no file, and none of the bundled ones: {', '.join(bundled())}.")


class _Loader(yaml.SafeLoader):
    """Plain YAML reads 1e-4 as text and 010 as 8, lets aliases expand without bound, and a key repeat unnoticed."""

    nesting = 0

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = Counter(str(key.value) for key, _ in node.value)
        if repeated := next((key for key, count in keys.items() if count > 1), None):
            raise yaml.YAMLError(f"{repeated} is given twice, near line {node.start_mark.line + 1}")
        return super().construct_mapping(node, deep)

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("it uses an alias; put what steps share under `options`")
        if self.peek_event().tag:
            raise yaml.YAMLError("it uses a tag, and a recipe holds only plain values")
        if self.nesting >= _MOST_NESTING:
            raise yaml.YAMLError(f"it is nested more than {_MOST_NESTING} levels deep")
        self.nesting += 1
        node = super().compose_node(parent, index)
        self.nesting -= 1
        return node


# YAML also reads 2:4 as a number, in base 60.
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: node.value if ":" in node.value else int(node.value))
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^\d+\.?\d*[eE][-+]?\d+$"), list("0123456789"))


def load(file: Path) -> dict[str, Any]:
    if file.stat().st_size > _MOST_BYTES:
        raise ParedownError(f"{file.name} is not a recipe: it has more than {_MOST_BYTES:,} bytes.")
    content = parse(file.read_bytes(), file.name)
    if not isinstance(content, dict) or content.get("version") != VERSION:
        raise ParedownError(f"{file.name} must say `version: {VERSION}`. A later version needs a later paredown.")
    for key in content.keys() - _KEYS:
        nearest = difflib.get_close_matches(str(key), _KEYS, n=1, cutoff=0)[0]
        raise ParedownError(f"{file.name} has the unknown key {key!r}. The nearest is {nearest!r}.")
    return content


def parse(text: bytes, name: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"{error.problem} in line {mark.line + 1}" if mark else first_line(error)  # type: ignore[union-attr]
        raise ParedownError(f"{name} cannot be read as YAML: {cause}.") from error
