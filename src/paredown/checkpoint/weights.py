"""Reads a checkpoint's tensors by name, a few at a time."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paredown.checkpoint.adapters import Adapter
from paredown.checkpoint.configs import already_quantized
from paredown.checkpoint.names import Names
from paredown.checkpoint.shards import PRECISIONS, is_mappable, open_tensors, outlines
from paredown.errors import ParedownError
from paredown.hardware import dtype_name

Read = Callable[[Iterable[str]], dict[str, Tensor]]
_BUFFERS = r"\.(inv_freq|position_ids|attn\.bias|attn\.masked_bias)$"  # which older transformers stored
_PRETRAINING = r"^(cls|pooler|vocab_transform|vocab_layer_norm|vocab_projector)\."  # heads that a classifier replaces


class Weights:
    """Creating one checks the names and shapes of all tensors, without reading them.

    transformers fills missing tensors with random values and drops extra ones; here, both are errors.
    """

    def __init__(
        self, files: list[Path], name: str, names: Names, dtype: torch.dtype, adapter: Adapter | None = None
    ) -> None:
        self.name, self.names, self.structure, self.dtype, self.adapter = name, names, names.structure, dtype, adapter
        self.files: dict[str, tuple[Path, str]] = {}  # by the tensor's present name: its file, and its name there
        self.unmapped = lru_cache(1)(partial(open_tensors, name=name))  # such a file can only be read whole
        found = {file: outlines(file, name) for file in files}
        for file, tensors in found.items():
            self.files |= {names.modern(key): (file, key) for key in tensors}
        origins = {name: names.origin(name).name for name in self.structure.weights}
        twins = names.twins | (adapter.twins if adapter else {})
        doubled = [name for name in self.structure.tied if origins[name] in self.files]
        for one, other in twins.items():  # a file may hold either name, or both
            if known := self.files.get(one) or self.files.get(other):
                self.files = {one: known, other: known} | self.files
        self._check_precisions(found, set(origins.values()))
        self._check_names({origins[name] for name in origins.keys() - self.structure.tied}, set(origins.values()))
        shapes = {name: self._tensor(name, found.__getitem__).shape for name in origins}
        require_shapes(self.name, {name: (shape, self.structure.tensor_shape(name)) for name, shape in shapes.items()})
        for name in doubled:
            head, embedding = self.read([name, self.structure.tied[name]]).values()
            if not torch.equal(head, embedding) and is_finite(embedding):  # NaN has a message of its own
                raise false_tie(self.name)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        opened = cache(self._open)
        return {name: self._tensor(name, opened).to(self.dtype) for name in names}

    def _open(self, file: Path) -> Mapping[str, Tensor]:
        return open_tensors(file, self.name) if is_mappable(file) else self.unmapped(file)

    def _tensor(self, name: str, opened: Callable[[Path], Mapping[str, Tensor]]) -> Tensor:
        origin, take = self.names.origin(name)

        def stored() -> Tensor:
            file, key = self.files[origin]
            return opened(file)[key]

        return take(self.adapter.merged(origin, stored) if self.adapter else stored())

    def _check_precisions(self, found: Mapping[Path, Mapping[str, Tensor]], wanted: set[str]) -> None:
        for file, key in (self.files[origin] for origin in sorted(wanted & self.files.keys())):
            if found[file][key].dtype not in PRECISIONS.values():
                raise already_quantized(self.name, f"{key} holds integers or 8-bit numbers")

    def _check_names(self, needed: set[str], known: set[str]) -> None:
        adapter, layout, kind = self.adapter, self.names.layout, self.structure.kind
        spare = _BUFFERS, layout and layout.ignored, self.structure.family.unused
        ignored = "|".join(map(str, filter(None, (*spare, adapter and adapter.has_head and _PRETRAINING))))
        missing = (key for key in needed - self.files.keys() if not (adapter and adapter.replaces(key)))
        require_matching(self.name, kind, "missing", missing)
        require_matching(
            self.name, kind, "unexpected", (k for k in self.files.keys() - known if not re.search(ignored, k))
        )


def require_matching(name: str, kind: Any, fault: str, keys: Iterable[str]) -> None:
    if keys := sorted(keys):
        raise ParedownError(
            f"The weights of {name} do not match its config: {len(keys)} {fault} tensors, such as {keys[0]}. "
            f"Use a complete checkpoint of a {kind.__name__}."
        )


def require_shapes(name: str, shapes: Mapping[str, tuple[Iterable[int], Iterable[int]]]) -> None:
    """Each tensor's shape as it is, and as it should be."""
    for key, (found, expected) in shapes.items():
        if tuple(found) != tuple(expected):
            raise ParedownError(
                f"The tensor {key} of {name} has the shape {tuple(found)}, but its config implies {tuple(expected)}. "
                "Use the config.json that was saved with these weights."
            )


def is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or all(bound.isfinite() for bound in tensor.aminmax())


def require_finite(name: str, tensors: Mapping[str, Tensor]) -> None:
    for key, tensor in tensors.items():
        if not is_finite(tensor):
            raise ParedownError(
                f"The tensor {key} of {name} holds NaN or infinite values: its training diverged, or it overflowed "
                f"{dtype_name(tensor.dtype)}. Use an earlier or more precise checkpoint."
            )


def false_tie(name: str) -> ParedownError:
    return ParedownError(
        f"The config of {name} ties its embeddings, but its weights hold two different ones. "
        "Set tie_word_embeddings to false."
    )
