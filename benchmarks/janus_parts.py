"""A Janus processor for a vocabulary of whole words, for benchmarks that cannot have the published one."""

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import GenerationConfig, JanusProcessor, PreTrainedTokenizerFast
from transformers.models.janus.image_processing_pil_janus import JanusImageProcessorPil

_ROLES = {"image_token": "<image_placeholder>", "boi_token": "<begin_of_image>", "eoi_token": "<end_of_image>"}
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", *_ROLES.values(), "user", "assistant"]
IMAGE_TOKEN = SPECIAL.index(_ROLES["image_token"])
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% for p in m.content %}{{ p.text or '<image_placeholder>' }} {% endfor %}"
    "{{ '</s>' if m.role == 'assistant' else '' }}{% endfor %}{{ 'assistant' if add_generation_prompt else '' }}"
)


def make_processor(words: list[str], side: int, tokens: int) -> JanusProcessor:
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(SPECIAL + words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    named = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), SPECIAL, strict=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=_ROLES, **named)
    images = JanusImageProcessorPil(size={"height": side, "width": side}, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    return JanusProcessor(images, tokenizer, _TEMPLATE, num_image_tokens=tokens)


def generation_config() -> GenerationConfig:
    return GenerationConfig(**IDS)
