"""Reads a checkpoint's tensors by name, a few at a time."""

import json
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from paredown.checkpoint.layouts import Layout
from paredown.errors import ParedownError, first_line
from paredown.structure import Structure

Read = Callable[[Iterable[str]], dict[str, Tensor]]
# Each holds all tensors, or is the index of their shards. The first that exists is the checkpoint.
ENTRIES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_BUFFERS = r"\.(inv_freq|position_ids|attn\.bias|attn\.masked_bias)$"  # which older transformers stored


class Weights:
    """Tensors are mapped from their files, so they take memory only while they are in use.

    transformers fills missing tensors with random values and drops extra ones; here, both are errors.
    """

    def __init__(self, folder: Path, name: str, structure: Structure, layout: Layout | None = None) -> None:
        self.name, self.structure, self.layout = name, structure, layout
        self.dtype = structure.config.dtype  # else that of the first tensor, as in transformers
        self.files: dict[str, tuple[Path, str]] = {}  # by the tensor's present name: its file, and its name there
        self.present = {structure.family.stored_name(name): name for name in structure.weights}
        with explained(self.name):
            for file in weight_files(folder):
                self.files |= {self._modern(key): (file, key) for key in open_tensors(file)[0]}
        origins = {name: self._origin(name)[0] for name in structure.weights}
        ignored = "|".join(filter(None, (_BUFFERS, layout.ignored if layout else None, structure.family.unused)))
        for name, owner in structure.tied.items():  # a checkpoint may hold either name, or both
            if origins[name] in self.files:
                self.files.setdefault(origins[owner], self.files[origins[name]])
        self._require("missing", {origins[name] for name in origins.keys() - structure.tied} - self.files.keys())
        self._require(
            "unexpected", [key for key in self.files.keys() - origins.values() if not re.search(ignored, key)]
        )
        for name, owner in structure.tied.items():
            if origins[name] in self.files and not torch.equal(*self.read([name, owner]).values()):
                raise false_tie(self.name)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        opened: dict[Path, Callable[[str], Tensor]] = {}
        tensors = {}
        with explained(self.name):
            for name in names:
                origin, take = self._origin(name)
                file, key = self.files[origin]
                if file not in opened:
                    opened[file] = open_tensors(file)[1]
                tensors[name] = take(opened[file](key))
                self.dtype = self.dtype or tensors[name].dtype
                tensors[name] = tensors[name].to(self.dtype)
        self._require(
            "mismatched", [n for n, tensor in tensors.items() if tensor.shape != self.structure.tensor_shape(n)]
        )
        return tensors

    def _origin(self, name: str) -> tuple[str, Callable[[Tensor], Tensor]]:
        return self.layout.origin(name, self.structure.config) if self.layout else (name, lambda tensor: tensor)

    def _modern(self, key: str) -> str:
        """GPT-2 was published without its head, and so without a prefix. BERT's norms once had other names."""
        if self.layout:
            return key
        key = key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        prefixed = f"{self.structure.kind.base_model_prefix}.{key}"
        nested = re.sub(
            r"^(model\.)?vision_tower\.(vision_model\.)?", "model.vision_tower.", key
        )  # LLaVA's, by its age
        known = (name for name in (prefixed, nested) if name in self.structure.weights)
        return next(known, self.present.get(key, key))

    def _require(self, fault: str, keys: Iterable[str]) -> None:
        require_matching(self.name, self.structure.kind, fault, keys)


def require_matching(name: str, kind: Any, fault: str, keys: Iterable[str]) -> None:
    if keys := sorted(keys):
        raise ParedownError(
            f"The weights of {name} do not match its config: {len(keys)} {fault} tensors, such as {keys[0]}. "
            f"Use a complete checkpoint of a {kind.__name__}."
        )


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except ParedownError:
        raise
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, ValueError, LookupError) as error:
        raise ParedownError(
            f"The weights of {name} cannot be read: {first_line(error)}. Download or copy them again."
        ) from error


def false_tie(name: str) -> ParedownError:
    return ParedownError(
        f"The config of {name} ties its embeddings, but its weights hold two different ones. "
        "Set tie_word_embeddings to false."
    )


def weight_files(folder: Path) -> list[Path]:
    entry = next((folder / name for name in ENTRIES if (folder / name).is_file()), None)
    if entry is None:
        raise FileNotFoundError(f"there is no {ENTRIES[0]}")
    if entry.suffix != ".json":
        return [entry]
    return [folder / Path(name).name for name in sorted(set(json.loads(entry.read_bytes())["weight_map"].values()))]


def open_tensors(file: Path) -> tuple[Iterable[str], Callable[[str], Tensor]]:
    if file.suffix == ".safetensors":
        mapped: Any = safe_open(file, "pt")
        return mapped.keys(), mapped.get_tensor
    tensors = torch.load(file, "cpu", weights_only=True, mmap=is_zipfile(file))
    return tensors, tensors.__getitem__
