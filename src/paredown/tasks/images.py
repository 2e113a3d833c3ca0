"""What all tasks on images share: samples, their random views, and the way to pixels and tokens."""

import math
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from paredown.data.labels import Named
from paredown.data.pictures import Picture
from paredown.data.samples import Encoder, Sample
from paredown.data.scenes import Scene
from paredown.family import Tower
from paredown.hardware import Hardware
from paredown.progress import Advance
from paredown.structure import Structure
from paredown.tasks.base import Batch
from paredown.tasks.pixels import Pixels, processed

Text = tuple[str, str | None]  # what the model is given, and what it should make of that, if that is known
_USUAL_TEXT = 16  # tokens
_PATCH = 256  # pixels that count as a token, for a model that has none
# The least share of an image's area in a view, by whether that is mild. Only the others may be mirrored. Where labels
# are learnt all are mild, since a label may be about any part of the image, and about left and right.
_LEAST_AREA, _MILD_SHARE = {True: 0.8, False: 0.3}, 1 / 3


@dataclass(frozen=True)
class Shot(Sample):
    """One scene with some of its texts. Pixels and tokens are made from it when it is batched."""

    scene: Scene = field(kw_only=True)
    eye: "Eye" = field(kw_only=True, compare=False, repr=False)
    texts: tuple[Text, ...] = ()
    view: int = 0  # the seed of its crop. 0 is the whole image

    def __len__(self) -> int:
        return self.eye.length

    @property
    def targets(self) -> int:
        return 1

    @property
    def content(self) -> bytes:
        return repr(self.scene).encode()

    def varied(self, rng: random.Random, again: bool = True) -> "Shot":
        view = rng.getrandbits(32) + 1 if again and self.eye.augments else 0
        return replace(self, texts=self.eye.task.other_texts(self, rng), view=view)


class Eye(Encoder):
    """Makes one model's samples. All count as equally many tokens: an image's patches, and a usual amount of text."""

    def __init__(self, task: "ImageTask", structure: Structure, processor: Any, tokenizer: Any, limit: int) -> None:
        self.task, self.structure, self.config = task, structure, structure.config
        self.processor, self.tokenizer, self.limit = processor, tokenizer, limit  # the most tokens of a text
        self.fills = self.config.model_type == "siglip"  # it reads its last position, and was trained with all filled
        towers = structure.family.towers
        self.patches = {tower.name: tower.tokens(self.config) for tower in towers if tower.tokens}
        text = self.config.text_config.max_position_embeddings if self.fills else _USUAL_TEXT
        if structure.family.opaque:
            self.length = math.ceil(math.prod(Pixels.of(processor, self.config, "the model").shape[1:]) / _PATCH)
        else:
            self.length = task.images * self.patches[towers[0].name] + task.texts * text
        self.classes: Sequence[tuple[str, ...]] = ()  # from --classes
        self.prompt_form = "a photo of a {}."
        self.augments, self.supervised = True, False  # the latter: the data's own labels are learnt
        self.written: Mapping[str, Any] | None = None  # the original's texts, where the data has none
        self.unusable: set[Scene] = set()
        self.unknown: set[str] = set()  # labels

    def fits(self, scene: Scene) -> bool:
        return len(scene.images) == self.task.images

    @property
    def notes(self) -> list[str]:
        notes = [f"{len(self.unusable)} images were skipped: they lack {self.task.needs}."] * bool(self.unusable)
        unknown = (
            f"{len(self.unknown)} labels in the data are not among the classes, so their images count as unlabelled"
        )
        return notes + [f"{unknown}. --classes can say which class each is."] * bool(self.unknown)

    def nothing_in(self, name: str) -> str:
        return f"{name} has no row with {self.task.needs}. This model needs {self.task.columns}."

    def pieces(self, documents: Sequence[Any]) -> Iterator[Any]:
        return iter(documents)

    def encode(self, documents: Iterable[Any]) -> list[Sample]:
        shots: list[Sample] = []
        for scene in documents:
            found = self.task.shots(scene, self) if self.fits(scene) else []
            self.unusable.update([] if found else [scene])
            shots += (shot for shot in found if self.written is None or not self.task.unwritten(shot))
        return shots

    def recode(self, sample: Any, tokenizer: Any = None) -> list[Sample]:
        self.written = sample.eye.written
        return [replace(sample, eye=self, label=self.task.label(sample.scene, self))]

    def shot(self, scene: Scene, texts: Iterable[Text] = ()) -> Shot:
        return Shot((), (), label=self.task.label(scene, self), scene=scene, eye=self, texts=tuple(texts))

    def number(self, label: int | str | None, names: Mapping[str, int], count: int) -> int:
        """A label's class among `count`: by its name, else by its number if the data has as many classes. Or -1."""
        if label is None:
            return -1
        if (name := plain(label.names[label] if isinstance(label, Named) else str(label))) in names:
            return names[name]
        if isinstance(label, Named) and name.isdecimal():  # its place among the others says nothing: 10 comes before 2
            if all(other.isdecimal() and int(other) < count for other in label.names):
                return int(name)
        elif isinstance(label, int) and (len(label.names) == count if isinstance(label, Named) else 0 <= label < count):
            return int(label)
        self.unknown.add(name)
        return -1

    @cached_property
    def names(self) -> dict[str, int]:
        """The class of each name that has only one. A class such as "tench, Tinca tinca" has several."""
        own = getattr(self.config, "id2label", {}) if "labels" in self.structure.family.dims else {}
        listed = [*((number, (name,)) for number, name in own.items()), *enumerate(self.classes)]
        found: dict[str, set[int]] = {}
        for number, names in listed:
            for name in (part for whole in names for part in (whole, *whole.split(","))):
                found.setdefault(plain(name), set()).add(number)
        return {name: min(numbers) for name, numbers in found.items() if len(numbers) == 1}

    def pixels(self, shots: Sequence[Shot], hardware: Hardware) -> Tensor:
        images = [self._view(picture, shot.view) for shot in shots for picture in shot.scene.images]
        return self.processed(images).to(hardware.device, hardware.dtype)

    def processed(self, images: Sequence[Image.Image]) -> Tensor:
        return processed(self.processor, self.config, images)

    def tokens(self, texts: Sequence[str], device: torch.device) -> tuple[Tensor, Tensor]:
        """Their ids, and which of those the model attends to."""
        length = self.config.text_config.max_position_embeddings if self.fills else self.limit
        padding = "max_length" if self.fills else "longest"
        options = {"padding_side": "right", "return_attention_mask": True, "return_tensors": "pt"}
        encoded = self.tokenizer(list(texts), padding=padding, truncation=True, max_length=length, **options)
        return encoded["input_ids"].to(device), (encoded["attention_mask"].bool() | self.fills).to(device)

    def _view(self, picture: Picture, seed: int) -> Image.Image:
        image, rng = picture.rgb(), random.Random(seed)
        if not seed:
            return image
        mild = self.supervised or rng.random() < _MILD_SHARE
        area, aspect = rng.uniform(_LEAST_AREA[mild], 1), math.exp(rng.uniform(-0.2, 0.2))
        shares = min(1, math.sqrt(area * aspect)), min(1, math.sqrt(area / aspect))
        width, height = (math.ceil(side * share) for side, share in zip(image.size, shares, strict=True))
        left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
        image = image.crop((left, top, left + width, top + height))
        return ImageOps.mirror(image) if not mild and rng.random() < 0.5 else image


