"""Janus-Pro as deepseek-ai publishes it: the same modules under other names, and a processor of its own."""

import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import JanusConfig, LlamaConfig, PretrainedConfig, PreTrainedTokenizerFast

from paredown.checkpoint.layouts.base import NAMED_TOKENS, Layout, Origin, native_config, spelling
from paredown.errors import ParedownError, quoted

_TOWER = "siglip_large_patch16_384"
# Sizes by their published keys. Without them, the defaults of transformers' configs hold, which are Janus-Pro's.
_VISION = {"image_size": "image_size", "patch_size": "patch_size", "mlp_ratio": "mlp_ratio"}
_VISION |= {"hidden_size": "width", "num_hidden_layers": "layers", "num_attention_heads": "heads"}
_CODES = {"embed_dim": "n_embed", "num_embeddings": "image_token_size", "latent_channels": "z_channels"}
_CODES |= {"base_channels": "base_channels", "num_res_blocks": "num_res_blocks"}
# From native names to published ones, in turn.
_NAMES = (
    (r"^lm_head", "language_model.lm_head"),
    (r"^model\.language_model", "language_model.model"),
    (r"^model\.vision_model", "vision_model.vision_tower"),
    (r"\.embeddings\.patch_embedding", ".patch_embed.proj"),
    (r"\.embeddings\.position_embedding\.weight", ".pos_embed"),
    (r"\.post_layernorm", ".norm"),
    (r"\.encoder\.layers\.(\d+)\.self_attn\.[qkv]_proj", r".blocks.\1.attn.qkv"),
    (r"\.encoder\.layers\.(\d+)\.self_attn\.projection_layer", r".blocks.\1.attn.proj"),
    (r"\.encoder\.layers", ".blocks"),
    (r"\.layer_norm(\d)", r".norm\1"),
    (r"aligner\.fc1", "aligner.layers.0"),
    (r"aligner\.hidden_layers\.0", "aligner.layers.2"),
    (r"^model\.generation_embeddings", "gen_embed"),
    (r"^model\.generation_head\.proj_out", "gen_head.output_mlp_projector"),
    (r"^model\.generation_", "gen_"),
    (r"^model\.vqmodel", "gen_vision_model"),
    (r"coder\.(up|down)\.", "coder.conv_blocks."),
    (r"\.block\.", ".res."),
    (r"\.mid\.block_1", ".mid.0"),
    (r"\.mid\.attn_1", ".mid.1"),
    (r"\.mid\.block_2", ".mid.2"),
    (r"^model\.", ""),
)
_IMAGE_TOKENS = {"image_token": "<image_placeholder>", "boi_token": "<begin_of_image>", "eoi_token": "<end_of_image>"}
# Its chats are "<|User|>: question", a blank line, and "<|Assistant|>: answer" with the end token.
_TEMPLATE = """\
{%- for message in messages -%}
    {%- if message.role != 'system' %}{{ '<|' ~ message.role | capitalize ~ '|>: ' }}{% endif -%}
    {%- for part in ([{'text': message.content}] if message.content is string else message.content) -%}
        {{- '\\n' if not loop.first else '' }}{{ '<image_placeholder>' if part.type == 'image' else part.text | trim -}}
    {%- endfor -%}
    {{- eos_token if message.role == 'assistant' else '\\n\\n' -}}
{%- endfor -%}
{{- '<|Assistant|>:' if add_generation_prompt else '' -}}
"""


def read_config(published: dict) -> PretrainedConfig:
    try:
        vision, aligner, codes, head = (
            published[f"{part}_config"]["params"] for part in ("vision", "aligner", "gen_vision", "gen_head")
        )
        text, depth = dict(published["language_config"]), published["gen_aligner_config"]["params"]["depth"]
        seeing = _renamed(vision, _VISION) | {"projection_dim": aligner["n_embed"], "depth": aligner["depth"]}
        drawing = _renamed(codes, _CODES) | {"projection_dim": head["image_token_embed"], "num_hidden_layers": depth}
        drawing["image_token_embed_dim"] = head["n_embed"]
    except (KeyError, TypeError) as error:
        raise ParedownError(f"This config.json has no {error}. Of its kind, only Janus can be read.") from error
    if vision.get("model_name", _TOWER) != _TOWER or vision.get("select_layer", -1) != -1:
        raise ParedownError(f"Janus must have the last layer of {_TOWER} as its vision tower, as published.")
    seeing["num_image_tokens"] = (seeing.get("image_size", 384) // seeing.get("patch_size", 16)) ** 2
    return native_config(
        JanusConfig,
        published,
        {},
        architectures=["JanusForConditionalGeneration"],
        text_config=LlamaConfig.from_dict(text),
        vision_config=seeing,
        vq_config=drawing,
        tie_word_embeddings=False,
    )


def find_origin(name: str, config: PretrainedConfig) -> Origin:
    published = name
    for pattern, replacement in _NAMES:
        published = re.sub(pattern, replacement, published)

    def take(tensor: Tensor) -> Tensor:
        if ".qkv." in published:
            return tensor.chunk(3)["qkv".index(name.split(".")[-2][0])].clone()
        return tensor.squeeze(0) if published.endswith("pos_embed") else tensor

    return Origin(published, take)


def read_processor(folder: Path) -> Any:
    from transformers.models.janus.image_processing_pil_janus import JanusImageProcessorPil
    from transformers.models.janus.processing_janus import JanusProcessor

    try:
        names = "tokenizer_config.json", "special_tokens_map.json", "preprocessor_config.json"
        settings, special, pixels = (json.loads((folder / name).read_bytes()) for name in names)
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "tokenizer.json"),
            extra_special_tokens=_IMAGE_TOKENS,
            clean_up_tokenization_spaces=False,
            model_input_names=["input_ids", "attention_mask"],
            **{key: spelling(token) for key in NAMED_TOKENS if (token := special.get(key) or settings.get(key))},
        )
        side = pixels["image_size"]
    except Exception as error:  # the tokenizers library raises a plain one
        raise ParedownError(
            f"The model's processor cannot be read: {quoted(error)}. It needs the published tokenizer.json, "
            f"{', '.join(names)}."
        ) from error
    tokenizer.add_bos_token = True
    same = {key: pixels[key] for key in ("image_mean", "image_std", "min_size", "rescale_factor") if key in pixels}
    images = JanusImageProcessorPil(size={"height": side, "width": side}, **same)
    tokens = read_config(json.loads((folder / "config.json").read_bytes())).vision_config.num_image_tokens
    return JanusProcessor(images, tokenizer, _TEMPLATE, use_default_system_prompt=True, num_image_tokens=tokens)


def _renamed(published: dict, keys: dict[str, str]) -> dict[str, Any]:
    return {native: published[key] for native, key in keys.items() if key in published}


_IGNORED = r"\.attn_pool\.|\.codebook_used$"
LAYOUT = Layout(read_config, find_origin, _IGNORED, lambda folder: read_processor(folder).tokenizer, read_processor)
