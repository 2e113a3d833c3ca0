"""From documents to tokens, and which of those tokens a loss counts."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from paredown.errors import ParedownError, first_line

Chat = tuple[tuple[str, str], ...]  # (role, content)
Document = str | Chat


@dataclass(frozen=True)
class Sample:
    ids: tuple[int, ...]
    scored: tuple[bool, ...]  # whether predicting this token counts; nothing predicts the first
    own_chat: bool = False  # a chat that the model wrote itself

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> int:
        return sum(self.scored[1:])


class Encoder:
    """Cuts documents into samples of at most `length` tokens, and counts the chats that it has to skip."""

    def __init__(self, tokenizer: Any, length: int) -> None:
        self.tokenizer, self.length = tokenizer, length
        self.skipped = 0
        bos = tokenizer.bos_token_id
        self.start: list[int] = [bos] if tokenizer("a")["input_ids"][:1] == [bos] else []

    def encode(self, documents: Iterable[Document]) -> list[Sample]:
        samples = []
        for document in documents:
            if isinstance(document, str):
                samples += self._windows(document)
            elif (sample := self._chat(document)).targets:
                samples.append(sample)
            else:
                self.skipped += 1
        return samples

    def prompt(self, document: Document) -> list[int]:
        """What the model is given in order to continue a text, or to answer a chat."""
        if not isinstance(document, str):
            document = self._render(document, answer_next=True)
            if self.tokenizer.chat_template:  # a template writes its own start token
                return self._tokenize(document)["input_ids"]
        return self.start + self._tokenize(document)["input_ids"]

    def _windows(self, text: str) -> list[Sample]:
        ids, step = self._tokenize(text)["input_ids"], self.length - len(self.start)
        windows = (tuple(self.start + ids[start : start + step]) for start in range(0, len(ids), step))
        return [Sample(window, (True,) * len(window)) for window in windows if len(window) > 1]

    def _chat(self, chat: Chat) -> Sample:
        """Only the answers and their end tokens are scored. They are found by position, never by token id."""
        text = self._render(chat)
        spans = [
            (
                len(commonprefix([text, self._render(chat[:turn], answer_next=True)])),
                len(commonprefix([text, self._render(chat[: turn + 1]).rstrip()])),
            )
            for turn, (role, _) in enumerate(chat)
            if role == "assistant" and turn > 0
        ]
        encoded = self._tokenize(text, return_offsets_mapping=True)
        scored = [any(a < last and first < b for a, b in spans) for first, last in encoded["offset_mapping"]]
        start = [] if self.tokenizer.chat_template else self.start
        ids, scored = start + encoded["input_ids"], [False] * len(start) + scored
        return Sample(tuple(ids[: self.length]), tuple(scored[: self.length]))

    def _render(self, chat: Chat, answer_next: bool = False) -> str:
        if not self.tokenizer.chat_template:
            end = self.tokenizer.eos_token or "\n"
            return "".join(content + (end if role == "assistant" else "\n") for role, content in chat)
        messages = [{"role": role, "content": content} for role, content in chat]
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=answer_next)
        except TemplateError as error:
            roles = ", ".join(role for role, _ in chat[:8])
            raise ParedownError(
                f"The model's chat template refuses a chat with the roles {roles}: {first_line(error)}."
            ) from error

    def _tokenize(self, text: str, **options: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)


def count_tokens(samples: Iterable[Sample]) -> int:
    return sum(map(len, samples))


def take(samples: Iterable[Sample], tokens: float) -> list[Sample]:
    """The first samples that together reach `tokens`."""
    taken, remaining = [], iter(samples)
    while tokens > 0 and (sample := next(remaining, None)):
        taken.append(sample)
        tokens -= len(sample)
    return taken


def describe(samples: Sequence[Sample]) -> dict[str, Any]:
    """What identifies the samples, without giving their text away."""
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(repr(sample.ids).encode() + bytes(sample.scored))
    return {"samples": len(samples), "tokens": count_tokens(samples), "fingerprint": digest.hexdigest()[:16]}
