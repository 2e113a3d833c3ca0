"""A checkpoint's small JSON files, which a stranger may have written."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from paredown.errors import ROOT, ParedownError, quoted

MOST_BYTES, MOST_NESTING = 100_000_000, 64
# The most that a key may hold, by the first pattern that fits its name. Each is far above any published model's.
MOST = {
    r"(^|_)(layers?|depths?|blocks)$": 1000,
    r"^(image|img)_size$": 8192,
    r"(labels|classes|n_cls|heads?)$": 1_000_000,
    r"(sizes?|dims?|embeddings|positions|width|channels|n_embd|n_inner|d_model)$": 50_000_000,
}
# transformers would fetch a kernel for these, or open another file or repository.
_ACTIVE = re.compile(
    r"_?(attn|experts)_implementation(_internal)?|transformers_weights|configuration_files|fast_tokenizer_files"
    r"|fusion_config|custom_generate|audio_tokenizer|init_inputs|checkpoint_path|pretrained_cfg_overlay"
)
_NAMES_A_FILE = re.compile(r".*_file|vocab|merges")
# These name code that is not copied, or tell of the machine on which the model was saved.
_LOCAL = re.compile(r"auto_map|custom_pipelines|_?name_or_path|cache_dir|(hf_|hub_|use_auth_)?token")
_USERS_TEXT = re.compile(r"id2label|label2id|label_.*|added_tokens_decoder|chat_template|.*_tokens?")
_TOKEN = r"hf_\w{30}"
_POINTER = b"version https://git-lfs"


def read_json(file: Path, name: str) -> dict[str, Any]:
    """`name` is that of the model that the file belongs to."""
    refuse_pointer(file, name)
    try:
        if file.stat().st_size > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES // 10**6} MB")
        if not isinstance(content := json.loads(file.read_bytes()), dict):
            raise ValueError("it holds no JSON object")
        list(_entries(content))
    except (OSError, ValueError, RecursionError) as error:
        cause = f"it is nested more than {MOST_NESTING} deep" if isinstance(error, RecursionError) else quoted(error)
        raise ParedownError(f"The {file.name} of {name} is not valid: {cause}. Use the published one.") from error
    return content


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def refuse_pointer(file: Path, name: str) -> None:
    if first_bytes(file, name).startswith(_POINTER):
        raise ParedownError(
            f"The {file.name} of {name} is a Git LFS pointer, and not the file itself. In its folder, run: "
            "git lfs install && git lfs pull"
        )


def first_bytes(file: Path, name: str) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(64)
    except OSError as error:
        raise ParedownError(f"The {file.name} of {name} cannot be opened: {error.strerror}.") from error


def check_sizes(content: Any, owner: str) -> None:
    """Before anything is built from them: even a model without weights takes time and memory for each layer."""
    for key, value in _entries(content):
        if isinstance(value, int | float):
            most = next((most for pattern, most in MOST.items() if re.search(pattern, key)), value)
            if value > most:
                raise ParedownError(f"{owner} sets {key} to {value:,}. The limit is {most:,}, so correct that file.")


def inert(content: dict[str, Any]) -> dict[str, Any]:
    """Without the keys by which it would load anything but the model's own files."""
    return _without(
        content,
        lambda key, value: (
            value and (_ACTIVE.fullmatch(key) or (isinstance(value, str) and _NAMES_A_FILE.fullmatch(key)))
        ),
    )


def shareable(content: dict[str, Any]) -> dict[str, Any]:
    """Also without access tokens, paths and references to code."""
    return _without(
        inert(content),
        lambda key, value: _LOCAL.fullmatch(key) or re.match(rf"{ROOT}.+[\\/]|{_TOKEN}", str(value)),
    )


def _without(content: Any, drops: Callable[[str, Any], Any]) -> Any:
    """Labels and special tokens may look like anything, but for an access token."""
    if isinstance(content, list):
        return [_without(value, drops) for value in content if not drops("", value)]
    if not isinstance(content, dict):
        return content
    texts = {key for key in content if _USERS_TEXT.fullmatch(key) and not _LOCAL.fullmatch(key)}
    texts -= {key for key in texts if re.match(_TOKEN, str(content[key]))}
    return {
        key: value if key in texts else _without(value, drops)
        for key, value in content.items()
        if key in texts or not drops(key, value)
    }


def _entries(content: Any, key: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each plain value, with the nearest key above it."""
    if depth > MOST_NESTING:
        raise RecursionError
    if isinstance(content, dict):
        for inner, value in content.items():
            yield from _entries(value, key if key == "label2id" else str(inner), depth + 1)
    elif isinstance(content, list):
        for value in content:
            yield from _entries(value, key, depth + 1)
    else:
        yield key, content
