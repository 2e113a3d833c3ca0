"""How a model family is described.

A weight's shape is written in named dimensions: axes are separated by commas, `*` nests dimensions (outermost first)
and `+` concatenates them. A query weight is "heads*head_dim, hidden"; a fused gate and up is "mlp+mlp, hidden".
An axis that is never cut may be given as a number, or as `?` for whatever size it has.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Shape = Mapping[str, int]  # config field -> value


@dataclass(frozen=True)
class Dim:
    """A named dimension. Dimensions with the same config field share a size, but not their kept indices."""

    field: str  # transformers' usual name for it; dotted where the config is nested: "text_config.hidden_size"
    meaning: str
    per_block: bool = False  # each block keeps its own indices
    key: str | None = ""  # the config's own name for the field, if it has another. None: it is not written
    default: Callable[[Any], int] | None = None  # the size where the config does not give it
    write: Callable[[Any, int], None] | None = None  # sets whatever else in the config follows from the size


@dataclass(frozen=True)
class Branch:
    """A sublayer that adds to the residual stream. Module names are relative to the block.

    It computes `sum_norm(stream + output_norm(modules(norm(stream))))`, with whichever norms it has.
    """

    name: str
    dim: str  # the dimension along the input of `output`
    modules: tuple[str, ...]  # each feeds the next
    readers: tuple[str, ...]  # the linear layers that read the stream
    output: str  # the linear layer that writes to the stream
    norm: str | None = None
    output_norm: str | None = None
    sum_norm: str | None = None
    # For attention that the config cannot size: tells the first of `modules` its number of heads, and their size.
    resize: Callable[[Any, int, int], None] | None = field(default=None, kw_only=True)

    @property
    def head_dim(self) -> str | None:
        """The dimension within one head. None for an MLP."""
        return self.dim.removesuffix("heads") + "head_dim" if self.dim.endswith("heads") else None

    @property
    def entry(self) -> str:
        """The module whose input is the stream."""
        return self.norm or self.modules[0]

    @property
    def closing_norm(self) -> str | None:
        return self.output_norm or self.sum_norm


@dataclass(frozen=True)
class Tower:
    """A stack of equal blocks. Its dimensions start with its `scope`, which its branches leave out.

    A tower with no scope is the model's main one: its only tower, or the language model of one that sees.
    """

    name: str
    blocks: str  # path of the ModuleList
    depth: str  # config field with the number of blocks
    weights: Mapping[str, str]  # name inside a block -> shape
    branches: tuple[Branch, ...] = ()
    per_layer: tuple[str, ...] = ()  # config lists with one entry for each block, where the config has them
    norm: str | None = None  # after the last block
    readers: tuple[str, ...] = ()  # the linear layers from there to the logits, each feeding the next
    scope: str = ""
    follows: tuple[str, ...] = ()  # the towers on whose output it depends, however indirectly
    pool: str | None = None  # a module after `norm` that attends to all tokens, and has an `mlp` as wide as the blocks'
    tokens: Callable[[Any], int] | None = None  # of one image, by the whole config. None for a tower that reads text
    root: str = ""  # in a chat model that sees: the module that is called to run it
    output: str = ""  # and for its vision tower, the module whose output the aligner reads

    @property
    def config(self) -> str:
        """What the names of its config fields start with."""
        return self.depth.removesuffix(self.depth.rpartition(".")[2])

    @property
    def resizable(self) -> bool:
        """A block's attention can be given any size, whatever the config allows."""
        return any(branch.resize for branch in self.branches)

    def prefix(self, block: int) -> str:
        return f"{self.blocks}.{block}."

    def branch(self, name: str) -> Branch:
        return next(branch for branch in self.branches if branch.name == name)


@dataclass(frozen=True)
class Rule:
    """What a shape must satisfy. A runtime's rule binds only where the original satisfies it too."""

    holds: Callable[[Shape, Any], bool]  # of the shape and the original's config
    reason: str
    runtime: str | None = None  # None: the family's own config or code


@dataclass(frozen=True)
class Bridge:
    """Two linear layers outside the towers, with as many neurons between them as the main tower has channels."""

    dim: str  # those neurons
    first: str
    second: str
    reads: bool = False  # the first reads the main tower's output. Otherwise the second writes its input


@dataclass(frozen=True)
class Stages:
    """Of a convolutional network: lists of residual blocks, of which only the first may change the stream's size."""

    blocks: Callable[[Any], list[str]]  # the path of each list, by the model
    widths: Callable[[Any], list[int]]  # the same
    resize: Callable[[Any, list[int], list[int]], None]  # writes the depths and widths to a config


@dataclass(frozen=True)
class Family:
    """Everything that paredown knows about an architecture. Weights that a config leaves out may be listed."""

    task: str
    dims: Mapping[str, Dim]
    towers: tuple[Tower, ...]
    weights: Mapping[str, str]  # outside the towers
    rules: tuple[Rule, ...] = ()
    norm_offset: float = 0  # a norm's gain is its weight plus this
    fixed_pattern: bool = False  # llama.cpp infers each layer's kind of attention from its number
    kind: str | None = None  # the name of its class, where the task does not settle that
    narrows: bool = True  # the main tower's width can be cut
    bridges: tuple[Bridge, ...] = ()
    aligner: str = ""  # the module that turns an image's states into the language model's inputs
    frozen: str | None = None  # the module of an image tokenizer, which is never cut or trained
    # Checks a config, and gives a copy without the parts that the model never calls.
    live: Callable[[Any], Any] | None = None
    unused: str | None = None  # a regex for the tensors of such parts
    # Parts of a parameter's name, and what files have in their place. Only names with the first part are changed.
    stored: tuple[tuple[str, str], ...] = ()
    stages: Stages | None = None

    @property
    def opaque(self) -> bool:
        """An image classifier whose weights are not described. transformers loads and saves it whole."""
        return not self.towers

    def stored_name(self, name: str) -> str:
        for part, replacement in self.stored if self.stored and self.stored[0][0] in name else ():
            name = name.replace(part, replacement)
        return name

    def is_frozen(self, name: str) -> bool:
        return self.frozen is not None and name.startswith(f"{self.frozen}.")

    @property
    def rotates(self) -> bool:
        """The stream may change its basis if all gains are on the way out of it, where they fold into a matrix."""
        return not any(branch.closing_norm for tower in self.towers for branch in tower.branches)
