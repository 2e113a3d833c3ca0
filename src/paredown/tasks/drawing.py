"""Janus also draws: after a prompt, it predicts the codes of its image tokenizer one by one."""

import base64
import io
import random
from collections.abc import Sequence
from typing import Any

import torch
from more_itertools import sliced
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn.functional import normalize

from paredown.data.decoding import Context, choose
from paredown.data.pictures import Picture
from paredown.hardware import Hardware
from paredown.progress import Advance
from paredown.tasks.base import Batch
from paredown.tasks.language import padded
from paredown.tasks.talking import Talking, language, rows_at_once
from paredown.tasks.talks import DRAWING, Listener, Talk


class Drawing(Talking):
    """Guidance draws from u + s (c - u), of the logits c with the prompt and u without it. So both are learnt."""

    draws, needs = True, "one image, a chat, or a prompt to draw"

    def unwritten(self, shot: Talk) -> Sequence[Any]:
        coded = shot.draws or (shot.scene.captions and not shot.scene.images)
        lacking = [None] if coded and shot.key() not in (shot.eye.written or {}) else []
        return lacking if shot.draws else [*lacking, *super().unwritten(shot)]

    def complete(self, model: Any, shots: Sequence[Talk], hardware: Hardware, advance: Advance) -> dict[str, Any]:
        """An image is encoded. A prompt is drawn, and the original is then asked about its own picture."""
        eye, rng = shots[0].eye, random.Random(f"{shots[0].eye.seed} {shots[0].key()}")
        coded = {shot.key(): shot for shot in shots if None in self.unwritten(shot)}
        real = [shot for shot in coded.values() if shot.scene.images]
        prompted = [shot for shot in coded.values() if not shot.scene.images]
        written: dict[str, Any] = {}
        each = sum(shot.draws for shot in shots) / max(1, len(coded))
        count = max(1, hardware.pass_tokens // eye.image_patches)
        for some in sliced(real, count):
            codes = self.encode(model, eye, [shot.scene.images[0] for shot in some], hardware)
            written |= {shot.key(): {"codes": row} for shot, row in zip(some, codes.tolist(), strict=True)}
            advance(len(some) * each)
        count = max(1, rows_at_once(eye, hardware) // 2)
        for some in sliced(prompted, count):
            prompts = [shot.scene.captions[0] for shot in some]
            codes = self.draw(model, eye, prompts, hardware, eye.guidance, seed=rng.getrandbits(32))
            written |= {shot.key(): {"codes": row} for shot, row in zip(some, codes.tolist(), strict=True)}
            for shot, image in zip(some, self.decode(model, eye, codes) if eye.draw_share < 1 else (), strict=False):
                written[shot.key()]["image"] = as_text(image, quality=95)
            advance(len(some) * each)
        eye.written = {**(eye.written or {}), **written}
        asked = [shot for shot in shots if not shot.draws]
        return written | (super().complete(model, asked, hardware, advance) if asked else {})

    @torch.no_grad()
    def encode(self, model: Any, eye: Listener, pictures: Sequence[Picture], hardware: Hardware) -> Tensor:
        """The codes of each picture's central square: padding would teach the model to draw bars.

        They are the nearest by angle, as in Janus's own code. transformers' `encode` leaves that normalisation out.
        """
        images = (picture.rgb() for picture in pictures)
        pixels = torch.cat([eye.tiles(ImageOps.fit(image, (min(image.size),) * 2)) for image in images])
        tokenizer = model.model.vqmodel
        latents = tokenizer.quant_conv(tokenizer.encoder(pixels.to(hardware.device, hardware.dtype)))
        return (latents.flatten(2).mT.float() @ normalize(tokenizer.quantize.embedding.weight.float()).T).argmax(-1)

    @torch.no_grad()
    def draw(
        self,
        model: Any,
        eye: Listener,
        prompts: Sequence[str],
        hardware: Hardware,
        guidance: float,
        temperature: float = 1,
        seed: int = 0,
    ) -> Tensor:
        """(prompts, codes). A temperature of 0 is greedy."""
        generator, count, drawn = torch.Generator().manual_seed(seed), max(1, rows_at_once(eye, hardware) // 2), []
        decoder, length = language(model, eye), model.config.vision_config.num_image_tokens
        for some in sliced(prompts, count):
            prompted, blank = zip(*(eye.orders((("user", prompt),)) for prompt in some), strict=True)
            context, codes = Context(decoder, prompted + blank, [length] * 2 * len(some)), []
            stream = model.get_input_embeddings()(context.ids)
            for _ in range(length):
                last = decoder(inputs_embeds=stream, **context.read(stream.shape[1]))[0][:, -1].contiguous()
                guided, free = self.head(model, DRAWING)(last).float().chunk(2)
                codes.append(choose(free.lerp(guided, guidance), temperature, generator, most=free.shape[1]))
                stream = model.prepare_embeddings_for_image_generation(codes[-1].repeat(2, 1))
            drawn.append(torch.cat(codes, 1))
        return torch.cat(drawn)

    @torch.no_grad()
    def decode(self, model: Any, eye: Listener, codes: Tensor) -> list[Image.Image]:
        mean, deviation = torch.tensor(eye.processor.image_mean), torch.tensor(eye.processor.image_std)
        parts = (model.decode_image_tokens(some).float().cpu() for some in codes.split(max(1, 2048 // codes.shape[1])))
        pixels = (((part * deviation + mean) * 255).round().clamp(0, 255).byte() for part in parts)
        return [Image.fromarray(image.numpy()) for part in pixels for image in part]

    def collate(self, shots: Sequence[Any], eye: Any, hardware: Hardware) -> list[Batch]:
        """Each drawing has a row with its prompt, and one without. Only a real image's codes are labels."""
        if not shots[0].draws:
            return super().collate(shots, eye, hardware)
        orders, device = [order for shot in shots for order in eye.orders(shot.chats[0])], hardware.device
        codes = torch.tensor([eye.codes(shot) for shot in shots], device=device).repeat_interleave(2, 0)
        width = padded(max(map(len, orders)) + codes.shape[1] - 1)
        ids = torch.tensor([order + [0] * (width - len(order)) for order in orders], device=device)
        after = torch.arange(width, device=device) - torch.tensor(list(map(len, orders)), device=device)[:, None]
        real = after < codes.shape[1] - 1
        known = torch.tensor([shot.label >= 0 for shot in shots], device=device).repeat_interleave(2)
        inputs, scored = {"input_ids": ids, "codes": codes[:, :-1], "places": real & (after >= 0)}, real & (after >= -1)
        labels = torch.where(known[:, None], codes, -1).flatten()
        return [Batch(inputs, real, scored, labels, shots, {"text": (real, scored)}, kind=DRAWING)]

    def features(self, model: Any, batch: Batch) -> Tensor:
        if batch.kind != DRAWING:
            return super().features(model, batch)
        stream = model.get_input_embeddings()(batch.inputs["input_ids"])
        codes = model.prepare_embeddings_for_image_generation(batch.inputs["codes"])
        stream = stream.masked_scatter(batch.inputs["places"][..., None], codes.to(stream.dtype))
        return language(model, batch.samples[0].eye)(inputs_embeds=stream, use_cache=False)[0][batch.scored]

    def head(self, model: Any, kind: str = "") -> nn.Module:
        return model.model.generation_head if kind == DRAWING else model.lm_head


def as_text(image: Image.Image, quality: int) -> str:
    """A JPEG file in base64."""
    image.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=0)
    return base64.b64encode(file.getvalue()).decode()
