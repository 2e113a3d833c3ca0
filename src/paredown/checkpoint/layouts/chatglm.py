"""GLM-4 in the ChatGLM format: transformers' `glm`, with queries, keys and values in one tensor."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import GlmConfig, PretrainedConfig
from transformers.convert_slow_tokenizer import bytes_to_unicode

from paredown.checkpoint.layouts.base import (
    Layout,
    Origin,
    find_merges,
    locate,
    native_config,
    read_tokenizer_files,
    stock_tokenizer,
)
from paredown.errors import ParedownError

_RENAMED = {
    "vocab_size": "padded_vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "ffn_hidden_size",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_attention_heads",
    "head_dim": "kv_channels",
    "max_position_embeddings": "seq_length",
    "rms_norm_eps": "layernorm_epsilon",
}
# The only value of each switch that `glm` can express, and what a model with another value does.
_FIXED = {
    "rmsnorm": (True, "uses LayerNorm"),
    "post_layer_norm": (True, "has no final norm"),
    "add_bias_linear": (False, "has biases in its MLPs"),
    "apply_residual_connection_post_layernorm": (False, "takes its residuals after the norms"),
    "fp32_residual_connection": (False, "keeps its residuals in float32"),
    "pre_seq_len": (False, "uses prefix tuning"),
    "vision_config": (False, "reads images"),
}
_MODULES = {
    "model.embed_tokens": "transformer.embedding.word_embeddings",
    "model.layers.{}.input_layernorm": "transformer.encoder.layers.{}.input_layernorm",
    "model.layers.{}.self_attn.q_proj": "transformer.encoder.layers.{}.self_attention.query_key_value",
    "model.layers.{}.self_attn.k_proj": "transformer.encoder.layers.{}.self_attention.query_key_value",
    "model.layers.{}.self_attn.v_proj": "transformer.encoder.layers.{}.self_attention.query_key_value",
    "model.layers.{}.self_attn.o_proj": "transformer.encoder.layers.{}.self_attention.dense",
    "model.layers.{}.post_attention_layernorm": "transformer.encoder.layers.{}.post_attention_layernorm",
    "model.layers.{}.mlp.gate_up_proj": "transformer.encoder.layers.{}.mlp.dense_h_to_4h",
    "model.layers.{}.mlp.down_proj": "transformer.encoder.layers.{}.mlp.dense_4h_to_h",
    "model.norm": "transformer.encoder.final_layernorm",
    "lm_head": "transformer.output_layer",
}
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_config(published: dict) -> PretrainedConfig:
    if "position_encoding_2d" in published or "inner_hidden_size" in published:
        raise ParedownError("This is ChatGLM-6B, whose architecture transformers does not have. Use GLM-4.")
    # These have another tokenizer, and in ChatGLM2 rope_ratio divides the positions instead of multiplying the base.
    if published.get("padded_vocab_size") == 65024:
        raise ParedownError("This is ChatGLM2 or ChatGLM3, going by its 65024 tokens. Only GLM-4 can be read.")
    for key, (value, difference) in _FIXED.items():
        if bool(published.get(key, value)) != value:
            raise ParedownError(
                f"This model {difference} ({key} in config.json), which transformers' GLM cannot express. "
                "Use a plain GLM-4 text model."
            )
    ratio = published.get("rope_ratio", 1)
    groups = "multi_query_group_num" if published.get("multi_query_attention") else "num_attention_heads"
    return native_config(
        GlmConfig,
        published,
        _RENAMED,
        architectures=["GlmForCausalLM"],
        num_key_value_heads=published.get(groups, 1),
        attention_bias=published.get("add_qkv_bias", False),
        attention_dropout=published.get("attention_dropout", 0.0),
        tie_word_embeddings=False,  # the bundled code has a head of its own, whatever config.json says
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0 * ratio, "partial_rotary_factor": 0.5},
        rope_ratio=ratio,  # llama.cpp's converter reads this, and not rope_theta
    )


def find_origin(name: str, config: PretrainedConfig) -> Origin:
    return locate(name, _MODULES, config, grouped=False)


def read_tokenizer(folder: Path) -> Any:
    """transformers' own conversion reads through tiktoken's cache, which gives the old contents of a changed file."""
    content, settings, added = read_tokenizer_files(folder)
    letters = bytes_to_unicode()
    try:
        lines = (line.split() for line in content.splitlines() if line)
        ranks = {"".join(letters[byte] for byte in base64.b64decode(token)): int(rank) for token, rank in lines}
    except ValueError:
        ranks = {}
    if not ranks.keys() >= set(letters.values()):
        raise ParedownError("The model's tokenizer.model is not GLM-4's list of ranks. Download or copy it again.")
    backend = Tokenizer(models.BPE(ranks, find_merges(ranks), ignore_merges=True))  # tiktoken looks a word up first
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return stock_tokenizer(backend, settings, added, start=["[gMASK]", "<sop>"])


LAYOUT = Layout(read_config, find_origin, r".*\.inv_freq$", read_tokenizer)
