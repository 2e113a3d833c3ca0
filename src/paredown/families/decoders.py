"""The decoders with rotary positions: Llama, and its relatives by how they differ from it."""

from dataclasses import replace
from typing import Any

from paredown.families.common import DIMS, HEADS_DIVIDE_STREAM, HEADS_FILL_STREAM, linear, norms
from paredown.family import Branch, Dim, Family, Rule, Tower

_QUERIES, _KEYS = "heads*head_dim", "kv_heads*head_dim"
_QKV = {"self_attn.q_proj": _QUERIES, "self_attn.k_proj": _KEYS, "self_attn.v_proj": _KEYS}
_GATE_UP = {"mlp.gate_proj": "mlp", "mlp.up_proj": "mlp"}
_FUSED_QKV = {"self_attn.qkv_proj": f"{_QUERIES} + {_KEYS} + {_KEYS}"}
_FUSED_GATE_UP = {"mlp.gate_up_proj": "mlp+mlp"}


def _decoder(
    qkv: dict[str, str] = _QKV,
    gate_up: dict[str, str] = _GATE_UP,
    attention_norms: tuple[str, ...] = ("input_layernorm",),
    mlp_norms: tuple[str, ...] = ("post_attention_layernorm",),
    **settings: Any,
) -> Family:
    """`qkv` and `gate_up` give each projection's rows. A branch's second norm, if it has one, is on its output."""
    weights = norms(*attention_norms, *mlp_norms) | norms("self_attn.q_norm", "self_attn.k_norm", size="head_dim")
    weights |= linear("self_attn.o_proj", "hidden", _QUERIES) | linear("mlp.down_proj", "hidden", "mlp")
    for name, rows in (qkv | gate_up).items():
        weights |= linear(name, rows, "hidden")
    branches = (
        Branch("attention", "heads", ("self_attn",), tuple(qkv), "self_attn.o_proj", *attention_norms),
        Branch("mlp", "mlp", ("mlp",), tuple(gate_up), "mlp.down_proj", *mlp_norms),
    )
    tower = Tower(
        "text", "model.layers", "num_hidden_layers", weights, branches, ("layer_types",), "model.norm", ("lm_head",)
    )
    kv_heads = Dim("num_key_value_heads", "key-value heads, each shared by some query heads", per_block=True)
    outer = {"model.embed_tokens.weight": "vocab, hidden", "lm_head.weight": "vocab, hidden"} | norms("model.norm")
    return Family("language", DIMS | {"kv_heads": kv_heads}, (tower,), outer, **settings)


_SQUARE_QUERIES = replace(HEADS_FILL_STREAM, runtime="llama.cpp")
_GEMMA_SCALE = Rule(
    lambda shape, config: (
        config.query_pre_attn_scalar == config.head_dim
        or (shape["num_hidden_layers"], shape["hidden_size"] / shape["num_attention_heads"])
        == (config.num_hidden_layers, config.query_pre_attn_scalar)
    ),
    "the attention scale is inferred from the depth, and from hidden_size / num_attention_heads",
    "llama.cpp",
)
_GLOBAL_LAYER = Rule(
    lambda shape, config: "full_attention" in config.layer_types[: shape["num_hidden_layers"]],
    "one layer must have full attention",
    "llama.cpp",
)

LLAMA = _decoder(rules=(HEADS_DIVIDE_STREAM,))
MISTRAL = QWEN3 = _decoder()
QWEN2 = _decoder(rules=(_SQUARE_QUERIES,))
PHI3 = _decoder(_FUSED_QKV, _FUSED_GATE_UP, rules=(_SQUARE_QUERIES,))
GLM = _decoder(gate_up=_FUSED_GATE_UP, rules=(_SQUARE_QUERIES,))
GLM4 = _decoder(
    gate_up=_FUSED_GATE_UP,
    attention_norms=("input_layernorm", "post_self_attn_layernorm"),
    mlp_norms=("post_attention_layernorm", "post_mlp_layernorm"),
)
GEMMA = _decoder(
    attention_norms=("input_layernorm", "post_attention_layernorm"),
    mlp_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    rules=(HEADS_DIVIDE_STREAM, _GEMMA_SCALE, _GLOBAL_LAYER),
    norm_offset=1,
    fixed_pattern=True,
)