class ImageTask:
    """Unless a task says otherwise, its features are its logits."""

    loader = classes = None  # each family names its own class
    generates, sees, talks, draws = False, True, False, False
    images, texts = 1, 0  # in one sample; of the texts, at most
    needs, columns, labels = "one image", "the column image", "label"  # for messages
    couples = False  # the loss on its labels compares the samples of a batch

    def encoder(self, model: Any, length: int) -> Encoder:
        return Eye(self, model.structure, model.processor, model.tokenizer, length)

    def shots(self, scene: Scene, eye: Eye) -> list[Shot]:
        return [eye.shot(scene)]

    def label(self, scene: Scene, eye: Eye) -> int:
        """Negative if the scene lacks what its task's own loss needs."""
        raise NotImplementedError

    def other_texts(self, shot: Shot, rng: random.Random) -> tuple[Text, ...]:
        return shot.texts

    def unwritten(self, shot: Any) -> Sequence[Any]:
        """The prompts to which neither the data nor the original has given a text yet."""
        return []

    def complete(self, model: Any, shots: Sequence[Any], hardware: Hardware, advance: Advance) -> dict[str, Any]:
        """What the model writes for those, as `Eye.written` holds it."""
        raise NotImplementedError

    def batches(self, samples: Sequence[Any], hardware: Hardware) -> list[Batch]:
        count = max(1, hardware.pass_tokens // len(samples[0])) if samples else 1
        passes = math.ceil(len(samples) / count)
        groups = (samples[len(samples) * n // passes : len(samples) * (n + 1) // passes] for n in range(passes))
        return [batch for group in groups for batch in self.collate(group, group[0].eye, hardware)]

    def packed(self, rows: Sequence[Sequence[Any]], width: int, hardware: Hardware) -> list[Batch]:
        return self.batches([sample for row in rows for sample in row], hardware)

    def collate(self, shots: Sequence[Shot], eye: Eye, hardware: Hardware) -> list[Batch]:
        raise NotImplementedError

    def features(self, model: Any, batch: Batch) -> Tensor:
        return model(**batch.inputs).logits

    def head(self, model: Any, kind: str = "") -> nn.Module:
        return nn.Identity()


def image_batch(
    shots: Sequence[Shot], inputs: dict[str, Tensor], labels: Any, *texts: tuple[Tensor, Tensor], read: int = 0
) -> Batch:
    """`texts` has the two masks of each text tower. Of an image's tokens, the first `read` lead to a head directly."""
    eye, pixels, waiting = shots[0].eye, inputs["pixel_values"], iter(texts)

    def masks(tower: Tower) -> tuple[Tensor, Tensor]:
        if tower.name not in eye.patches:
            return next(waiting)
        real = pixels.new_ones(len(pixels), eye.patches[tower.name], dtype=torch.bool)
        return real, first(real, read)

    towers = {tower.name: masks(tower) for tower in eye.structure.family.towers}
    labels = torch.as_tensor(labels, dtype=torch.long, device=pixels.device)
    towers = towers or {"": (each := pixels.new_ones(len(pixels), 1, dtype=torch.bool), each)}
    return Batch(inputs, *[*towers.values()][-1], labels, shots, towers)


def first(real: Tensor, count: int = 1) -> Tensor:
    return real & (real.cumsum(1) <= count)


def owners(shots: Sequence[Shot], device: torch.device) -> Tensor:
    """The number of each text's shot."""
    return torch.tensor([number for number, shot in enumerate(shots) for _ in shot.texts], device=device)


def plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().lower()
