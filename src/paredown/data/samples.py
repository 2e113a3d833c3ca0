"""From documents to tokens, and which of those tokens a loss counts."""

import hashlib
import random
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from paredown.data.chats import Chat
from paredown.data.scenes import Scene
from paredown.errors import ParedownError, first_line

Document = str | Chat | Scene
_PASSAGE = 8000  # characters: text is held out in pieces of this size, or larger for longer samples


class Example(str):
    """The text of a row that also has a class, or a second part, for a classifier to use."""

    label: int | str | None = None
    parts: tuple[str, ...] = ()


class Whole(str):
    """The text of a row, or the last passage of one: a document ends with it."""


@dataclass(frozen=True)
class Sample:
    ids: tuple[int, ...]
    scored: tuple[bool, ...]  # whether predicting this token counts; nothing predicts the first
    own_chat: bool = False  # a chat that the model wrote itself
    label: int = -1  # for a classifier: the right class, if it is known
    segments: tuple[int, ...] = ()  # for a classifier: which part of a pair each token is in
    attempt: bool = False  # the student wrote it, so its tokens are no labels
    chat: Chat = field(default=(), compare=False, repr=False)  # that it was made from
    size: int | None = field(default=None, compare=False, repr=False)  # bytes of what counts, if they are known exactly

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> int:
        return sum(self.scored[1:])

    @property
    def content(self) -> bytes:
        """All that tells it from another."""
        return repr(self.ids).encode() + bytes(self.scored)

    @property
    def given(self) -> object:
        """All on which a model's predictions for it depend."""
        return self.ids, self.scored, self.segments

    @property
    def kind(self) -> str:
        """As that of its batch."""
        return ""

    def varied(self, rng: random.Random, again: bool = True) -> "Sample":
        """As it is learnt from this time. `again`: it may have been seen before. Only images vary."""
        return self


