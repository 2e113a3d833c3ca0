"""The files that hold a checkpoint's tensors, and all that can be wrong with one."""

import pickle
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from paredown.checkpoint.settings import first_bytes, read_json, refuse_pointer
from paredown.errors import ParedownError, quoted

# Each holds all tensors, or is the index of their shards. The first that exists is the checkpoint.
ENTRIES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_ENTRIES = ("adapter_model.safetensors", "adapter_model.bin")
PRECISIONS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


def listed_files(folder: Path, name: str, entries: Iterable[str] = ENTRIES) -> list[Path]:
    """Those that the folder should have, if it has any."""
    entry = next((folder / each for each in entries if (folder / each).is_file()), None)
    if entry is None or entry.suffix != ".json":
        return [entry] if entry else []
    places = read_json(entry, name).get("weight_map")
    if not (places and isinstance(places, dict)):
        raise ParedownError(f"The {entry.name} of {name} lists no tensors. Download or copy it again.")
    shards = sorted(set(map(str, places.values())))
    if not all(re.fullmatch(r"[^/\\:\0]{1,200}\.(safetensors|bin)", shard) for shard in shards):
        raise ParedownError(
            f"The {entry.name} of {name} names a shard that is no weight file in its own folder. Use the published one."
        )
    return [folder / shard for shard in shards]


def weight_files(folder: Path, name: str, entries: tuple[str, ...] = ENTRIES) -> list[Path]:
    if not (files := listed_files(folder, name, entries)):
        lacks = ENTRIES[1] if any(folder.glob("model-*-of-*.safetensors")) else entries[0]
        raise ParedownError(f"{name} has no weights: there is no {lacks}. Download or copy the whole model.")
    if missing := [file.name for file in files if not file.is_file()]:
        raise ParedownError(
            f"{name} lacks {len(missing)} of its {len(files)} shards, such as {missing[0]}. Download or copy the rest."
        )
    return files


class Mapped(Mapping[str, Tensor]):
    """The tensors of a safetensors file. They take memory only while they are in use."""

    def __init__(self, file: Path) -> None:
        self.file: Any = safe_open(file, "pt")

    def __getitem__(self, key: str) -> Tensor:
        return self.file.get_tensor(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.file.keys())

    def __len__(self) -> int:
        return len(self.file.keys())

    def outline(self, key: str) -> Tensor:
        found = self.file.get_slice(key)
        return torch.empty(found.get_shape(), dtype=PRECISIONS.get(found.get_dtype(), torch.int8), device="meta")


def is_mappable(file: Path) -> bool:
    """All are but those that torch wrote before its version 1.6."""
    return file.suffix == ".safetensors" or is_zipfile(file)


def open_tensors(file: Path, name: str, inside: str = "") -> Mapping[str, Tensor]:
    """A training checkpoint may have them under the key `inside`."""
    refuse_pointer(file, name)
    with _explained(file, name):
        if file.suffix == ".safetensors":
            return Mapped(file)
        tensors = torch.load(file, "cpu", weights_only=True, mmap=is_mappable(file))
        tensors = tensors.get(inside, tensors) if isinstance(tensors, dict) else None
        if tensors is None or not all(isinstance(key, str) and isinstance(t, Tensor) for key, t in tensors.items()):
            raise ParedownError(
                f"The {file.name} of {name} holds something other than named tensors. Save the model with "
                "save_pretrained, and give that folder."
            )
        return {key: tensor.detach() for key, tensor in tensors.items()}


def outlines(file: Path, name: str) -> dict[str, Tensor]:
    """Its tensors on the meta device."""
    tensors = open_tensors(file, name)
    if isinstance(tensors, Mapped):
        return {key: tensors.outline(key) for key in tensors}
    return {key: torch.empty_like(tensor, device="meta") for key, tensor in tensors.items()}


def main_precision(tensors: Iterable[Tensor]) -> torch.dtype | None:
    """That of most numbers: some checkpoints keep their norms in float32."""
    counts = Counter[torch.dtype]()
    for tensor in tensors:
        counts[tensor.dtype] += tensor.numel()
    return max(counts.keys() & PRECISIONS.values(), key=counts.__getitem__, default=None)


@contextmanager
def _explained(file: Path, name: str) -> Iterator[None]:
    try:
        yield
    except (ParedownError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise ParedownError(
                f"The {file.name} of {name} is a pickle of more than tensors, and loading it could run code. "
                "Get the model as safetensors."
            ) from error
        cause = "it is truncated" if _is_cut_short(file, name, error) else "it is damaged, or holds no weights"
        cause += f" ({quoted(error)})" * isinstance(error, OSError | SafetensorError)
        raise ParedownError(f"The {file.name} of {name} cannot be read: {cause}. Download or copy it again.") from error


def _is_cut_short(file: Path, name: str, error: Exception) -> bool:
    """It starts as its format does. A zip file's table of contents is at its end."""
    start = first_bytes(file, name)
    if file.suffix == ".safetensors":
        return len(start) < 9 or (start[8:9] == b"{" and bool(re.search("incomplete|length", str(error))))
    return not start or (start.startswith((b"PK", b"\x80")) and not is_zipfile(file))
