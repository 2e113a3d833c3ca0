"""InternLM2 and InternLM2.5: Llama under other names, with queries, keys and values in one tensor."""

from importlib import import_module
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import LlamaConfig, PretrainedConfig

from paredown.checkpoint.layouts.base import (
    Layout,
    Origin,
    find_merges,
    locate,
    native_config,
    read_tokenizer_files,
    spelling,
    stock_tokenizer,
)
from paredown.errors import ParedownError, quoted

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# What the bundled code assumes for a key that config.json lacks.
_DEFAULTS = {
    "num_key_value_heads": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
}
_MODULES = {
    "model.embed_tokens": "model.tok_embeddings",
    "model.layers.{}.input_layernorm": "model.layers.{}.attention_norm",
    "model.layers.{}.self_attn.q_proj": "model.layers.{}.attention.wqkv",
    "model.layers.{}.self_attn.k_proj": "model.layers.{}.attention.wqkv",
    "model.layers.{}.self_attn.v_proj": "model.layers.{}.attention.wqkv",
    "model.layers.{}.self_attn.o_proj": "model.layers.{}.attention.wo",
    "model.layers.{}.post_attention_layernorm": "model.layers.{}.ffn_norm",
    "model.layers.{}.mlp.gate_proj": "model.layers.{}.feed_forward.w1",
    "model.layers.{}.mlp.up_proj": "model.layers.{}.feed_forward.w3",
    "model.layers.{}.mlp.down_proj": "model.layers.{}.feed_forward.w2",
    "model.norm": "model.norm",
    "lm_head": "output",
}


def read_config(published: dict) -> PretrainedConfig:
    if (architecture := (published.get("architectures") or ["InternLM2ForCausalLM"])[0]) != "InternLM2ForCausalLM":
        raise ParedownError(f"This model is an {architecture}. Of InternLM2, only InternLM2ForCausalLM can be read.")
    rope = {"rope_type": "default", "rope_theta": float(published.get("rope_theta", 10000))}
    if scaling := published.get("rope_scaling"):
        kind = scaling.get("type", scaling.get("rope_type"))
        if kind not in ("linear", "dynamic") or "factor" not in scaling:
            raise ParedownError(f"InternLM2 has no rope_scaling {scaling}. It needs a factor and linear or dynamic.")
        rope |= {"rope_type": kind, "factor": float(scaling["factor"])}
    return native_config(
        LlamaConfig,
        _DEFAULTS | published,
        {key: key for key in (*_SIZES, *_DEFAULTS)},
        architectures=["LlamaForCausalLM"],
        attention_bias=published.get("bias", True),
        rope_parameters=rope,
    )


def find_origin(name: str, config: PretrainedConfig) -> Origin:
    if name == "lm_head.weight" and config.tie_word_embeddings:
        name = "model.embed_tokens.weight"
    return locate(name, _MODULES, config, grouped=True)


def read_tokenizer(folder: Path) -> Any:
    """transformers' own conversion takes any text that spells a piece for that piece, even <0x41> for the letter A."""
    content, settings, added = read_tokenizer_files(folder)
    pieces = _read_pieces(content)
    # Chat tokens take over the ids of [UNUSED_TOKEN_n] pieces. Saving the bundled tokenizer lists those pieces again
    # after the last id, where the model has no embeddings.
    known = {piece.piece for piece in pieces}
    while added and (last := max(added)) >= len(pieces) and added[last].content in known:
        del added[last]
    texts = [added[index].content if index in added else piece.piece for index, piece in enumerate(pieces)]
    ranks = {}
    for index, (text, piece) in enumerate(zip(texts, pieces, strict=True)):
        if piece.type == piece.NORMAL:  # NUL too, as in the SentencePiece of its time; newer ones write <0x00>
            ranks[text] = -piece.score
        elif piece.type == piece.USER_DEFINED:  # found before any merge, and never merged
            added.setdefault(index, AddedToken(text, normalized=True, special=False))
    backend = Tokenizer(
        models.BPE({text: index for index, text in enumerate(texts)}, find_merges(ranks), byte_fallback=True)
    )
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    settings = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"} | settings
    start = [spelling(settings["bos_token"])] if settings.get("add_bos_token", True) else []
    end = [spelling(settings["eos_token"])] if settings.get("add_eos_token") else []
    return stock_tokenizer(backend, settings, added, start, end)


def _read_pieces(content: bytes) -> Any:
    try:
        protobuf = import_module("google.protobuf.message")
        schema = import_module("sentencepiece.sentencepiece_model_pb2")
    except ImportError as error:
        raise ParedownError(
            'The tokenizer of InternLM2 needs sentencepiece and protobuf. Run: pip install "paredown[all]"'
        ) from error
    try:
        model = schema.ModelProto.FromString(content)
    except protobuf.DecodeError as error:
        raise ParedownError(
            f"The model's tokenizer.model cannot be read: {quoted(error)}. Download or copy it again."
        ) from error
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    differences = {
        "is not a BPE model": trainer.model_type != trainer.BPE,
        "has no byte fallback": not trainer.byte_fallback,
        "adds a space before the text": normalizer.add_dummy_prefix,
        "normalizes the text": normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces,
    }
    for difference, found in differences.items():
        if found:
            raise ParedownError(
                f"The model's tokenizer.model {difference}, unlike that of InternLM2. Use the published one."
            )
    return model.pieces


LAYOUT = Layout(read_config, find_origin, r".*\.inv_freq$", read_tokenizer)
