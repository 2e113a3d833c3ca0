"""The ways in which a model's weights come into memory. A source has one of these loaders."""

import io
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from itertools import chain
from typing import Any

import torch

from paredown.assembly import assemble, fill
from paredown.checkpoint.configs import QUANTIZERS
from paredown.checkpoint.stored import Checkpoint
from paredown.checkpoint.weights import Read, false_tie, require_finite, require_matching, require_shapes
from paredown.errors import ParedownError, quoted, require_packages
from paredown.hardware import Hardware
from paredown.paging import placed
from paredown.structure import Structure


class Loader(ABC):
    @abstractmethod
    def reader(self) -> Read:
        """Checks the weights, and then gives any of them by name."""

    @abstractmethod
    def model(self) -> Any:
        """In its stored precision."""

    @abstractmethod
    def placed(self, hardware: Hardware, whole: bool) -> AbstractContextManager[Any]:
        """A frozen copy on the device."""

    @abstractmethod
    def load(self, dtype: torch.dtype | None, device: Any) -> Any:
        """For the user."""


@dataclass
class Described(Loader):
    """Its family describes each weight, so that no step needs all of them at once."""

    name: str
    structure: Structure
    open: Callable[[], Read]

    @cached_property
    def read(self) -> Read:
        read = self.open()
        for group in self.structure.groups():
            require_finite(self.name, read(group))
        return read

    def reader(self) -> Read:
        return self.read

    def model(self) -> Any:
        return assemble(self.structure.kind, self.structure.config, self.read(chain(*self.structure.groups())))

    def placed(self, hardware: Hardware, whole: bool) -> AbstractContextManager[Any]:
        return placed(self.structure, self.read, hardware, whole)

    def load(self, dtype: torch.dtype | None, device: Any) -> Any:
        """Only parameters are cast: rotary frequencies need their precision."""
        model = self.model()
        if dtype:
            model.config.dtype = dtype
            fill(model, {name: parameter.detach().to(dtype) for name, parameter in model.named_parameters()})
        return model.to(device)


class Loaded(Described):
    """The same for a model that is in memory already."""

    def __init__(self, name: str, structure: Structure, given: Any, generates: bool) -> None:
        super().__init__(name, structure, self._open)
        self.given, self.generates = given, generates

    def _open(self) -> Read:
        if self.generates and self.structure.config.tie_word_embeddings and not self.structure.tied:
            raise false_tie(self.name)
        return lambda names: {name: self.given.get_parameter(name).detach().cpu() for name in names}

    def placed(self, hardware: Hardware, whole: bool) -> AbstractContextManager[Any]:
        return nullcontext(hardware.place(self.given)) if whole else super().placed(hardware, whole)


@dataclass
class Opaque(Loader):
    """An image classifier that is only known as a whole."""

    name: str
    open: Callable[[], Any]

    @cached_property
    def whole(self) -> Any:
        require_finite(self.name, dict((model := self.open()).named_parameters()))
        return model

    def reader(self) -> Read:
        return _reader(self.whole)

    def model(self) -> Any:
        return self.whole

    def placed(self, hardware: Hardware, whole: bool) -> AbstractContextManager[Any]:
        return nullcontext(hardware.place_exactly(self.whole))  # it computes under autocast

    def load(self, dtype: torch.dtype | None, device: Any) -> Any:
        self.whole.config.dtype = dtype or self.whole.config.dtype
        return self.whole.to(device, dtype)


@dataclass
class Quantized(Loader):
    """Only transformers and the library of its format can load it."""

    checkpoint: Checkpoint
    structure: Structure
    format: str

    def reader(self) -> Read:
        return _reader(self._load(unpacked=True))

    def model(self) -> Any:
        return self._load()

    def placed(self, hardware: Hardware, whole: bool) -> AbstractContextManager[Any]:
        return nullcontext(self._load(True, dtype=hardware.dtype, device_map=hardware.device))

    def load(self, dtype: torch.dtype | None, device: Any) -> Any:
        return self._load(dtype=dtype or "auto", device_map=device)

    def _load(self, unpacked: bool = False, **placement: Any) -> Any:
        """transformers has no kernel for w4a16, and would otherwise unpack it in the first call of the whole model."""
        require_packages(self.checkpoint.place.name, QUANTIZERS[self.format], "accelerate")
        if unpacked and self.format == "w4a16":
            placement["quantization_config"] = import_module("transformers").CompressedTensorsConfig(dequantize=True)
        self.checkpoint.weight_files()  # whose download shows its progress
        # It would warn that two such configs are merged, and compressed-tensors would draw bars of its own.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            model, found = _from_pretrained(self.checkpoint, self.structure, **placement)
        require_matching(self.checkpoint.place.name, self.structure.kind, "missing", found["missing_keys"])
        if self.format == "nf4" and isinstance(dtype := placement.get("dtype"), torch.dtype):  # it was ignored
            for parameter in (each for each in model.parameters() if type(each) is torch.nn.Parameter):
                parameter.data = parameter.data.to(dtype)
            for module in (each for each in model.modules() if hasattr(each, "compute_dtype")):
                module.compute_dtype = dtype
        return model.requires_grad_(False)


@torch.no_grad()
def load_opaque(checkpoint: Checkpoint, structure: Structure) -> Any:
    adapter, name = checkpoint.adapter, checkpoint.base.name
    checkpoint.weight_files()  # which settle its dtype
    model, found = _from_pretrained(checkpoint, structure, dtype=checkpoint.dtype, ignore_mismatched_sizes=True)

    def needed(key: str) -> bool:
        return not (key.endswith("num_batches_tracked") or (adapter and adapter.replaces(key)))

    require_matching(name, structure.kind, "missing", filter(needed, found["missing_keys"]))
    require_matching(name, structure.kind, "unexpected", found["unexpected_keys"])
    require_shapes(name, {key: (stored, wanted) for key, stored, wanted in found["mismatched_keys"] if needed(key)})
    if adapter:
        tensors = model.state_dict()
        merged = {key: adapter.merged(key, tensors[key].clone).to(tensors[key].dtype) for key in adapter.changes}
        require_shapes(adapter.name, {key: (tensor.shape, tensors[key].shape) for key, tensor in merged.items()})
        model.load_state_dict(merged, strict=False, assign=True)
    return model


def _from_pretrained(checkpoint: Checkpoint, structure: Structure, **settings: Any) -> tuple[Any, dict[str, Any]]:
    """With the config as it was checked, and never the folder's own."""
    with _explained(checkpoint.base.name):
        return structure.kind.from_pretrained(
            checkpoint.base.folder, config=structure.config, output_loading_info=True, **settings
        )


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (OSError, RuntimeError, ValueError, LookupError) as error:
        raise ParedownError(
            f"The weights of {name} cannot be read: {quoted(error)}. Download or copy them again."
        ) from error


def _reader(model: Any) -> Read:
    tensors = model.state_dict()
    return lambda names: {name: tensors[name] for name in names}
