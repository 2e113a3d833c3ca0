"""What the descriptions share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from paredown.family import Branch, Dim, Rule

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
# For the towers of models that read images. Each block may have a head size of its own.
TOWER_DIMS = {name: DIMS[name] for name in ("hidden", "mlp", "heads")} | {
    "head_dim": replace(CLASSIC_DIMS["head_dim"], per_block=True)
}
LABELS = Dim("num_labels", "classes that the model tells apart", key=None)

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


def scoped(name: str, dims: Mapping[str, Dim] = TOWER_DIMS) -> dict[str, Dim]:
    """The dimensions of one of several towers, whose sizes are in `name`_config."""

    def default(dim: Dim, config: Any) -> int:
        assert dim.default
        return dim.default(getattr(config, f"{name}_config"))

    return {
        f"{name}_{role}": replace(
            dim, field=f"{name}_config.{dim.field}", default=dim.default and partial(default, dim)
        )
        for role, dim in dims.items()
    }


def block_weights(branches: tuple[Branch, ...], scope: str) -> dict[str, str]:
    """For branches of plain linear layers. Attention with a single reader has queries, keys and values in it."""
    weights: dict[str, str] = {}
    hidden = f"{scope}hidden"
    for branch in branches:
        width = f"{scope}{branch.dim}*{scope}{branch.head_dim}" if branch.head_dim else scope + branch.dim
        rows = "+".join([width] * 3) if branch.head_dim and len(branch.readers) == 1 else width
        weights |= linear(branch.output, hidden, width) | norms(str(branch.norm or branch.sum_norm), size=hidden)
        for number, reader in enumerate(branch.readers):  # cross-attention's keys and values read another tower
            weights |= linear(reader, rows, "?" if number and branch.dim == "cross_heads" else hidden)
    return weights


def patches(config: Any) -> int:
    """Of one image, by a vision config."""
    sides = (
        side if isinstance(side, list | tuple) else (side, side) for side in (config.image_size, config.patch_size)
    )
    return math.prod(image // patch for image, patch in zip(*sides, strict=True))


def attributes(heads: str, size: str, scale: str) -> Callable[[Any, int, int], None]:
    """A branch's `resize`, for a module that keeps its sizes under these names."""
    return lambda module, count, width: vars(module).update({heads: count, size: width, scale: width**-0.5})


def plain_mlp(norm: str) -> Branch:
    return Branch("mlp", "mlp", ("mlp",), ("mlp.fc1",), "mlp.fc2", norm=norm)
