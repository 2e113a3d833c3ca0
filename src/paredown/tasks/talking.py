"""A chat model answers about an image."""

import itertools
import random
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import Any

import numpy
import torch
from more_itertools import sliced
from torch import Tensor, nn

from paredown.data.chats import Chat
from paredown.data.decoding import complete, decode
from paredown.data.pictures import Picture
from paredown.data.samples import Encoder, Sample
from paredown.data.scenes import Scene
from paredown.data.subjects import blank_picture
from paredown.data.writing import most_rows, rows_of_length
from paredown.hardware import Hardware
from paredown.progress import Advance
from paredown.tasks.base import Batch
from paredown.tasks.images import ImageTask
from paredown.tasks.language import padded
from paredown.tasks.sight import Sight, Views
from paredown.tasks.talks import CHATS_EACH, Listener, Talk

Request = tuple[Picture | None, Chat]
_TEMPERATURE = 0.7
LONGEST = {True: 48, False: 160}  # tokens of a written answer, by whether it is a CPU


class Talking(ImageTask):
    talks, labels = True, "caption, answer or messages"
    needs = "one image, or a chat"
    columns = "images, perhaps with the column caption, question and answer, or messages"

    def encoder(self, model: Any, length: int) -> Encoder:
        return Listener(self, model.structure, model.processor, length, model.ends, model.context)

    def shots(self, scene: Scene, eye: Any) -> list[Any]:
        return list(eye.talks(scene))

    def unwritten(self, shot: Talk) -> Sequence[Any]:
        return shot.eye.unanswered_chats(shot)

    def complete(self, model: Any, shots: Sequence[Talk], hardware: Hardware, advance: Advance) -> dict[str, Any]:
        eye, written = shots[0].eye, dict[str, Any]()
        rng, count = random.Random(f"{eye.seed} {shots[0].key()}"), max(1, rows_at_once(eye, hardware) // CHATS_EACH)
        for some in sliced(shots, count):
            asked = [(shot, number) for shot in some for number in eye.unanswered_chats(shot)]
            requests = [(eye.picture(shot), shot.chats[number]) for shot, number in asked]
            answers = self.answer(model, eye, requests, hardware, _TEMPERATURE, rng.getrandbits(32), eye.sight)
            written |= {shot.key(number): answer for (shot, number), answer in zip(asked, answers, strict=True)}
            advance(len(some))
        return written

    def answer(
        self,
        model: Any,
        eye: Listener,
        requests: Sequence[Request],
        hardware: Hardware,
        temperature: float = 0,
        seed: int = 0,
        sight: Sight | None = None,
    ) -> list[tuple[str, bool]]:
        """Each answer, and whether it ended by itself."""
        count, answers = rows_at_once(eye, hardware), []
        for some in sliced(requests, count):
            answers += complete(
                self.steps(model, eye, some, hardware, LONGEST[hardware.is_cpu], temperature, seed, sight)
            )
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return [(eye.tokenizer.decode(ids, **options), ids[-1] in eye.ends) for ids in answers]

    @torch.no_grad()
    def steps(
        self,
        model: Any,
        eye: Listener,
        requests: Sequence[Request],
        hardware: Hardware,
        limit: int,
        temperature: float,
        seed: int,
        sight: Sight | None = None,
    ) -> Iterator[dict[int, int]]:
        """As `decode`. Each image is looked at once, however many requests it is in."""
        pictures, seen = list(dict.fromkeys(picture for picture, _ in requests if picture)), dict[Picture, Tensor]()
        image, count = eye.dialogues[True].image, max(1, hardware.pass_tokens // eye.image_patches)
        for some in sliced(pictures, count):
            sizes = [eye.image_ids(picture).count(image) for picture in some]
            seen |= dict(zip(some, Views(some, eye, hardware, sight).embedded(model).split(sizes), strict=True))
        prompts = [eye.request(*request)[: eye.context - 1] for request in requests]

        def embed(ids: Tensor) -> Tensor:
            stream, images = model.get_input_embeddings()(ids), [seen[p] for p, _ in requests if p]
            real = torch.arange(-ids.shape[1], 0) >= -torch.tensor(list(map(len, prompts)))[:, None]
            return _with_images(stream, (ids == image) & real.to(ids.device), torch.cat(images)) if images else stream

        limits = [min(limit, eye.context - len(prompt)) for prompt in prompts]
        yield from decode(model, prompts, eye.ends, limits, temperature, seed, embed=embed)

    def batches(self, samples: Sequence[Any], hardware: Hardware) -> list[Batch]:
        """Where kinds are mixed, they take turns."""
        kinds = sorted({sample.kind for sample in samples})
        parts = [ImageTask.batches(self, [s for s in samples if s.kind == kind], hardware) for kind in kinds]
        return [batch for turn in itertools.zip_longest(*parts) for batch in turn if batch]

    def collate(self, shots: Sequence[Any], eye: Any, hardware: Hardware) -> list[Batch]:
        """A row has the tokens that its chats start with, the image among them, and then the rest of each chat."""
        rows = [_branched(eye.rows(shot)) for shot in shots]
        table = numpy.zeros((5, len(rows), padded(max(1, *(row.shape[1] for row in rows)))), dtype=numpy.int64)
        for number, row in enumerate(rows):
            table[:, number, : row.shape[1]] = row
        ids, labels, scored, positions, branches = torch.from_numpy(table).to(hardware.device)
        real, counted = branches > 0, scored.bool()
        inputs: dict[str, Any] = {"input_ids": ids, "position_ids": positions}
        sees = (branches[:, None] == 1) | (branches[:, None] == branches[..., None])
        mask = torch.zeros_like(sees, dtype=hardware.dtype).masked_fill(~sees.tril(), torch.finfo(hardware.dtype).min)
        inputs["attention_mask"], towers = mask[:, None], {"text": (real, counted)}
        pictures = [
            picture for shot, row in zip(shots, rows, strict=True) if row.size and (picture := eye.picture(shot))
        ]
        if pictures or hardware.team.size > 1:  # processes must all call the vision tower, if any does
            inputs["views"] = Views(pictures or [blank_picture()], eye, hardware)
            inputs["places"] = (ids == eye.dialogues[True].image) & real
            tokens = sum(eye.image_ids(each).count(eye.dialogues[True].image) for each in inputs["views"].pictures)
            patches = real.new_full((tokens // eye.tile_length, eye.patches["vision"]), bool(pictures))
            towers["vision"] = patches, torch.zeros_like(patches)
        return [Batch(inputs, real, counted, labels[counted], shots, towers)]

    def features(self, model: Any, batch: Batch) -> Tensor:
        inputs: dict[str, Any] = batch.inputs
        stream = model.get_input_embeddings()(inputs["input_ids"])
        if "views" in inputs:
            stream = _with_images(stream, inputs["places"], inputs["views"].embedded(model))
        given = {name: inputs[name] for name in ("attention_mask", "position_ids")}
        return language(model, batch.samples[0].eye)(inputs_embeds=stream, use_cache=False, **given)[0][batch.scored]

    def head(self, model: Any, kind: str = "") -> nn.Module:
        return model.lm_head


def language(model: Any, eye: Listener) -> Any:
    return model.get_submodule(eye.structure.tower.root)


def rows_at_once(eye: Listener, hardware: Hardware) -> int:
    """In writing."""
    rows = most_rows(eye.structure.cache_values(1) * hardware.dtype.itemsize, hardware.memory() // 5, hardware)
    return rows_of_length(rows, eye.image_length + 2 * LONGEST[hardware.is_cpu])


def _with_images(stream: Tensor, places: Tensor, images: Tensor) -> Tensor:
    return stream.masked_scatter(places[..., None], images.to(stream.dtype))


def _branched(chats: Sequence[Sample]) -> numpy.ndarray:
    """Ids, labels, whether each prediction counts, positions, and branches: 1 is shared, and 2 the first chat's."""
    if not chats:
        return numpy.zeros((5, 0), dtype=numpy.int64)
    shared = min(len(commonprefix([chat.ids for chat in chats])), *(chat.scored.index(True) - 1 for chat in chats))
    parts = []
    for number, chat in enumerate(chats):
        positions = numpy.arange(len(chat) - 1)
        labels = [-1] * len(positions) if chat.attempt else chat.ids[1:]
        part = numpy.array(
            [chat.ids[:-1], labels, chat.scored[1:], positions, 1 + (number + 1) * (positions >= shared)]
        )
        parts.append(part[:, shared:] if number else part)
    return numpy.concatenate(parts, 1)
