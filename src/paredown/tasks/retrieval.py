"""Images and texts as embeddings in one space. BLIP also has a head that says whether a pair matches."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from paredown.data.labels import Named
from paredown.data.scenes import Scene
from paredown.hardware import Hardware
from paredown.taps import Site, tap
from paredown.tasks.base import Batch
from paredown.tasks.images import Eye, ImageTask, Shot, Text, first, image_batch, owners
from paredown.tuning import positions_first

_FORMS = ("a photo of a {}.", "a photo of a {}.", "{}", "a {} in the {}", "a picture of {} and {}", "{} {} with {} {}")
_BLIP_SCALE = 1 / 0.07  # transformers' class has lost the learnt one; this is where it started


class Retrieval(ImageTask):
    """A shot's texts are its image's captions. Without labels to learn, one is made up from the vocabulary instead:
    a text tower that is fitted to captions alone forgets all other words."""

    texts, couples, labels = 3, True, "caption"
    columns = "images, and for its metrics the column caption or label"

    def shots(self, scene: Scene, eye: Eye) -> list[Shot]:
        shot = eye.shot(scene, ((caption, None) for caption in self.captions(scene, eye)[: self.texts]))
        if shot.texts or eye.supervised:
            return [shot] if shot.texts else []
        return [shot.varied(random.Random(scene.images[0].digest), again=False)]

    def label(self, scene: Scene, eye: Eye) -> int:
        return 0 if self.captions(scene, eye) else -1

    def captions(self, scene: Scene, eye: Eye) -> Sequence[str]:
        name = None if scene.captions else self.class_name(scene, eye)
        return [self.prompt(name, eye)] if name else scene.captions

    def class_name(self, scene: Scene, eye: Eye) -> str | None:
        label = scene.label
        if eye.classes:
            return eye.classes[number][0] if (number := eye.number(label, eye.names, len(eye.classes))) >= 0 else None
        name = label.names[label] if isinstance(label, Named) else label
        if isinstance(name, str) and not name.lstrip("n").isdecimal():  # no number, and no WordNet id
            return name
        eye.unknown.update([] if name is None else [str(name)])
        return None

    def prompt(self, name: str, eye: Eye) -> str:
        return eye.prompt_form.replace("{}", name.split(",")[0].replace("_", " "))

    def other_texts(self, shot: Shot, rng: random.Random) -> tuple[Text, ...]:
        captions, free = self.captions(shot.scene, shot.eye), not shot.eye.supervised
        texts = rng.sample(captions, min(len(captions), self.texts - free))
        for form in rng.choices(_FORMS, k=(self.texts - len(texts)) * free):
            texts.append(form.format(*rng.choices(_words(shot.eye.tokenizer), k=4)))
        return tuple((text, None) for text in texts)

    def collate(self, shots: Sequence[Shot], eye: Eye, hardware: Hardware) -> list[Batch]:
        """The features are all images and then all texts. A row's label is the first image that has its captions."""
        ids, real = eye.tokens([text for shot in shots for text, _ in shot.texts], hardware.device)
        inputs = {"pixel_values": eye.pixels(shots, hardware), "input_ids": ids, "attention_mask": real}
        kinds = [self.captions(shot.scene, eye) or shot.scene for shot in shots]
        labels = torch.tensor(list(map(kinds.index, kinds)), device=hardware.device)
        labels = torch.cat([labels, labels[owners(shots, hardware.device)]])
        batch = image_batch(shots, inputs, labels, (real, self._read(real)), read=not eye.fills)
        return [replace(batch, embeds=True)]

    def features(self, model: Any, batch: Batch) -> Tensor:
        images, _ = self.see(model, batch.inputs["pixel_values"])
        return torch.cat([images, self.read(model, batch.inputs["input_ids"], batch.inputs["attention_mask"])])

    def see(self, model: Any, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The embeddings, and whatever `match` needs."""
        with tap(
            model.vision_model, {Site("head", "input"): positions_first} if hasattr(model.vision_model, "head") else {}
        ):
            return model.get_image_features(pixel_values=pixels).pooler_output, None

    def read(self, model: Any, ids: Tensor, real: Tensor) -> Tensor:
        """CLIP never attends to its padding, and SigLIP always does."""
        return model.get_text_features(input_ids=ids).pooler_output

    def width(self, config: Any) -> int:
        """Of an embedding."""
        keys = (key for key in ("image_text_hidden_size", "projection_dim") if hasattr(config, key))
        return getattr(config, next(keys, ""), config.vision_config.hidden_size)

    def similarities(self, model: Any, images: Tensor, texts: Tensor) -> Tensor:
        """(images, texts), as logits."""
        scale = model.logit_scale.float().exp() if hasattr(model, "logit_scale") else _BLIP_SCALE
        return scale * normalize(images.float()) @ normalize(texts.float()).T

    def contrast(self, model: Any, features: Tensor, batch: Batch) -> Tensor:
        """The loss on which the model was trained, summed over its images and texts."""
        count = len(batch.samples)
        logits = self.similarities(model, features[:count], features[count:])
        matches = batch.labels[:count, None] == batch.labels[count:]
        if hasattr(model, "logit_bias"):
            losses = -logsigmoid((logits + model.logit_bias.float()) * (2 * matches - 1))
            return losses.sum() * len(features) / losses.shape[1]
        return -sum((logits.log_softmax(axis) * matches / matches.sum(axis, True)).sum() for axis in (0, 1))  # type: ignore[return-value]

    def _read(self, real: Tensor) -> Tensor:
        return first(real.flip(1)).flip(1)


class Matching(Retrieval):
    """Only matching uses cross-attention. So shots give a second batch: a text of each, with its image and another."""

    def collate(self, shots: Sequence[Shot], eye: Eye, hardware: Hardware) -> list[Batch]:
        (embedding,) = super().collate(shots, eye, hardware)
        ids, real = eye.tokens([shot.texts[0][0] for shot in shots] * 2, hardware.device)
        own = torch.arange(len(shots), device=hardware.device)
        images = torch.cat([own, own.roll(1)])
        inputs = embedding.inputs | {"input_ids": ids, "attention_mask": real, "images": images}
        labels = embedding.labels[images] == embedding.labels[own].repeat(2)
        return [embedding, replace(image_batch(shots, inputs, labels, (real, first(real))), samples=())]

    def features(self, model: Any, batch: Batch) -> Tensor:
        if batch.embeds:
            return super().features(model, batch)
        inputs, (_, seen) = batch.inputs, self.see(model, batch.inputs["pixel_values"])
        return self.match(model, seen[inputs["images"]], inputs["input_ids"], inputs["attention_mask"])

    def see(self, model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        seen = model.vision_model(pixels).last_hidden_state
        return model.vision_proj(seen[:, 0]), seen

    def read(self, model: Any, ids: Tensor, real: Tensor) -> Tensor:
        return model.text_proj(model.text_encoder(ids, real).last_hidden_state[:, 0])

    def match(self, model: Any, seen: Tensor, ids: Tensor, real: Tensor) -> Tensor:
        """For each pair of rows, the logits of no and yes."""
        return model.itm_head(model.text_encoder(ids, real, encoder_hidden_states=seen).last_hidden_state[:, 0])

    def _read(self, real: Tensor) -> Tensor:
        return first(real)


@lru_cache(maxsize=2)
def _words(tokenizer: Any) -> list[str]:
    """The tokens that read as words by themselves."""
    tokens = sorted(set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens))
    marked = [token for token in tokens if token.startswith(("▁", "Ġ")) or token.endswith("</w>")]
    words = (token.removesuffix("</w>").lstrip("▁Ġ") for token in marked or tokens)
    return [word for word in words if word.isalpha() and len(word) > 2] or tokens
