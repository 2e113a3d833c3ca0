"""BLIP writes a caption for an image, or answers a question about it."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from more_itertools import sliced
from torch import Tensor, nn

from paredown.data.samples import digest
from paredown.data.scenes import Scene
from paredown.hardware import Hardware
from paredown.progress import Advance
from paredown.tasks.base import Batch
from paredown.tasks.images import Eye, ImageTask, Shot, Text, image_batch, owners
from paredown.tasks.seeing import in_turn


class Captioning(ImageTask):
    """A text that the data lacks is written by the original, and is no label."""

    texts, labels, longest = 3, "caption", 30  # the last: tokens that it writes
    columns = "images, and for its metrics the column caption, or a COCO caption file"

    def shots(self, scene: Scene, eye: Eye) -> list[Shot]:
        return [eye.shot(scene, [("", caption) for caption in scene.captions[: self.texts]] or [("", None)])]

    def label(self, scene: Scene, eye: Eye) -> int:
        return 0 if scene.captions else -1

    def other_texts(self, shot: Shot, rng: random.Random) -> tuple[Text, ...]:
        captions = rng.sample(shot.scene.captions, min(self.texts, len(shot.scene.captions)))
        return tuple(("", caption) for caption in captions) or shot.texts

    def unwritten(self, shot: Shot) -> list[str]:
        written = shot.eye.written or {}
        return [prompt for prompt, text in shot.texts if text is None and written_key(shot, prompt) not in written]

    def complete(self, model: Any, shots: Sequence[Shot], hardware: Hardware, advance: Advance) -> dict[str, Any]:
        shots = [replace(shot, texts=tuple((prompt, None) for prompt in self.unwritten(shot))) for shot in shots]
        written, count = dict[str, str](), max(1, 4 * hardware.pass_tokens // len(shots[0]))
        for some in sliced(shots, count):
            keys = (written_key(shot, prompt) for shot in some for prompt, _ in shot.texts)
            written |= dict(zip(keys, self.write(model, some, hardware), strict=True))
            advance(len(some))
        return written

    def collate(self, shots: Sequence[Shot], eye: Eye, hardware: Hardware) -> list[Batch]:
        rows = [(shot, prompt, text) for shot in shots for prompt, text in shot.texts]
        texts = [text or (eye.written or {}).get(written_key(shot, prompt), "") for shot, prompt, text in rows]
        ids, real = eye.tokens(texts, hardware.device)
        ids[:, 0] = eye.config.text_config.bos_token_id
        known = torch.tensor([text is not None for _, _, text in rows], device=hardware.device)
        labels, scored = torch.where(known[:, None], ids, -1)[:, 1:][real[:, 1:]], real[:, 1:]
        inputs = self._given(shots, eye, hardware) | {"written": ids[:, :-1]}
        asked = [(mask := inputs["attention_mask"], torch.zeros_like(mask))] if "input_ids" in inputs else []
        return [image_batch(shots, inputs, labels, *asked, (scored, scored))]

    def features(self, model: Any, batch: Batch) -> Tensor:
        decoder, context = model.text_decoder.bert, self._context(model, batch.inputs)
        return decoder(batch.inputs["written"], **context, is_decoder=True, use_cache=False)[0][batch.scored]

    def head(self, model: Any, kind: str = "") -> nn.Module:
        return model.text_decoder.cls

    @torch.no_grad()
    def write(self, model: Any, shots: Sequence[Shot], hardware: Hardware) -> list[str]:
        """The likeliest token at each step, for each of the shots' prompts."""
        eye, config = shots[0].eye, model.config.text_config
        context = self._context(model, self._given(shots, eye, hardware))
        written = model.text_decoder.generate(
            input_ids=torch.full(
                (len(context["encoder_hidden_states"]), 1), config.bos_token_id, device=hardware.device
            ),
            max_new_tokens=min(self.longest, config.max_position_embeddings - 1),
            eos_token_id=config.sep_token_id,
            pad_token_id=config.pad_token_id,
            do_sample=False,
            num_beams=1,
            **context,
        )
        return eye.tokenizer.batch_decode(written[:, 1:], skip_special_tokens=True)

    def _given(self, shots: Sequence[Shot], eye: Eye, hardware: Hardware) -> dict[str, Tensor]:
        return {"pixel_values": eye.pixels(shots, hardware), "images": owners(shots, hardware.device)}

    def _context(self, model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """What the decoder attends to. Each image is encoded once, however many texts it has."""
        return {"encoder_hidden_states": model.vision_model(inputs["pixel_values"])[0][inputs["images"]]}


class VisualQuestions(Captioning):
    texts, labels, longest = 4, "answer", 16
    needs, columns = "an image and a question", "a table with the columns image, question and, for its accuracy, answer"

    def shots(self, scene: Scene, eye: Eye) -> list[Shot]:
        texts = [
            (text, Counter(answers).most_common(1)[0][0] if answers else None) for text, answers in scene.questions
        ]
        return in_turn(scene, eye, texts)

    def label(self, scene: Scene, eye: Eye) -> int:
        return 0 if any(answers for _, answers in scene.questions) else -1

    def other_texts(self, shot: Shot, rng: random.Random) -> tuple[Text, ...]:
        return shot.texts

    def _given(self, shots: Sequence[Shot], eye: Eye, hardware: Hardware) -> dict[str, Tensor]:
        ids, real = eye.tokens([question for shot in shots for question, _ in shot.texts], hardware.device)
        return super()._given(shots, eye, hardware) | {"input_ids": ids, "attention_mask": real}

    def _context(self, model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        real = inputs["attention_mask"]
        question = model.text_encoder(inputs["input_ids"], real, **super()._context(model, inputs))[0]
        return {"encoder_hidden_states": question, "encoder_attention_mask": real}


def written_key(shot: Shot, prompt: str) -> str:
    return digest((shot.scene.images, prompt)).hex()[:24]
