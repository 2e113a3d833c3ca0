"""One class for an image, or a verdict on a statement about two."""

from collections.abc import Sequence
from typing import Any

import torch
from more_itertools import sliced
from torch import Tensor

from paredown.data.scenes import Scene
from paredown.errors import ParedownError
from paredown.hardware import Hardware, lower_precision
from paredown.tasks.base import Batch
from paredown.tasks.images import Eye, ImageTask, Shot, Text, first, image_batch, owners

_TRUTH = {None: -1, "false": 0, "0": 0, "no": 0, "true": 1, "1": 1, "yes": 1}


class ImageClassification(ImageTask):
    columns = "a folder of images with a folder for each class, or a table with the columns image and label"

    def label(self, scene: Scene, eye: Eye) -> int:
        return eye.number(scene.label, eye.names, eye.config.num_labels)

    def collate(self, shots: Sequence[Shot], eye: Eye, hardware: Hardware) -> list[Batch]:
        read = 2 if eye.structure.kind.__name__.endswith("WithTeacher") else 1
        inputs = {"pixel_values": eye.pixels(shots, hardware)}
        return [image_batch(shots, inputs, [shot.label for shot in shots], read=read)]

    def features(self, model: Any, batch: Batch) -> Tensor:
        pixels, opaque = batch.inputs["pixel_values"], batch.samples[0].eye.structure.family.opaque
        with lower_precision(pixels.device, pixels.dtype if opaque else torch.float32):
            return super().features(model, batch)


class ImagePairs(ImageTask):
    images, texts = 2, 2
    needs = "two images and a sentence"
    columns = "a table with the columns image0, image1, sentence and label, or NLVR2's own files"

    def shots(self, scene: Scene, eye: Eye) -> list[Shot]:
        texts = [(text, truth[0].lower() if truth else None) for text, truth in scene.questions]
        if wrong := [truth for _, truth in texts if truth not in _TRUTH]:
            raise ParedownError(f"{scene.images[0].where} has the label {wrong[0]!r:.40}. Use true or false.")
        return in_turn(scene, eye, texts)

    def label(self, scene: Scene, eye: Eye) -> int:
        return 0 if any(answers for _, answers in scene.questions) else -1

    def collate(self, shots: Sequence[Shot], eye: Eye, hardware: Hardware) -> list[Batch]:
        statements, truths = zip(*(text for shot in shots for text in shot.texts), strict=True)
        ids, real = eye.tokens(statements, hardware.device)
        inputs = {"input_ids": ids, "attention_mask": real, "pairs": owners(shots, hardware.device)}
        inputs["pixel_values"] = eye.pixels(shots, hardware)
        return [image_batch(shots, inputs, [_TRUTH[truth] for truth in truths], (real, first(real)))]


def in_turn(scene: Scene, eye: Eye, texts: Sequence[Text]) -> list[Shot]:
    """As many shots of one scene as its texts need."""
    return [eye.shot(scene, some) for some in sliced(texts, eye.task.texts)]
