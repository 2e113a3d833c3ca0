"""The small files that go with a model's weights: its config, tokenizer, processor, licence and card."""

import codecs
import json
import re
import tempfile
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from paredown.checkpoint.settings import first_bytes, inert, read_json, refuse_pointer
from paredown.errors import ParedownError

CONFIG, CARD = "config.json", "README.md"
# What travels from the source to every folder that is made from it.
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "*.tiktoken", "vocab.json", "vocab.txt")
TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *(*VOCABULARIES, *TEMPLATES),
    *("tokenizer_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
)
LICENCES = ("LICEN[SC]E*", "[Ll]icen[sc]e*", "NOTICE*", "Notice*", "USE_POLICY*")
OTHER_FILES = ("generation_config.json", "*processor_config.json", *LICENCES)
COMPANIONS = (CONFIG, CARD, *TOKENIZER_FILES, *OTHER_FILES)
_USUAL = r"(?i:(licen[sc]e|notice|use_policy)(-\w+)?(\.txt|\.md)?)|\w+_config\.json|.*\.(tiktoken|jinja)"
SETTINGS = (CONFIG, "*_config.json", "special_tokens_map.json")  # whose keys transformers acts on


def matching(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    """Files, by their names in the folder."""
    files = (file for pattern in patterns for file in sorted(folder.glob(pattern)) if file.is_file())
    return {file.relative_to(folder).as_posix(): file for file in files}


def companions(folder: Path, name: str, adapter: Path | None = None) -> Path:
    """A folder from which transformers can safely read them all. An adapter's files take the place of its base's."""
    files = _own_files(folder, name)
    return readable(_overlaid(files, adapter, name) if adapter else files, name) if files or adapter else folder


def readable(files: Mapping[str, Path], name: str) -> Path:
    """Their own folder if all are fine as they are, and otherwise one with mended copies."""
    mended = {key: content for key, file in files.items() if (content := _mended(key, file, name)) is not None}
    folders = {file.parents[key.count("/")] if file.match(key) else None for key, file in files.items()}
    if not mended and len(folders) == 1 and (own := folders.pop()):
        return own
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    for key, file in files.items():
        (folder / key).parent.mkdir(exist_ok=True)
        (folder / key).write_bytes(mended[key] if key in mended else file.read_bytes())
    return folder


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process, since a tokenizer goes back to its files when it is saved."""
    return tempfile.TemporaryDirectory(prefix="paredown-")


def _mended(key: str, file: Path, name: str) -> bytes | None:
    if any(map(Path(key).match, SETTINGS)):
        settings = read_json(file, name)
        fine = inert(settings) == settings and json.detect_encoding(first_bytes(file, name)) == "utf-8"
        return None if fine else json.dumps(inert(settings), indent=2).encode()
    if not any(map(Path(key).match, (CARD, *LICENCES))):
        refuse_pointer(file, name)
        if first_bytes(file, name).startswith(codecs.BOM_UTF8):
            return file.read_bytes().removeprefix(codecs.BOM_UTF8)
    return None


def _own_files(folder: Path, name: str) -> dict[str, Path]:
    files = matching(folder, COMPANIONS)
    for key, file in files.items():
        if not _belongs(file.resolve(), folder.resolve(), key):
            raise ParedownError(
                f"The {key} of {name} is a link to an unrelated file, which would be copied into the output. "
                "Remove the link, or put the file itself in its place."
            )
    return files


def _belongs(target: Path, folder: Path, key: str) -> bool:
    """Caches link to files that are named by their hash, and people to the same file of another model."""
    if re.search(r"[0-9a-f]{30}", target.name):
        return True
    if target.is_relative_to(folder):
        return not any(
            part.startswith(".") for part in target.relative_to(folder).parts
        )  # .git/config may hold a token
    usual = key in COMPANIONS or re.fullmatch(_USUAL, key)
    return bool(usual) and target.name == Path(key).name


def _overlaid(base: dict[str, Path], adapter: Path, name: str) -> dict[str, Path]:
    own = _own_files(adapter, name)
    own.pop(CONFIG, None)
    settings = read_json(own["tokenizer_config.json"], name) if "tokenizer_config.json" in own else {}
    # Half of one tokenizer must never meet half of another.
    replaced = TOKENIZER_FILES if matching(adapter, VOCABULARIES) else TEMPLATES * ("chat_template" in settings)
    files = {key: file for key, file in base.items() if not any(map(Path(key).match, replaced))}
    if CARD in own and CARD in base and not re.search(rb"(?m)^license: *\S", own[CARD].read_bytes()):
        del own[CARD]  # peft's own card names no licence
    for key in matching(adapter, LICENCES).keys() & base.keys():  # both licences apply
        if own[key].read_bytes() != base[key].read_bytes():
            own[f"{Path(key).stem}-adapter{Path(key).suffix}"] = own.pop(key)
    return files | own
