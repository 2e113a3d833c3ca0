"""A converted SentencePiece tokenizer back in that form, since llama.cpp takes the order of its merges from there."""

import json
import re
from importlib import import_module
from typing import Any


def as_sentencepiece(tokenizer: Any) -> bytes | None:
    """None for a tokenizer of another kind."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    if not (spec["type"] == "BPE" and spec["byte_fallback"]):
        return None
    model, added = import_module("sentencepiece.sentencepiece_model_pb2").ModelProto(), tokenizer.added_tokens_decoder
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(spec["merges"])))}
    texts = {number: text for text, number in tokenizer.get_vocab().items()}
    for number in range(max(texts) + 1):
        text = texts.get(number, f"[PAD{number}]").replace("\0", f"[NUL{number}]")  # which SentencePiece refuses
        piece = model.pieces.add(piece=text, score=-ranks.get(text, len(ranks)))
        if number == (tokenizer.unk_token_id or 0):
            piece.type = piece.UNKNOWN
        elif re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            piece.type = piece.BYTE
        elif number in added:
            piece.type = piece.CONTROL if added[number].special else piece.USER_DEFINED
    return model.SerializeToString()
