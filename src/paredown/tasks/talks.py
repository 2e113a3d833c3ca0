"""The samples of a chat model that sees: chats about one image, or an image to draw."""

import base64
import itertools
import random
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any

from PIL import Image
from torch import Tensor

from paredown.data.chats import Chat, first_request
from paredown.data.dialogue import Dialogue
from paredown.data.pictures import Picture
from paredown.data.samples import Sample, digest
from paredown.data.scenes import Scene
from paredown.data.subjects import QUESTIONS, blank_picture
from paredown.errors import ParedownError
from paredown.options import DataOptions
from paredown.structure import Structure
from paredown.tasks.images import Eye, ImageTask, Shot

DRAWING = "image"  # the kind of a sample whose picture is predicted
CHATS_EACH = 4  # in one sample
_USUAL_CHAT = 32  # tokens
_USUAL_SIZE = 640, 480
_UNWRITTEN = " a" * 20, False  # stands in for an answer, to time the model before it has written any


@dataclass(frozen=True)
class Talk(Shot):
    """A chat that ends with the user's turn awaits the original's answer. A drawing has one: its prompt."""

    chats: tuple[Chat, ...] = ()
    draws: bool = False
    eye: "Listener" = field(kw_only=True, compare=False, repr=False)

    @property
    def kind(self) -> str:
        return DRAWING if self.draws else ""

    @property
    def targets(self) -> int:
        return 2 * len(self.eye.codes(self)) if self.draws else sum(row.targets for row in self.eye.rows(self))

    @property
    def content(self) -> bytes:
        return repr((self.scene, self.chats, self.draws)).encode()

    @property
    def given(self) -> object:
        if self.draws:
            return self.eye.orders(self.chats[0]), self.eye.codes(self)
        return self.eye.picture(self), self.eye.appearance, [row.given for row in self.eye.rows(self)]

    @property
    def tokens(self) -> list[int]:
        """Of its texts."""
        return (
            self.eye.orders(self.chats[0])[0] if self.draws else [id for row in self.eye.rows(self) for id in row.ids]
        )

    def varied(self, rng: random.Random, again: bool = True) -> "Talk":
        """A chat may be about any part of its image, so that is never cropped."""
        return self

    def key(self, chat: int | None = None) -> str:
        """In `Eye.written`: of one chat's answer, or else of its picture's codes."""
        asked = () if chat is None else (chat, self.chats[chat])
        return digest((self.scene.images, self.scene.key, *asked)).hex()[:24]


