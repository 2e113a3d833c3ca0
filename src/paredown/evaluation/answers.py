"""Answers to the built-in prompts, for a person to compare."""

from typing import Any

from paredown.data.decoding import complete, decode, end_tokens
from paredown.data.prompts import OPENINGS, QUESTIONS
from paredown.data.samples import Encoder


def sample_answers(model: Any, encoder: Encoder, limit: int) -> list[dict[str, Any]]:
    tokenizer = encoder.tokenizer
    chat, ends = bool(tokenizer.chat_template), end_tokens(model, tokenizer)
    texts = QUESTIONS if chat else OPENINGS
    prompts = [encoder.prompt((("user", text),) if chat else text) for text in texts]
    return [
        {"prompt": text, "answer": tokenizer.decode(ids, skip_special_tokens=True), "ended": ids[-1] in ends}
        for text, ids in zip(texts, complete(decode(model, prompts, ends, limit)), strict=True)
    ]
