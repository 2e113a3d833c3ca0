"""The supported architectures, by transformers' `model_type`."""

from paredown.errors import ParedownError
from paredown.families.bert import BERT, DISTILBERT
from paredown.families.decoders import GEMMA, GLM, GLM4, LLAMA, MISTRAL, PHI3, QWEN2, QWEN3
from paredown.families.gpt2 import GPT2
from paredown.family import Family

FAMILIES: dict[str, Family] = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "phi3": PHI3,
    "glm": GLM,
    "glm4": GLM4,
    "gpt2": GPT2,
    "bert": BERT,
    "distilbert": DISTILBERT,
}


def family_of(model_type: str | None, name: str) -> Family:
    if model_type == "gemma3":
        raise ParedownError(
            f"{name} is a Gemma 3 with a vision tower, which paredown does not support yet. "
            "Give a text-only Gemma 3 (gemma3_text)."
        )
    if model_type not in FAMILIES:
        raise ParedownError(
            f"{name} has the model type {model_type!r}, which paredown does not support. "
            f"Supported families: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]