class Listener(Eye):
    """`processor` is the model's whole one, for images and text."""

    def __init__(
        self, task: ImageTask, structure: Structure, processor: Any, limit: int, ends: Collection[int], context: int
    ) -> None:
        super().__init__(task, structure, processor.image_processor, processor.tokenizer, limit)
        self.whole, self.ends, self.context, self.augments = processor, ends, context, False
        self.caption_prompt, self.questions = DataOptions.caption_prompt, list(QUESTIONS)
        self.question_notes: list[str] = []  # on what was left out of the user's
        self.asks = True  # the original is also asked `questions` about images that have only captions, or nothing
        self.rewrites = False  # and its answers replace the data's
        self.draw_share, self.guidance, self.seed = 0.0, DataOptions.guidance, 0
        self.sight: Any = None  # the original's, where looking costs more than all the rest
        self.size = lru_cache(4096)(lambda picture: picture.rgb().size)
        self.expansion = cache(Dialogue(processor, limit, ends, pictured=True).expansion)
        tiles, image = len(self.tiles(Image.new("RGB", _USUAL_SIZE))), self.expansion(_USUAL_SIZE)
        self.image_length, self.image_patches = len(image), tiles * self.patches["vision"]
        self.text_length = self.image_length + CHATS_EACH * _USUAL_CHAT
        self.length = self.text_length + self.image_patches
        if (room := context - self.image_length) < 8:
            raise ParedownError(f"An image takes {self.image_length} tokens, and this model holds {context}.")
        self.dialogues = {
            pictured: Dialogue(processor, min(limit, room), ends, pictured, self._system) for pictured in (True, False)
        }
        self.tile_length = image.count(self.dialogues[True].image) // tiles

    @property
    def notes(self) -> list[str]:
        return (
            super().notes
            + self.question_notes
            + [note for dialogue in self.dialogues.values() for note in dialogue.notes]
        )

    @cached_property
    def appearance(self) -> str:
        """All that decides the pixels of an image."""
        return self.processor.to_json_string()

    def fits(self, scene: Scene) -> bool:
        return len(scene.images) <= 1

    def recode(self, sample: Any, tokenizer: Any = None) -> list[Sample]:
        self.written = sample.eye.written
        return [replace(sample, eye=self)]

    def talks(self, scene: Scene) -> Iterator[Talk]:
        """The caption is the answer in the one kind and the prompt in the other, so no prompt gives its answer away."""
        rng, blank = random.Random(repr((scene.images, scene.key))), Talk((), (), scene=scene, eye=self)
        if scene.captions and self.draw_share and (scene.images or not self.supervised):
            prompt = (("user", rng.choice(scene.captions)),)
            yield replace(blank, chats=(prompt,), draws=True, label=0 if scene.images else -1)
        drawn = not scene.images and bool(scene.captions)
        chats = self._chats(scene, rng) if self.draw_share < 1 and (self.draw_share or not drawn) else []
        dialogue = self.dialogues[bool(scene.images or drawn)]
        chats = [chat for chat in chats if _is_open(chat) or dialogue.sample(chat)]
        for _, group in itertools.groupby(sorted(chats, key=_opening), _opening):  # they must share their image
            while some := tuple(itertools.islice(group, CHATS_EACH)):
                yield replace(blank, chats=some, label=-all(map(_is_open, some)))

    def unanswered_chats(self, talk: Talk) -> list[int]:
        written = self.written or {}
        return [n for n, chat in enumerate(talk.chats) if _is_open(chat) and talk.key(n) not in written]

    def picture(self, talk: Talk) -> Picture | None:
        """Its scene's, or the one that the original has drawn for that. A blank one stands in until it has."""
        if talk.scene.images or not talk.scene.captions:
            return next(iter(talk.scene.images), None)
        drawn = (self.written or {}).get(talk.key(), {}).get("image")
        return Picture(digest(drawn).hex()[:24], base64.b64decode(drawn), "a drawn image") if drawn else blank_picture()

    def codes(self, talk: Talk) -> list[int]:
        blank = {"codes": [0] * self.config.vision_config.num_image_tokens}
        return (self.written or {}).get(talk.key(), blank)["codes"]

    def rows(self, talk: Talk) -> list[Sample]:
        """Each chat by itself. An answer that the original wrote is no label."""
        picture, rows = self.picture(talk), []
        dialogue, image = self.dialogues[bool(picture)], self.image_ids(picture)
        for number, chat in enumerate(talk.chats):
            answer = (self.written or {}).get(talk.key(number), _UNWRITTEN) if _is_open(chat) else ()
            if row := dialogue.sample(chat, *answer):
                ids = dialogue.expanded(row.ids, row.ids, image)
                rows.append(
                    Sample(ids, dialogue.expanded(row.scored, row.ids, [False] * len(image)), attempt=bool(answer))
                )
        return rows

    def request(self, picture: Picture | None, chat: Chat) -> list[int]:
        """What the model is given in order to answer."""
        ids = (dialogue := self.dialogues[bool(picture)]).prompt(chat)
        return list(dialogue.expanded(ids, ids, self.image_ids(picture)))

    def orders(self, chat: Chat) -> tuple[list[int], list[int]]:
        """What Janus is given in order to draw: with the prompt, and with padding in its place."""
        tokenizer = self.tokenizer
        start = tokenizer.convert_tokens_to_ids(tokenizer.boi_token)
        ids = [*self._ordering.prompt(((chat[0][0], self._shortened(chat[0][1])),)), start]
        return ids, [token if token in (tokenizer.bos_token_id, start) else tokenizer.pad_token_id for token in ids]

    def image_ids(self, picture: Picture | None) -> list[int]:
        splits = getattr(self.processor, "do_image_splitting", False)
        return [] if picture is None else self.expansion(self.size(picture) if splits else _USUAL_SIZE)

    def tiles(self, image: Image.Image) -> Tensor:
        """(tiles, channels, height, width)."""
        return self.processor([image], return_tensors="pt")["pixel_values"].flatten(0, -4)

    def _chats(self, scene: Scene, rng: random.Random) -> list[Chat]:
        chats: list[Chat] = list(scene.chats)
        for question, answers in scene.questions:
            chats.append((("user", question), *(("assistant", text) for text, _ in Counter(answers).most_common(1))))
        described: Chat = (("user", self.caption_prompt),)
        asks = self.asks and not (chats or self.supervised)
        captions = scene.captions[: 1 if asks else CHATS_EACH] if scene.images else ()
        chats += [(*described, ("assistant", caption)) for caption in captions]
        if self.supervised:
            return [chat for chat in chats if not _is_open(chat)]
        if asks:
            asked = rng.sample(self.questions, min(2, len(self.questions)))
            chats += [described] * (2 - len(chats)) + [(("user", question),) for question in asked]
        return [first_request(chat) if self.rewrites else chat for chat in chats] or [described]

    def _shortened(self, prompt: str) -> str:
        most = self._ordering.length - len(self._ordering.prompt((("user", ""),))) - 1
        ids = self.tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"]
        return prompt if len(ids) <= most else self.tokenizer.decode(ids[: max(1, most)])

    @cached_property
    def _ordering(self) -> Dialogue:
        return Dialogue(self.whole, self.dialogues[False].length, self.ends, pictured=False)

    @property
    def _system(self) -> str:
        """Janus's processor writes it before its template."""
        from transformers.models.janus.processing_janus import DEFAULT_SYSTEM_PROMPT

        return DEFAULT_SYSTEM_PROMPT * getattr(self.whole, "use_default_system_prompt", False)


def _opening(chat: Chat) -> Chat:
    return chat[: [role for role, _ in chat].index("user")]


def _is_open(chat: Sequence[tuple[str, str]]) -> bool:
    return "assistant" not in dict(chat)
