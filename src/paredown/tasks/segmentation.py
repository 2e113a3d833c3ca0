"""A class for each pixel. A sample is one window of an image; whole images are put together from several."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from more_itertools import sliced
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.functional import interpolate

from paredown.data.scenes import Scene
from paredown.errors import ParedownError
from paredown.hardware import Hardware
from paredown.tasks.base import Batch
from paredown.tasks.images import Eye, ImageTask, Shot, image_batch

_STRIDE = 4  # pixels for each prediction that a loss counts
_OVERLAP = 32  # pixels of two windows, at least
_UNLABELLED = 255


class Segmentation(ImageTask):
    labels = "annotation"
    columns = "the columns image and annotation, or a folder that holds images/ and annotations/"

    def label(self, scene: Scene, eye: Eye) -> int:
        return 0 if scene.mask else -1

    def collate(self, shots: Sequence[Shot], eye: Eye, hardware: Hardware) -> list[Batch]:
        images, masks = zip(*(self._window(shot, eye) for shot in shots), strict=True)
        inputs = {"pixel_values": eye.processed(images).to(hardware.device, hardware.dtype)}
        return [image_batch(shots, inputs, torch.stack(masks).flatten())]

    def features(self, model: Any, batch: Batch) -> Tensor:
        pixels = batch.inputs["pixel_values"]
        size = pixels.shape[2] // _STRIDE, pixels.shape[3] // _STRIDE
        return model(pixels, size).logits.permute(0, 2, 3, 1).flatten(0, 2)

    def classes_of(self, scene: Scene, eye: Eye, size: tuple[int, int]) -> numpy.ndarray:
        """(height, width), with -1 where there is none. `size` is the image's."""
        if scene.mask is None:
            return numpy.full(size[::-1], -1, dtype=numpy.int32)
        with scene.mask.opened() as stored:
            ids = numpy.asarray(ImageOps.exif_transpose(stored)).astype(numpy.int32)
        if ids.ndim == 3 and (ids[..., :3] == ids[..., :1]).all():  # grey, but saved in colour
            ids = ids[..., 0]
        if ids.shape != size[::-1]:
            raise ParedownError(
                f"{scene.mask.where}: the mask has colours, or not its image's size. Give one class number a pixel."
            )
        ignored, count = eye.config.ignore_label, eye.config.num_labels
        classes = ids if ignored is None else numpy.where(ids == ignored, -1, ids - (ids > ignored))
        classes = numpy.where((ids == _UNLABELLED) & (classes >= count), -1, classes)
        if classes.max() >= count:
            raise ParedownError(
                f"{scene.mask.where}: the mask has the number {ids[classes >= count][0]}, and the model has {count} "
                f"classes. Renumber the masks; {_UNLABELLED} marks a pixel without a class."
            )
        return classes

    @torch.no_grad()
    def segment(self, model: Any, image: Image.Image, eye: Eye, hardware: Hardware, scale: float = 1) -> Tensor:
        """(classes, height, width): probabilities from overlapping windows, at `scale` times the usual size."""
        window = _window_size(eye)
        pixels = eye.processed([image.resize(_scaled(image.size, window, scale), Image.Resampling.BILINEAR)])
        pixels = pixels[0].to(hardware.device, hardware.dtype)
        rows, columns = (
            [slice(at, at + side) for at in (*range(0, whole - side, max(side - _OVERLAP, side // 2)), whole - side)]
            for whole, side in zip(pixels.shape[1:], window[::-1], strict=True)
        )
        places = [(slice(None), row, column) for row in rows for column in columns]
        sums = pixels.new_zeros(eye.config.num_labels, *pixels.shape[1:], dtype=torch.float32)
        counts, each = torch.zeros_like(sums[:1]), max(1, hardware.pass_tokens // eye.length)
        for some in sliced(places, each):
            for place, logits in zip(some, model(torch.stack([pixels[at] for at in some])).logits, strict=True):
                sums[place] += logits
                counts[place] += 1
        return interpolate((sums / counts)[None], image.size[::-1], mode="bilinear")[0].softmax(0)

    def _window(self, shot: Shot, eye: Eye) -> tuple[Image.Image, Tensor]:
        """The middle of the image, or for a view any part of it at any scale. Its mask is coarser."""
        image, rng, window = shot.scene.images[0].rgb(), random.Random(shot.view), _window_size(eye)
        mask = Image.fromarray(self.classes_of(shot.scene, eye, image.size))
        scaled = _scaled(image.size, window, rng.uniform(1, 1.75) if shot.view else 1)
        width, height = (
            min(side, side * part / whole) for side, part, whole in zip(image.size, window, scaled, strict=True)
        )
        left, top = (
            spare * (rng.random() if shot.view else 0.5) for spare in (image.width - width, image.height - height)
        )
        box = left, top, min(left + width, image.width), min(top + height, image.height)
        image = image.resize(window, Image.Resampling.BILINEAR, box)
        mask = mask.resize((window[0] // _STRIDE, window[1] // _STRIDE), Image.Resampling.NEAREST, box)
        if shot.view and rng.random() < 0.5:
            image, mask = ImageOps.mirror(image), ImageOps.mirror(mask)
        return image, torch.from_numpy(numpy.array(mask))


def _window_size(eye: Eye) -> tuple[int, int]:
    """(width, height), as Pillow has it."""
    size = eye.config.encoder_config.image_size
    return (size, size) if isinstance(size, int) else (size[1], size[0])


def _scaled(size: tuple[int, int], window: tuple[int, int], scale: float) -> tuple[int, int]:
    """Usually the least size that covers a window; and never less."""
    factor = max(1, scale) * max(part / whole for part, whole in zip(window, size, strict=True))
    width, height = (max(part, math.floor(whole * factor + 0.5)) for part, whole in zip(window, size, strict=True))
    return width, height
