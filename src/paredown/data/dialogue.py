"""Chats about an image, as the tokens that the model's own processor would make of them."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

from PIL import Image

from paredown.data.chats import Chat
from paredown.data.samples import Encoder, Sample
from paredown.errors import ParedownError

_REMEMBERED = 50_000  # chats


class Dialogue(Encoder):
    """Its samples have one `image` token, which `expanded` replaces. `length` counts the tokens of text.

    The image opens the first question, wherever the data had put it, so that all chats about it start alike.
    """

    def __init__(self, processor: Any, length: int, ends: Collection[int], pictured: bool, system: str = "") -> None:
        super().__init__(processor.tokenizer, length, ends)
        self.processor, self.pictured, self.system = processor, pictured, system
        self.template = processor.chat_template or self.tokenizer.chat_template
        if not self.template:
            raise ParedownError("This model's processor has no chat template. Add the published chat_template.jinja.")
        self.image = self.tokenizer.convert_tokens_to_ids(processor.image_token)
        self.marks = re.compile(rf"\s*(<image>|<image_placeholder>|{re.escape(processor.image_token)})\s*")
        self.sample = lru_cache(_REMEMBERED)(self._sample)

    def _sample(self, chat: Chat, written: str | None = None, ended: bool = True) -> Sample | None:
        """With a `written` answer, if it awaits one. None if no answer fits."""
        found = self.encode([chat]) if written is None else self.continued(chat, written, ended)
        return found[0] if found else None

    def expanded(self, values: Sequence[Any], ids: Sequence[int], image: Sequence[Any]) -> tuple[Any, ...]:
        """The `values` of the tokens `ids`, with those of the `image` in its token's place."""
        at = ids.index(self.image) if self.pictured else len(ids)
        return (*values[:at], *image, *values[at + 1 :])

    def expansion(self, size: tuple[int, int]) -> list[int]:
        """The tokens that stand for an image of this size."""

        def ids(text: str, **image: Any) -> list[int]:
            return self.processor(text=[text], return_tensors="pt", **image)["input_ids"][0].tolist()

        cheaply = {"resample": 0, "do_rescale": False, "do_normalize": False}
        full = ids(self.processor.image_token, images=[Image.new("RGB", size, "grey")], **cheaply)
        plain = ids(self.tokenizer.eos_token)  # with whatever the processor puts around a text
        at = plain.index(self.tokenizer.eos_token_id)
        return full[at : len(full) - len(plain) + at + 1]

    def _find_closing(self) -> str:
        """LLaVA's template writes no end token at all."""
        ends = [self.tokenizer.decode([end]) for end in sorted(self.ends) if end < len(self.tokenizer)]
        answered = self.render((("user", "a"), ("assistant", "b"))).rstrip()
        return "" if answered.endswith(tuple(ends)) else super()._find_closing() or self.tokenizer.eos_token or ""

    def _lead(self, text: str) -> list[int]:
        return [] if self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token) else self.start

    def _template(self, chat: Chat, answer_next: bool) -> str:
        messages: list[dict[str, Any]] = [
            {"role": role, "content": [{"type": "text", "text": self.marks.sub(" ", content).strip()}]}
            for role, content in chat
        ]
        if self.pictured:
            next(message for message in messages if message["role"] == "user")["content"].insert(0, {"type": "image"})
        text = self.processor.apply_chat_template(
            messages, chat_template=self.template, tokenize=False, add_generation_prompt=answer_next
        )
        return self.system + (text if answer_next else text.rstrip(" "))
