"""What an image classifier is given: a shape, and the range to which its processor maps each channel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from paredown.errors import ParedownError


@dataclass(frozen=True)
class Pixels:
    shape: tuple[int, int, int]  # channels, height, width
    black: Tensor  # (channels, 1, 1)
    white: Tensor

    @classmethod
    def of(cls, processor: Any, config: Any, name: str) -> "Pixels":
        """By trying it, since each kind of processor has settings of its own."""
        tower = getattr(config, "vision_config", None) or getattr(config, "encoder_config", config)
        side = getattr(tower, "image_size", None) or 224
        size = (side, side) if isinstance(side, int) else tuple(side[::-1])  # for a processor that does not resize
        try:
            black, white = processed(processor, config, [Image.new("RGB", size, c) for c in ("black", "white")])
        except ValueError as error:
            raise ParedownError(f"The image processor of {name} does not fit its config: {error}") from error
        channels, height, width = black.shape
        return cls((channels, height, width), black.mean((1, 2), True), white.mean((1, 2), True))

    def inputs(self, images: Tensor) -> Tensor:
        """From values between 0 and 1."""
        return torch.addcmul(self.black.to(images.device), images, (self.white - self.black).to(images.device))

    def as_bytes(self, inputs: Tensor) -> Tensor:
        black, white = self.black.to(inputs.device), self.white.to(inputs.device)
        return ((inputs.detach() - black) * (255 / (white - black))).round().clamp(0, 255).byte()

    @property
    def mean_and_std(self) -> tuple[list[float], list[float]]:
        std = 1 / (self.white - self.black).flatten()
        return (-self.black.flatten() * std).tolist(), std.tolist()


def processed(processor: Any, config: Any, images: Sequence[Image.Image]) -> Tensor:
    channels = getattr(config, "pretrained_cfg", {}).get("input_size", [3])[0]  # timm's
    grey = getattr(getattr(config, "vision_config", config), "num_channels", channels) == 1
    return processor([image.convert("L") if grey else image for image in images], return_tensors="pt")["pixel_values"]


def to_image(values: Tensor) -> Image.Image:
    """From bytes of (channels, height, width)."""
    return Image.fromarray(values.cpu().permute(1, 2, 0).squeeze(2).numpy())
