"""A language model writes its own data: from nothing, or as answers to given prompts."""

import itertools
import random
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from paredown.data.corpus import Corpus
from paredown.data.decoding import complete, decode, end_tokens
from paredown.data.prompts import QUESTIONS, languages, question_start, seeds
from paredown.data.reading import Reading
from paredown.data.samples import Document, Encoder, Sample, digest
from paredown.errors import ParedownError
from paredown.hardware import Hardware
from paredown.progress import Advance, unwatched

_TEMPERATURE = 0.8
_QUESTION_TOKENS = 12
_ANSWER_TOKENS = 64, 160  # longer answers cost more for each token: every step reads the whole cache
_ROW_TOKENS = _ANSWER_TOKENS[1] + 64  # with the prompt


def write(
    model: Any,
    encoder: Encoder,
    tokens: int,
    rows: int,
    seed: int | str,
    advance: Advance = unwatched,
    reader: Encoder | None = None,
) -> list[Sample]:
    """Distinct texts and chats of about `tokens` tokens in all, prompts included. It writes up to `rows` at once.

    They are in the tokens of the `reader`, if that is another model's encoder.
    """
    rng, tokenizer = random.Random(seed), encoder.tokenizer
    chat = bool(tokenizer.chat_template)
    questions = _questions(model, encoder, min(tokens // 150, 8 * rows), rows, rng) if chat else []
    some = rng.sample(range(len(tokenizer)), min(len(tokenizer), 4000))
    pieces = tokenizer.batch_decode([[token] for token in some])
    documents = seeds(rng, _words(tokenizer, some, pieces), questions, chat, languages(pieces))
    # A step costs much the same for few rows as for many, so a small order is written in many short samples.
    limit = min(max(tokens // 96, _ANSWER_TOKENS[0]), _ANSWER_TOKENS[1], encoder.length // 2)
    samples: dict[Sample, None] = {}
    written = 0
    while tokens - written > 0.15 * tokens:
        prompts: list[tuple[Document, list[int]]] = []
        expected = float(written)
        while len(prompts) < 8 or (len(prompts) < rows and expected < tokens):
            prompts.append((document := next(documents), encoder.prompt(document)[limit - encoder.length :]))
            expected += len(prompts[-1][1]) + 0.7 * limit  # some answers end early
        batch, spent = _continue(model, encoder, reader, prompts, limit, rng, advance)
        samples |= dict.fromkeys(replace(sample, own_chat=not all(sample.scored)) for sample in batch)
        written += spent
    return list(samples)


def answer(
    model: Any,
    encoder: Encoder,
    prompts: Iterable[Document],
    tokens: float,
    rows: int,
    seed: int | str,
    advance: Advance = unwatched,
    reader: Encoder | None = None,
) -> list[Sample]:
    """Answers to the prompts in turn, until there are `tokens` tokens. Each may fill its sample."""
    rng, written = random.Random(seed), 0
    rows = rows_of_length(rows, encoder.length)
    waiting = ((prompt, encoder.prompt(prompt)) for prompt in prompts)
    samples: dict[Sample, None] = {}
    while written < tokens:
        count = min(rows, 1 + 2 * (tokens - written) / encoder.length)
        if not (some := list(itertools.islice(waiting, int(count)))):
            break
        batch, spent = _continue(model, encoder, reader, some, encoder.length, rng, advance)
        samples |= dict.fromkeys(batch)
        written += spent
    return list(samples)


def answerable(readings: Iterable[Reading], encoder: Encoder, corpus: Corpus) -> list[Document]:
    """The distinct prompts that leave room for an answer, in an order that depends on their text alone."""
    prompts: dict[Document, None] = {}
    notes = corpus.notes
    for reading in readings:
        fitting = [prompt for prompt in reading.documents if len(encoder.prompt(prompt)) <= 0.9 * encoder.length]
        reason = f"too long to be answered within --seq-len {encoder.length}"
        if not fitting:
            raise ParedownError(f"All prompts of {reading.name} are {reason}. Raise it.")
        if len(fitting) < len(reading.documents):
            notes.append(f"{reading.name}: {len(reading.documents) - len(fitting)} prompts were {reason}.")
        notes += reading.notes
        if repeated := len(fitting) - len(set(fitting) - prompts.keys()):
            notes.append(f"{reading.name}: {repeated:,} repeated prompts were used only once.")
        prompts |= dict.fromkeys(fitting)
    if held_out := prompts.keys() & corpus.held_out_prompts:
        notes.append(f"{len(held_out)} prompts were not used, since they are also in the held-out data.")
    return sorted(prompts.keys() - held_out, key=digest)


def _continue(
    model: Any,
    encoder: Encoder,
    reader: Encoder | None,
    prompts: list[tuple[Document, list[int]]],
    limit: int,
    rng: random.Random,
    advance: Advance,
) -> tuple[list[Sample], int]:
    """A sample for each document and its tokens; and how many tokens that took."""
    ends, rows = end_tokens(model, encoder.tokenizer), [ids for _, ids in prompts]
    answers: list[list[int]] = [[] for _ in prompts]
    limits = [min(limit, encoder.length - len(ids)) for ids in rows]
    for step in decode(model, rows, ends, limits, _TEMPERATURE, rng.getrandbits(32)):
        advance(len(step) if answers[0] else len(step) + sum(map(len, rows)))
        for row, token in step.items():
            answers[row].append(token)
    samples = []
    for (document, ids), written in zip(prompts, answers, strict=True):
        if reader:
            whole, before = (encoder.tokenizer.decode(part, skip_special_tokens=True) for part in (ids + written, ids))
            samples += reader.continued(document, whole[len(before) :], written[-1] in ends)
        else:
            samples.append(Sample((*ids, *written), (isinstance(document, str),) * len(ids) + (True,) * len(written)))
    return samples, sum(map(len, rows + answers))


def _questions(model: Any, encoder: Encoder, count: int, rows: int, rng: random.Random) -> list[str]:
    """Short questions of the model's own making."""
    tokenizer, limit = encoder.tokenizer, min(_QUESTION_TOKENS, encoder.length // 2)
    marks = {token for text in ("Why?", "Why?\n") for token in encoder.prompt(text)[-1:]}
    questions = []
    for done in range(0, count, rows):
        leads, starts = zip(*(question_start(rng) for _ in range(min(rows, count - done))), strict=True)
        prompts = [encoder.prompt(lead)[limit - encoder.length :] for lead in leads]
        written = complete(decode(model, prompts, marks, limit, _TEMPERATURE, rng.getrandbits(32)))
        for start, lead, ids in zip(starts, prompts, written, strict=True):
            rest = tokenizer.decode(lead + ids, skip_special_tokens=True).rpartition(start)[2]
            if match := re.match(r"[^\n?]+\?", rest):
                questions.append(start + match[0])
    return [question for question in questions if question not in QUESTIONS]


def _words(tokenizer: Any, ids: list[int], pieces: list[str]) -> list[str]:
    """The whole words among some tokens, in whichever scripts they have."""
    words = (tokenizer.decode([token, token]).split() for token in ids)  # twice: a decoder may strip the leading space
    spaced = [pair[0] for pair in words if len(pair) == 2 and len(pair[0]) > 4]
    unspaced = [piece for piece in pieces if piece[:1] >= "\u0e00"]
    return [word for word in spaced + unspaced if word.isalpha()]


def most_rows(cache_bytes: int, room: int, hardware: Hardware) -> int:
    """As many rows as keep the device busy, with a cache of `cache_bytes` for each token that fits into `room`."""
    return max(8, min(192 if hardware.is_cpu else 1024, room // (cache_bytes * _ROW_TOKENS)))


def rows_of_length(rows: int, length: int) -> int:
    """As many of this length as have the cache of `rows` usual ones."""
    return max(1, rows * _ROW_TOKENS // max(_ROW_TOKENS, length))
