"""What a chat model's vision tower makes of images, and a memory for that where the tower does not change."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from paredown.data.pictures import Picture
from paredown.family import Tower
from paredown.hardware import Hardware
from paredown.shelf import Shelf
from paredown.taps import Site, record
from paredown.tasks.base import Batch
from paredown.tasks.talks import Listener


@dataclass(frozen=True)
class Views:
    """The images of a batch. They are decoded only if a model has to look at them."""

    pictures: Sequence[Picture]
    eye: Listener
    hardware: Hardware
    sight: "Sight | None" = None

    @cached_property
    def pixels(self) -> Tensor:
        tiles = torch.cat([self.eye.tiles(picture.rgb()) for picture in self.pictures])
        return tiles.to(self.hardware.device, self.hardware.dtype)

    def states(self, model: Any) -> Tensor:
        """(tiles, patches, hidden): what the aligner reads."""
        if self.sight:
            return torch.cat([self.sight.recall(model, picture, self) for picture in self.pictures])
        return vision_states(model, self.eye.structure.family.towers[0], self.pixels)

    def embedded(self, model: Any) -> Tensor:
        """(tokens, hidden): the language model's inputs."""
        return model.get_submodule(self.eye.structure.family.aligner)(self.states(model)).flatten(0, 1)


def vision_states(model: Any, tower: Tower, pixels: Tensor) -> Tensor:
    with record(model, site := Site(tower.output, "output")) as seen:
        model.get_submodule(tower.root)(pixels)
    return seen[site][:, int(getattr(model.config, "vision_feature_select_strategy", None) == "default") :]


class Sight:
    """The states of one vision tower, by image, until they fill `room` bytes.

    Each image is looked at alone, so that its states never depend on its company, and a resumed run finds the same.
    """

    def __init__(self, shelf: Shelf, room: int) -> None:
        self.shelf, self.room, self.known = shelf, room, set[Picture]()

    @torch.no_grad()
    def recall(self, model: Any, picture: Picture, views: Views) -> Tensor:
        if picture in self.known:
            return self.shelf[id(self), picture.digest]
        states = replace(views, pictures=[picture], sight=None).states(model)
        if states.nbytes <= self.room:
            self.shelf[id(self), picture.digest], self.room = states, self.room - states.nbytes
            self.known.add(picture)
        return states


def remembered(batch: Batch, sight: Sight | None) -> Batch:
    """The same batch, which now takes its images from that memory, and so passes through no vision tower."""
    if sight is None or "views" not in batch.inputs:
        return batch
    inputs: dict[str, Any] = batch.inputs
    towers = {name: masks for name, masks in batch.towers.items() if name != "vision"}
    return replace(batch, inputs=inputs | {"views": replace(inputs["views"], sight=sight)}, towers=towers)
