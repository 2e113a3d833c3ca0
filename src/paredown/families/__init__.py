"""The supported architectures, by transformers' `model_type`."""

from paredown.errors import ParedownError
from paredown.families.bert import BERT, DISTILBERT
from paredown.families.blip import BLIP_CAPTIONS, BLIP_PAIR, BLIP_QUESTIONS, BLIP_RETRIEVAL
from paredown.families.chatting import IDEFICS3, JANUS, LLAVA
from paredown.families.clip import CLIP, SIGLIP
from paredown.families.convnets import opaque_family
from paredown.families.decoders import GEMMA, GLM, GLM4, LLAMA, MISTRAL, PHI3, QWEN2, QWEN3
from paredown.families.gpt2 import GPT2
from paredown.families.vit import DEIT, DEIT_WITH_TEACHER, SEGMENTER, VIT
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


# Those that read images, by model type and class. A config that names no class is taken for the first.
IMAGE_FAMILIES: dict[str, dict[str | None, Family]] = {
    model_type: {family.kind: family for family in families}
    for model_type, families in {
        "vit": [VIT],
        "deit": [DEIT, DEIT_WITH_TEACHER],
        "clip": [CLIP],
        "siglip": [SIGLIP],
        "blip": [BLIP_CAPTIONS, BLIP_QUESTIONS, BLIP_RETRIEVAL],
        "idefics3": [IDEFICS3],
        "llava": [LLAVA],
        "janus": [JANUS],
        "paredown_blip_pair": [BLIP_PAIR],
        "paredown_segmenter": [SEGMENTER],
    }.items()
}


GEMMA3_TEXT_KEYS = {"^language_model.": ""}  # without this mapping, transformers would fill in random weights


def family_of(model_type: str | None, name: str, kind: str | None = None) -> Family:
    """`kind` is the name of the model's class."""
    kinds = IMAGE_FAMILIES.get(model_type or "", {})
    if not (kinds and kind in (None, *kinds)) and (opaque := opaque_family(model_type or "", kind)):
        return opaque
    if kinds:
        if kind and kind not in kinds:
            raise ParedownError(f"{name} is a {kind}. Of its family, paredown supports {', '.join(map(str, kinds))}.")
        return kinds[kind or next(iter(kinds))]
    if model_type == "gemma3":
        raise ParedownError(
            f"{name} is a Gemma 3 with a vision tower, which paredown does not support. To take its language model "
            "alone, pass or save what this gives: Gemma3ForCausalLM.from_pretrained(NAME, key_mapping="
            f"{GEMMA3_TEXT_KEYS})"
        )
    if opaque := opaque_family(model_type or "", None):
        raise ParedownError(f"{name} is a {kind}. Of its family, paredown supports {opaque.kind}.")
    if model_type not in FAMILIES:
        raise ParedownError(
            f"{name} has the model type {model_type!r}, which paredown does not support. "
            f"Supported families: {', '.join([*FAMILIES, *IMAGE_FAMILIES])}, and all image classifiers."
        )
    return FAMILIES[model_type]
