"""What a chat model that sees needs on top of its files, so that stock transformers answers and draws with it."""

import copy
import re
from typing import Any

from paredown.assembly import assemble, skeleton
from paredown.family import Family
from paredown.options import GUIDANCE


def live_model(family: Family, model: Any) -> Any:
    """A loaded model without the parts that it never calls, and with a config that is true to its tied weights."""
    assert family.live
    config = family.live(model.config)
    config.tie_word_embeddings = model.lm_head.weight is model.get_input_embeddings().weight
    wanted = dict(skeleton(type(model), config).named_parameters())
    unused = (name for name, _ in model.named_parameters() if family.unused and re.search(family.unused, name))
    dropped = set(unused) - wanted.keys()
    live = assemble(type(model), config, {n: p.detach() for n, p in model.named_parameters() if n not in dropped})
    live.name_or_path, live.generation_config = model.name_or_path, model.generation_config
    return live


def name_tokens(config: Any, processor: Any) -> None:
    """Write the ids of the processor's special tokens into a config."""
    tokenizer = processor.tokenizer
    config.image_token_id = tokenizer.convert_tokens_to_ids(processor.image_token)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        setattr(config.text_config, name, getattr(tokenizer, name))


def for_drawing(generation: Any, tokenizer: Any) -> Any:
    """A copy of a generation config, with all that Janus's `generate` reads in order to draw."""
    generation = copy.deepcopy(generation)
    start = {"boi_token_id": tokenizer.convert_tokens_to_ids(tokenizer.boi_token)}
    generation.generation_kwargs = (getattr(generation, "generation_kwargs", None) or {}) | start
    generation.bos_token_id, generation.pad_token_id = tokenizer.bos_token_id, tokenizer.pad_token_id
    generation.guidance_scale = generation.guidance_scale or GUIDANCE
    generation._from_model_config = False  # or a reload would drop generation_kwargs
    return generation
