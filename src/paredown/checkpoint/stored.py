"""A model in files: its own, or those of a base with an adapter on it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from paredown.checkpoint.adapters import Adapter
from paredown.checkpoint.companions import CONFIG
from paredown.checkpoint.configs import quantization_of, read_config
from paredown.checkpoint.locating import ADAPTER_CONFIG, BASE, Place
from paredown.checkpoint.names import Names
from paredown.checkpoint.shards import main_precision, outlines, weight_files
from paredown.checkpoint.weights import Weights
from paredown.errors import ParedownError
from paredown.structure import Structure


class Checkpoint:
    """Creating one reads the config and any adapter, and downloads no other weights."""

    def __init__(self, place: Place) -> None:
        self.place, self.base = place, place.base or place
        self.config, self.layout = read_config(self.base.folder / CONFIG, self.base.name)
        if place.base and quantization_of(self.config):
            raise ParedownError(
                f"The base {self.base.name} of the adapter {place.name} is already quantized. In its {ADAPTER_CONFIG}, "
                f"set {BASE} to the model that this base was made from."
            )
        self.adapter = Adapter(place) if place.base else None
        if self.adapter and self.adapter.has_head:
            self.config.architectures = None  # the base may have been saved with another head, or none
        self.precision: torch.dtype | None = None  # of the files
        self.looked = bool(quantization_of(self.config))  # for that, which says nothing of a quantized model

    @property
    def dtype(self) -> torch.dtype:
        """That of the files, which config.json often misstates. Its word is taken only while they are not here."""
        if not self.looked:
            self.looked = True
            with suppress(ParedownError):  # which will be raised when the weights are needed
                self._look(weight_files(self.base.folder, self.base.name))
        return self.precision or self.config.dtype or torch.float32

    def weight_files(self) -> list[Path]:
        """Those of the base, if it has an adapter. They are downloaded, and known to be whole."""
        files = self.base.weight_files()
        if not self.precision:
            self._look(files)
        return files

    def adapted(self, structure: Structure, skeleton: Any) -> Any:
        """The config after the adapter has changed the base that these describe."""
        assert self.adapter
        return self.adapter.fit(Names(structure, self.layout), skeleton, self.config)

    def weights(self, structure: Structure) -> Weights:
        return Weights(self.weight_files(), self.base.name, Names(structure, self.layout), self.dtype, self.adapter)

    def _look(self, files: list[Path]) -> None:
        found = main_precision(tensor for file in files for tensor in outlines(file, self.base.name).values())
        self.looked, self.precision = True, None if quantization_of(self.config) else found
