"""Llama, and the models that are published in its class: SmolLM, TinyLlama, Yi and others."""

from paredown.structure import Branch, Dim, Family, Tower


def linear(name: str, rows: str, columns: str) -> dict[str, str]:
    return {f"{name}.weight": f"{rows}, {columns}", f"{name}.bias": rows}


LLAMA = Family(
    task="language",
    dims={
        "hidden": Dim("hidden_size", "width of the residual stream that every layer reads and writes"),
        "mlp": Dim("intermediate_size", "neurons in each layer's MLP", per_block=True),
        "heads": Dim("num_attention_heads", "query heads in each layer", per_block=True),
        "kv_heads": Dim("num_key_value_heads", "key-value heads, each shared by some query heads", per_block=True),
        "head_dim": Dim("head_dim", "width of one attention head"),
        "vocab": Dim("vocab_size", "rows of the token embedding and of the output head"),
    },
    towers=(
        Tower(
            name="text",
            blocks="model.layers",
            depth="num_hidden_layers",
            weights={
                "input_layernorm.weight": "hidden",
                **linear("self_attn.q_proj", "heads*head_dim", "hidden"),
                **linear("self_attn.k_proj", "kv_heads*head_dim", "hidden"),
                **linear("self_attn.v_proj", "kv_heads*head_dim", "hidden"),
                **linear("self_attn.o_proj", "hidden", "heads*head_dim"),
                "post_attention_layernorm.weight": "hidden",
                **linear("mlp.gate_proj", "mlp", "hidden"),
                **linear("mlp.up_proj", "mlp", "hidden"),
                **linear("mlp.down_proj", "hidden", "mlp"),
            },
            branches=(
                Branch("attention", "heads", norm="input_layernorm", module="self_attn", output="self_attn.o_proj"),
                Branch("mlp", "mlp", norm="post_attention_layernorm", module="mlp", output="mlp.down_proj"),
            ),
        ),
    ),
    weights={
        "model.embed_tokens.weight": "vocab, hidden",
        "model.norm.weight": "hidden",
        "lm_head.weight": "vocab, hidden",
    },
)
