"""What the descriptions share."""

from dataclasses import replace

from paredown.family import Dim, Rule

DIMS = {
    "hidden": Dim("hidden_size", "width of the residual stream that every layer reads and writes"),
    "mlp": Dim("intermediate_size", "neurons in each layer's MLP", per_block=True),
    "heads": Dim("num_attention_heads", "query heads in each layer", per_block=True),
    "head_dim": Dim(
        "head_dim", "width of one attention head", default=lambda c: c.hidden_size // c.num_attention_heads
    ),
    "vocab": Dim("vocab_size", "tokens that the model knows"),
}
# For the families that learn their positions, and whose config has no head size.
CLASSIC_DIMS = DIMS | {
    "head_dim": replace(DIMS["head_dim"], key=None),
    "positions": Dim("max_position_embeddings", "tokens in the longest input"),
}

HEADS_FILL_STREAM = Rule(
    lambda shape, _: shape["num_attention_heads"] * shape["head_dim"] == shape["hidden_size"],
    "the heads must together be exactly as wide as hidden_size",
)
HEADS_DIVIDE_STREAM = Rule(
    lambda shape, _: shape["hidden_size"] % shape["num_attention_heads"] == 0,
    "hidden_size must be a multiple of num_attention_heads",
)


def linear(name: str, outputs: str, inputs: str) -> dict[str, str]:
    return {f"{name}.weight": f"{outputs}, {inputs}", f"{name}.bias": outputs}


def norms(*names: str, size: str = "hidden") -> dict[str, str]:
    return {f"{name}.{kind}": size for name in names for kind in ("weight", "bias")}
