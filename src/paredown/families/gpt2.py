"""GPT-2. Its linear layers store their weights as (inputs, outputs)."""

from dataclasses import replace

from paredown.families.common import CLASSIC_DIMS, HEADS_FILL_STREAM, norms
from paredown.family import Branch, Family, Rule, Tower

_HEADS = "heads*head_dim"


def _conv(name: str, inputs: str, outputs: str) -> dict[str, str]:
    return {f"{name}.weight": f"{inputs}, {outputs}", f"{name}.bias": outputs}


GPT2 = Family(
    task="language",
    dims=CLASSIC_DIMS | {"mlp": replace(CLASSIC_DIMS["mlp"], key="n_inner", default=lambda config: 4 * config.n_embd)},
    towers=(
        Tower(
            name="text",
            blocks="transformer.h",
            depth="num_hidden_layers",
            weights={
                **norms("ln_1", "ln_2"),
                **_conv("attn.c_attn", "hidden", f"{_HEADS} + {_HEADS} + {_HEADS}"),
                **_conv("attn.c_proj", _HEADS, "hidden"),
                **_conv("mlp.c_fc", "hidden", "mlp"),
                **_conv("mlp.c_proj", "mlp", "hidden"),
            },
            branches=(
                Branch("attention", "heads", ("attn",), ("attn.c_attn",), "attn.c_proj", norm="ln_1"),
                Branch("mlp", "mlp", ("mlp",), ("mlp.c_fc",), "mlp.c_proj", norm="ln_2"),
            ),
            norm="transformer.ln_f",
            readers=("lm_head",),
        ),
    ),
    weights={
        "transformer.wte.weight": "vocab, hidden",
        "transformer.wpe.weight": "positions, hidden",
        **norms("transformer.ln_f"),
        "lm_head.weight": "vocab, hidden",
    },
    rules=(
        HEADS_FILL_STREAM,
        Rule(
            lambda shape, c: not c.scale_attn_by_inverse_layer_idx or shape["num_hidden_layers"] == c.n_layer,
            "all layers must stay, since each scales its attention by its own number",
        ),
    ),
)
