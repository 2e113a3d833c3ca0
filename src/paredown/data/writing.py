"""A language model writes its own data."""

import random
import re
from typing import Any

from paredown.data.decoding import complete, decode, end_tokens
from paredown.data.prompts import QUESTIONS, languages, question_start, seeds
from paredown.data.samples import Encoder, Sample, count_tokens
from paredown.hardware import Hardware
from paredown.progress import Advance, unwatched

_TEMPERATURE = 0.8
_QUESTION_TOKENS = 12
_ANSWER_TOKENS = 64, 160  # longer answers cost more for each token: every step reads the whole cache


def write(
    model: Any,
    encoder: Encoder,
    tokens: int,
    rows: int,
    seed: int | str,
    advance: Advance = unwatched,
) -> list[Sample]:
    """Distinct texts and chats of about `tokens` tokens in all, prompts included. It writes up to `rows` at once."""
    rng, tokenizer = random.Random(seed), encoder.tokenizer
    ends, chat = end_tokens(model, tokenizer), bool(tokenizer.chat_template)
    questions = _questions(model, encoder, min(tokens // 150, 8 * rows), rows, rng) if chat else []
    some = rng.sample(range(len(tokenizer)), min(len(tokenizer), 4000))
    pieces = tokenizer.batch_decode([[token] for token in some])
    documents = seeds(rng, _words(tokenizer, some, pieces), questions, chat, languages(pieces))
    # A step costs much the same for few rows as for many, so a small order is written in many short samples.
    limit = min(max(tokens // 96, _ANSWER_TOKENS[0]), _ANSWER_TOKENS[1], encoder.length // 2)
    samples: dict[Sample, None] = {}
    written = 0
    while tokens - written > 0.15 * tokens:
        prompts: list[list[int]] = []
        chats, expected = [], float(written)
        while len(prompts) < 8 or (len(prompts) < rows and expected < tokens):
            chats.append(not isinstance(document := next(documents), str))
            prompts.append(encoder.prompt(document)[limit - encoder.length :])
            expected += len(prompts[-1]) + 0.7 * limit  # some answers end early
        answers: list[list[int]] = [[] for _ in prompts]
        for step in decode(model, prompts, ends, limit, _TEMPERATURE, rng.getrandbits(32)):
            advance(len(step) if answers[0] else len(step) + sum(map(len, prompts)))
            for row, token in step.items():
                answers[row].append(token)
        batch = [
            Sample((*prompt, *answer), (not is_chat,) * len(prompt) + (True,) * len(answer), own_chat=is_chat)
            for is_chat, prompt, answer in zip(chats, prompts, answers, strict=True)
        ]
        samples |= dict.fromkeys(batch)
        written += count_tokens(batch)
    return list(samples)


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
    return max(8, min(192 if hardware.is_cpu else 1024, room // (cache_bytes * (_ANSWER_TOKENS[1] + 64))))
