"""A model as the user names it: a hub name, a folder, or one that is already loaded."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer

from paredown.data.reading import public_name
from paredown.errors import ParedownError, first_line
from paredown.families import family_of
from paredown.structure import Structure
from paredown.tasks import TASKS, Task

# What travels unchanged from the source to every folder that is made from it.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "*.tiktoken"),
    *("vocab.json", "vocab.txt", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
OTHER_FILES = (
    *("generation_config.json", "*processor_config.json"),
    *("LICEN[SC]E*", "[Ll]icen[sc]e*", "NOTICE*", "Notice*", "USE_POLICY*"),
)


@dataclass(frozen=True)
class Result:
    """What `compress`, `prune` and `distill` return. It can be given wherever a model is asked for."""

    model: Any  # as reloaded from the saved files
    tokenizer: Any
    record: dict[str, Any]  # the contents of paredown.json
    output: Path | None

    def __repr__(self) -> str:
        return f"Result(parameters={self.record['models'][-1]['parameters']}, output={self.output!r})"


class Source:
    """Reads only the config at first; the tokenizer and the weights load when they are first used."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        if isinstance(model, Result):
            model, tokenizer = (model.output, tokenizer) if model.output else (model.model, model.tokenizer)
        self.given_model = None if isinstance(model, str | os.PathLike) else model
        self.given_tokenizer = tokenizer
        if self.given_model is None:
            self.location = os.fspath(model)
            config = _read_config(self.location)
        elif hasattr(model, "config") and isinstance(model, torch.nn.Module):
            self.location, config = model.name_or_path, model.config
        else:
            raise ParedownError(
                f"A {type(model).__name__} is not a model. Give a hub name, a folder or a loaded model."
            )
        self.name = public_name(self.location) or type(model).__name__
        family = family_of(config.model_type, self.name)
        if getattr(config, "quantization_config", None):
            raise ParedownError(f"{self.name} is already quantized. Start from the model that it was made from.")
        self.task: Task = TASKS[family.task]
        with torch.device("meta"):
            self.skeleton = self.given_model or self.task.loader.from_config(config)
        if self.task.head(self.skeleton) is None:
            raise ParedownError(f"{self.name} has no output head. Load it with {self.task.loader.__name__}.")
        self.structure = Structure(family, self.skeleton)
        self.dtype: torch.dtype = self.skeleton.dtype

    @property
    def context(self) -> int:
        return self.structure.config.max_position_embeddings

    def sample_length(self, asked: int | None) -> int:
        """Modest unless asked otherwise, however long a context the model declares."""
        if asked and asked > self.context:
            raise ParedownError(f"--seq-len {asked} is more than the {self.context} tokens that {self.name} holds.")
        return asked or min(512, self.context)

    @cached_property
    def folder(self) -> Path | None:
        """Where its tokenizer, licence and card are. A model that was built in memory has none."""
        try:
            return _fetch(self.location, (*TOKENIZER_FILES, *OTHER_FILES, "README.md")) if self.location else None
        except ParedownError:
            if self.given_model is None:
                raise
            return None

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._read_tokenizer() if self.given_tokenizer is None else self.given_tokenizer
        if tokenizer.vocab_size > (rows := self.structure.size("vocab")):
            raise ParedownError(
                f"The tokenizer has {tokenizer.vocab_size} tokens, but {self.name} knows {rows}. Use its own tokenizer."
            )
        return tokenizer

    def _read_tokenizer(self) -> Any:
        if self.folder is None or not any(any(self.folder.glob(pattern)) for pattern in TOKENIZER_FILES):
            fix = "Add its files to the folder" if self.given_model is None else "Pass it as tokenizer="
            raise ParedownError(f"{self.name} has no tokenizer. {fix}.")
        try:
            return AutoTokenizer.from_pretrained(self.folder, config=self.structure.config, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise ParedownError(
                f"The tokenizer of {self.name} cannot be loaded: {first_line(error)}. If it has no tokenizer.json, "
                "run: pip install sentencepiece protobuf tiktoken"
            ) from error

    @cached_property
    def model(self) -> Any:
        """In its stored precision. Never changed: all work is done on copies."""
        model = self.given_model or load_strictly(self.task, self.location, self.name)
        if self.structure.config.tie_word_embeddings and not Structure(self.structure.family, model).tied:
            raise ParedownError(
                f"The config of {self.name} ties its embeddings, but its weights hold two different ones. "
                "Set tie_word_embeddings to false."
            )
        return model


def load_strictly(task: Task, location: str | Path, name: str) -> Any:
    """transformers fills missing tensors with random values and drops extra ones; here, both are errors."""
    try:
        model, found = task.loader.from_pretrained(
            Path(location).expanduser() if Path(location).expanduser().is_dir() else location,
            dtype="auto",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
        )
    except (OSError, SafetensorError) as error:
        raise ParedownError(
            f"The weights of {name} cannot be read: {first_line(error)}. Download or copy them again."
        ) from error
    for kind in ("missing", "unexpected", "mismatched"):
        if keys := sorted(key if isinstance(key, str) else key[0] for key in found[f"{kind}_keys"]):
            raise ParedownError(
                f"The weights of {name} do not match its config: {len(keys)} {kind} tensors, such as {keys[0]}. "
                "Use a complete checkpoint."
            )
    return model


def _read_config(location: str) -> Any:
    file = _fetch(location, ("config.json",)) / "config.json"
    if not file.is_file():
        raise ParedownError(f"{location} has no config.json. Give a model in transformers' format.")
    try:
        # The family is checked first, so that an unknown one is never met with an offer to run its code.
        family_of(json.loads(file.read_bytes()).get("model_type"), location)
        config = AutoConfig.from_pretrained(file.parent, trust_remote_code=False)
    except ParedownError:
        raise
    except Exception as error:  # config validation raises classes of its own
        raise ParedownError(f"The config.json of {location} is not valid: {first_line(error)}.") from error
    return config


class _NoBar(tqdm):
    """The small files need no progress bar."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def _fetch(location: str, patterns: tuple[str, ...]) -> Path:
    path = Path(location).expanduser()
    if location and path.is_dir():
        return path
    if not location or path.exists() or path.is_absolute() or location.startswith("."):
        raise ParedownError(f"The model {location} is not a folder. Give the folder with config.json, or a hub name.")
    try:
        return Path(snapshot_download(location, allow_patterns=list(patterns), tqdm_class=_NoBar))
    except Exception as error:  # the hub's clients share no base class of errors
        raise ParedownError(
            f"The model {location} is no folder here, and the hub did not supply it: {first_line(error)}. "
            "Check the name; a private or gated model needs `hf auth login`."
        ) from error