class Encoder:
    """Cuts documents into samples of at most `length` tokens, and counts the chats that it has to skip."""

    def __init__(self, tokenizer: Any, length: int, ends: Collection[int] = ()) -> None:
        self.tokenizer, self.length, self.ends = tokenizer, length, ends
        self.separator: list[int] = []  # follows the text of a row
        self.unanswered: set[int] = set()
        self.too_short: set[str] = set()
        framed, plain = tokenizer("a")["input_ids"], self.ids("a")
        self.start: list[int] = framed[: framed.index(plain[0])] if plain else []  # GLM's is two tokens

    @property
    def skipped(self) -> int:
        return len(self.unanswered)

    @property
    def notes(self) -> list[str]:
        """On whatever it has left out."""
        counts = {
            f"chats were skipped: they have no answer within --seq-len {self.length}.": self.skipped,
            "rows were skipped: they are one token, which leaves nothing to predict.": len(self.too_short),
        }
        return [f"{count} {words}" for words, count in counts.items() if count]

    def nothing_in(self, name: str) -> str:
        """Why a source yields no sample."""
        return (
            f"{name} has nothing to predict: no text of two tokens, and no chat with an answer within "
            f"--seq-len {self.length}. Raise --seq-len, or give other data."
        )

    def pieces(self, documents: Sequence[Document]) -> Iterator[Document]:
        """Long texts in passages that end with a line or else a word; a small source in smaller ones."""
        size = min(_PASSAGE * max(1, self.length // 512), max(200, sum(map(length, documents)) // 20))
        piece = re.compile(
            rf".{{1,{size}}}\Z|.{{{size // 2},{size}}}\n|.{{{size // 2},{size}}}(?= )|.{{{size}}}", re.DOTALL
        )
        for document in documents:
            if isinstance(document, str):
                *passages, last = piece.findall(document) or [document]
                yield from (*passages, Whole(last) if isinstance(document, Whole) else last)
            else:
                yield document

    def encode(self, documents: Iterable[Any]) -> list[Sample]:
        samples = []
        for document in documents:
            if isinstance(document, str):
                samples += (windows := self._windows(document))
                if not windows and isinstance(document, Whole | Example):
                    self.too_short.add(document)
            elif (sample := self._chat(document)).targets:
                samples.append(sample)
            else:
                self.unanswered.add(hash(document))
        return samples

    def recode(self, sample: Sample, tokenizer: Any) -> list[Sample]:
        """What counts of a sample that another tokenizer made."""
        return self.encode([scored_text(sample, tokenizer)])

    def prompt(self, document: Any) -> list[int]:
        """What the model is given in order to continue a text, or to answer a chat."""
        if isinstance(document, str):
            return self.start + self.ids(document)
        text = self.render(document, answer_next=True)
        return self._lead(text) + self.ids(text)

    def ids(self, text: str) -> list[int]:
        return self._tokenize(text)["input_ids"]

    def around(self, question: str, mark: str) -> tuple[list[int], list[int]]:
        """The prompt for a question, before and after a mark in it."""
        before, _, after = self.render((("user", question),), answer_next=True).partition(mark)
        return self._lead(before) + self.ids(before), self.ids(after)

    def continued(self, prompt: Any, text: str, ended: bool) -> list[Sample]:
        """What another model has written after a prompt. An answer that was cut off gets no end token."""
        if isinstance(prompt, str):
            return self._windows(prompt + text)
        if ended:
            return self.encode([(*prompt, ("assistant", text))])
        before = self.prompt(prompt)
        ids = (*before, *self.ids(text))[: self.length]
        return [Sample(ids, tuple(at >= len(before) for at in range(len(ids))))] * (len(ids) > len(before))

    def _windows(self, text: str) -> list[Sample]:
        ids = self.ids(text) + self.separator * isinstance(text, Whole)
        step = self.length - len(self.start)
        windows = (tuple(self.start + ids[start : start + step]) for start in range(0, len(ids), step))
        return [Sample(window, (True,) * len(window)) for window in windows if len(window) > 1]

    def _chat(self, chat: Chat) -> Sample:
        """Only the answers and their end tokens are scored. They are found by position, never by token id."""
        text = self.render(chat) + self._closing * (chat[-1][0] == "assistant")
        spans = [
            (
                len(commonprefix([text, self.render(chat[:turn], answer_next=True)])),
                len(commonprefix([text, self.render(chat[: turn + 1]).rstrip() + self._closing])),
            )
            for turn, (role, _) in enumerate(chat)
            if role == "assistant" and turn > 0
        ]
        encoded = self._tokenize(text, return_offsets_mapping=True)
        scored = [any(a < last and first < b for a, b in spans) for first, last in encoded["offset_mapping"]]
        start = self._lead(text)
        ids, scored = start + encoded["input_ids"], [False] * len(start) + scored
        return Sample(tuple(ids[: self.length]), tuple(scored[: self.length]), chat=chat)

    @cached_property
    def _closing(self) -> str:
        return self._find_closing()

    def _find_closing(self) -> str:
        """The end token, where the template writes it only as the start of the next turn. GLM's does."""
        chat = ("user", "a"), ("assistant", "b")
        answered = self.render(chat)
        following = self.render((*chat, ("user", "c"))).removeprefix(answered)
        ends = [self.tokenizer.decode([end]) for end in sorted(self.ends) if end < len(self.tokenizer)]
        closed = any(end in answered[-len(end) - 2 :] for end in ends)
        return next((end for end in ends if following.startswith(end) and not closed), "")

    def _lead(self, text: str) -> list[int]:
        """What goes before a rendered chat. A template writes its own start token."""
        return [] if self.tokenizer.chat_template else self.start

    def _template(self, chat: Chat, answer_next: bool) -> str:
        if not self.tokenizer.chat_template:
            end = self.tokenizer.eos_token or "\n"
            return "".join(content + (end if role == "assistant" else "\n") for role, content in chat)
        messages = [{"role": role, "content": content} for role, content in chat]
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=answer_next)

    def render(self, chat: Chat, answer_next: bool = False) -> str:
        try:
            return self._template(chat, answer_next)
        except TemplateError as error:
            roles = ", ".join(role for role, _ in chat[:8])
            raise ParedownError(
                f"The model's chat template refuses a chat with the roles {roles}: {first_line(error)}."
            ) from error

    def _tokenize(self, text: str, **options: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)


class Rolling(Encoder):
    """lm-eval's windows: each of `length` tokens is read, and predicts the next. The last reaches back to be full."""

    def _windows(self, text: str) -> list[Sample]:
        tokenizer, encoded = self.tokenizer, self._tokenize(text, return_offsets_mapping=True)
        lead = self.start or [tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]
        ids, starts = lead + encoded["input_ids"], [0] * (len(lead) + 1) + [a for a, _ in encoded["offset_mapping"][1:]]
        starts.append(len(text))
        windows = []
        for first in range(len(lead), len(ids), self.length):
            end = min(first + self.length, len(ids))
            places = range(max(0, end - self.length - 1), end)
            size = len(text[starts[first] : starts[end]].encode())
            windows.append(Sample(tuple(ids[at] for at in places), tuple(at >= first for at in places), size=size))
        return windows


def length(document: Document) -> int:
    return sum(len(content) for _, content in document) if isinstance(document, tuple) else len(document)


def digest(content: object) -> bytes:
    return hashlib.sha256(repr(content).encode()).digest()


def scored_text(sample: Sample, tokenizer: Any, start: int = 0) -> str:
    ids = [token for token, scored in zip(sample.ids[start:], sample.scored[start:], strict=True) if scored]
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def count_tokens(samples: Iterable[Sample]) -> int:
    return sum(map(len, samples))


def mixed(samples: Callable[[], Iterable[Any]], shares: Mapping[str, float]) -> Iterator[Sample]:
    """Those of each kind in turn, in these shares, until one kind runs out."""

    def of(kind: str) -> Iterator[Sample]:
        return (sample for sample in samples() if sample is not None and sample.kind == kind)

    streams, given = {kind: of(kind) for kind, share in shares.items() if share}, Counter[str]()
    while sample := next(streams[kind := min(streams, key=lambda k: (given[k] + 0.5) / shares[k])], None):
        given[kind] += 1
        yield sample


def take(samples: Iterable[Sample], tokens: float) -> list[Sample]:
    """The first samples that together reach `tokens`."""
    taken, remaining = [], iter(samples)
    while tokens > 0 and (sample := next(remaining, None)):
        taken.append(sample)
        tokens -= len(sample)
    return taken


def describe(samples: Sequence[Sample]) -> dict[str, Any]:
    """What identifies the samples, without giving their text away."""
    hashed = hashlib.sha256()
    for sample in samples:
        hashed.update(sample.content)
    return {"samples": len(samples), "tokens": count_tokens(samples), "fingerprint": hashed.hexdigest()[:16]}
