"""Every command's options, once: these classes yield both the flags and the keyword arguments."""

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from tyro.conf import UseAppendAction, arg

from paredown.errors import ParedownError
from paredown.sizes import parse_bytes, parse_count, parse_seconds, parse_share, parse_size

Sources = Annotated[list[str], UseAppendAction, arg(metavar="PATH|NAME")]
Count = Annotated[int | str | None, arg(metavar="COUNT")]
Number = Annotated[int | None, arg(metavar="INT")]
Share = Annotated[float | str | None, arg(metavar="SHARE")]
Folder = Annotated[str | None, arg(metavar="DIR")]
Switch = Literal["auto", "on", "off"]
_MAY_BE_ZERO = {"seed", "own_tokens", "long_len", "lora", "save_every", "weight_decay", "anti_loop", "own_share"}
_MAY_BE_ZERO |= {"on_policy", "soft_weight", "hard_weight", "hidden_weight", "attention_weight"}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Made through `build`, which checks each value and brings it into its plain form."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    device: Annotated[str | None, arg(metavar="DEVICE")] = None
    """cpu, cuda, cuda:1 or mps. None: the GPU if there is one."""
    dtype: Literal["bfloat16", "float32"] | None = None
    """Precision of matrix products. None: bfloat16 where the hardware has it."""
    seed: int = 0
    """Seed of every random choice."""


@dataclass(frozen=True, kw_only=True)
class DataOptions(RunOptions):
    output: Annotated[str | None, arg(aliases=["-o"], metavar="DIR")] = None
    """The folder to write."""
    overwrite: bool = False
    """Replace the output folder, if paredown wrote it."""
    data: Sources = field(default_factory=list)
    """A file, a folder or a hub data set (owner/name[:config[:split]]). Without it, the model writes its own."""
    column: Annotated[str | None, arg(metavar="NAME")] = None
    """The column that holds the text or chat, where that is not clear."""
    seq_len: Number = None
    """Tokens in a sample. None: 512, or the model's context if that is shorter."""
    eval_tokens: Count = None
    """Tokens measured from each held-out source."""
    quiet: bool = False
    """Show no plan and no progress."""

    @property
    def sources(self) -> list[str]:
        return [source for name in ("data", "eval_data", "prompts") for source in getattr(self, name, ())]


@dataclass(frozen=True, kw_only=True)
class JobOptions(DataOptions):
    eval_data: Sources = field(default_factory=list)
    """Held-out data for the report. Without it, a part of the data is set aside before any use."""
    own_tokens: Count = None
    """Tokens that the model writes itself to mix with the data; 0 uses the data alone."""
    max_memory: Annotated[str | None, arg(metavar="BYTES")] = None
    """Plan for this much of the device's memory: 16GB. None: all that it has."""

    @property
    def asks_to_write(self) -> bool:
        return any(getattr(self, name, None) for name in ("own_tokens", "own_share", "prompts"))

    @property
    def data_alone(self) -> bool:
        return 0 in (self.own_tokens, getattr(self, "own_share", None))


@dataclass(frozen=True, kw_only=True)
class ShapeOptions(Options):
    keep: Annotated[str | float | None, arg(metavar="SIZE")] = None
    """What remains of all parameters, embeddings included: 75%, 0.75, 100M, 4.5B or 8GB."""
    num_hidden_layers: Number = None
    """Keep exactly this many layers."""
    intermediate_size: Number = None
    """Keep exactly this many neurons in each MLP."""
    hidden_size: Number = None
    """Keep exactly this width of the residual stream."""
    num_attention_heads: Number = None
    """Keep exactly this many query heads in each layer."""
    num_key_value_heads: Number = None
    """Keep exactly this many key-value heads in each layer."""
    vocab_size: Annotated[int | str | None, arg(metavar="COUNT|auto")] = None
    """Trim the vocabulary to this many tokens, or with auto to those that --data needs. None: it stays whole."""
    keep_layers: Annotated[str | None, arg(metavar="LIST")] = None
    """Keep exactly these layers, counted from 0: 0-4,19-23."""
    for_: Annotated[Literal["all", "transformers"], arg(name="for")] = "all"
    """all: the shape also loads in vLLM and llama.cpp, where the original does. transformers lifts those limits."""
    uneven: bool = False
    """Give each layer its own number of neurons and heads. Only paredown.load can load the result."""

    @property
    def asks_for_shape(self) -> bool:
        return any(option.default is None and getattr(self, option.name) is not None for option in fields(ShapeOptions))


@dataclass(frozen=True, kw_only=True)
class InspectOptions(ShapeOptions):
    context: Count = None
    """Tokens of context, for the FLOPs and the KV cache. None: 4096, or the model's context if that is shorter."""


@dataclass(frozen=True, kw_only=True)
class PruneOptions(JobOptions, ShapeOptions):
    effort: Literal["normal", "fast"] = "normal"
    """fast takes a tenth of the time: few tokens, no trials of shapes and no gradient steps."""
    calibration_tokens: Count = None
    """Tokens from which shapes are chosen and weights repaired. None: by --effort."""
    trials: Switch = "auto"
    """Try the best few shapes on some tokens. auto: with 20 tokens for each neuron, and no time limit under 5m."""
    prefer: Literal["quality", "speed"] = "quality"
    """speed: the shape that decodes fastest on this device, of those with at most twice the least damage."""
    method: Literal["obs", "magnitude", "gradient", "activation"] = "obs"
    """What scores the units. obs is the error that is left after repair; the others are for comparison."""
    no_repair: bool = False
    """Only cut, and refit nothing. For comparison."""

    @property
    def repair(self) -> bool:
        return not self.no_repair


@dataclass(frozen=True, kw_only=True)
class TrainOptions(JobOptions):
    tokens: Count = None
    """Train on this many tokens: 500k, 2M."""
    steps: Number = None
    """Train for this many steps."""
    epochs: Annotated[float | None, arg(metavar="FLOAT")] = None
    """Train for this many passes over the data."""
    max_time: Annotated[str | float | None, arg(metavar="TIME")] = None
    """Fit all stages into this time: 90s, 10m, 2h. With no other bound: 8m, and more for large models."""
    batch_tokens: Count = None
    """Tokens in one step."""
    learning_rate: Annotated[float | None, arg(metavar="FLOAT")] = None
    """Peak learning rate. None: in proportion to the size of the weights."""
    warmup_steps: Number = None
    """Steps over which the rate rises. None: a fiftieth of them, and at least 4."""
    weight_decay: float = 0.0
    """AdamW's decay, of matrices only."""
    max_grad_norm: float = 1.0
    """Gradients are clipped to this norm."""
    easiest: Share = None
    """Train on only this share of the data, the samples that are easiest to predict: 30%."""
    long_len: Number = None
    """Tokens in the few long samples that keep a long context alive; 0 gives none. None: by the model and device."""
    train_embeddings: Switch = "auto"
    """Train the embeddings and the output head too. auto: for a student with random weights, or 50M tokens or more."""
    lora: Number = None
    """Train adapters of this rank, and merge them on saving; 0 trains all weights. None: only if memory is short."""
    activation_checkpointing: Switch = "auto"
    """Compute each block again in the backward pass. auto: only if memory is short."""
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """Under torchrun, ddp gives each process all weights, and fsdp a part. auto: fsdp only if memory is short."""
    compile: bool = False
    """Compile the blocks with torch.compile. It takes a minute or so, and on a CPU needs a C++ compiler."""
    save_every: Number = None
    """Steps between checkpoints; 0 writes none. None: every two minutes, or less often if writing is slow."""
    resume: bool = False
    """Go on with the unfinished run of the same command, if DIR.work holds one."""
    tensorboard: Folder = None
    """Write the curves of all losses to this folder."""


@dataclass(frozen=True, kw_only=True)
class DistillOptions(TrainOptions):
    loss: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl"
    """The divergence between the teacher's and the student's predictions."""
    temperature: float = 1.0
    """Softens both predictions."""
    jsd_beta: float = 0.5
    """The teacher's weight in the mixture of the jsd loss."""
    anti_loop: float = 1.0
    """How strongly to steer chat answers away from repeating and towards ending. 0 matches the teacher exactly."""
    soft_weight: float = 1.0
    """Weight of the divergence from the teacher's predictions."""
    hard_weight: float = 0.0
    """Weight of the cross-entropy with the data's own tokens or labels."""
    hidden_weight: float = 0.0
    """Weight of the loss on hidden states."""
    hidden_loss: Literal["mse", "cosine", "hint"] = "mse"
    """mse and cosine compare every block's output; hint is mse on the middle block alone (FitNets)."""
    attention_weight: float = 0.0
    """Weight of the divergence between attention maps."""
    prompts: Sources = field(default_factory=list)
    """Prompts for the teacher to answer: rows as in --data, or a text file with one a line."""
    own_share: Share = None
    """The share of training that is written by the teacher: 50%. None: a sixth, or more where data is short."""
    on_policy: Share = 0.0
    """The share of samples that the student finishes itself, for the teacher to correct: 25%."""
    cache: Folder = None
    """Keep the teacher's last hidden states in this folder, for later runs. None: in DIR.work, where that pays."""

    @property
    def matches_features(self) -> bool:
        return bool(self.hidden_weight or self.attention_weight)

    @property
    def can_cache(self) -> bool:
        return not self.matches_features and self.soft_weight > 0

    @property
    def needs_teacher(self) -> bool:
        """In training. Otherwise it only writes."""
        return bool(self.soft_weight or self.matches_features)


@dataclass(frozen=True, kw_only=True)
class CompressOptions(DistillOptions, PruneOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(RunOptions):
    max_new_tokens: int = 256
    """Stop after this many tokens."""
    temperature: Annotated[float | None, arg(metavar="FLOAT")] = None
    """Sample at this temperature. None or 0: always take the likeliest token."""
    system: Annotated[str | None, arg(metavar="TEXT")] = None
    """A system message."""
    raw: bool = False
    """Continue the prompt as plain text, without the chat template."""


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(Options):
    model: Annotated[str | None, arg(metavar="MODEL")] = None
    """Use this model in place of the recipe's."""
    data: Sources = field(default_factory=list)
    """Use this data in place of the recipe's."""
    output: Annotated[str | None, arg(aliases=["-o"], metavar="DIR")] = None
    """The folder to write, in place of the recipe's."""
    set: Annotated[Sources, arg(metavar="KEY=VALUE")] = field(default_factory=list)
    """Set an option in every step that has it: --set tokens=1M."""
    overwrite: bool = False
    """Replace the output folder, if paredown wrote it."""
    quiet: bool = False
    """Show no plan and no progress."""
    resume: bool = False
    """Go on with the unfinished run of the same recipe, if DIR.work holds one."""
    copy: bool = False
    """Only copy the recipe to the current folder, or to -o."""
    list: bool = False
    """Only list the bundled recipes."""


T = TypeVar("T", bound=Options)


def build(kind: type[T], keywords: Mapping[str, Any]) -> T:
    """Options from keywords. None stands for an option that is left out."""
    known = {option.name: option.type for option in fields(kind)}
    keywords = {"for_" if key == "for" else key: value for key, value in keywords.items()}
    for key in keywords:
        if key not in known:
            nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
            raise ParedownError(f"There is no option {key!r}. The nearest is {nearest!r}.")
    given = {key: _checked(key, known[key], value) for key, value in keywords.items() if value is not None}
    if len(lengths := [flag(name) for name in ("tokens", "steps", "epochs") if name in given]) > 1:
        raise ParedownError(f"{' and '.join(lengths)} each set the length of training. Give one of them.")
    options = kind(**given)
    if isinstance(options, DistillOptions):
        _check_losses_and_data(options)
    return options


def _check_losses_and_data(options: DistillOptions) -> None:
    if not (options.needs_teacher or options.hard_weight):
        raise ParedownError("--soft-weight 0 leaves no loss. Give --hard-weight or --hidden-weight as well.")
    if options.on_policy and not options.soft_weight:
        raise ParedownError("--on-policy needs the teacher's corrections. Leave out --soft-weight 0.")
    if options.cache and not options.can_cache:
        raise ParedownError("--cache holds last hidden states, which serve soft labels alone. Leave it out.")
    if options.data_alone and (options.asks_to_write or not options.data):
        zero = "--own-tokens 0" if options.own_tokens == 0 else "--own-share 0"
        raise ParedownError(f"{zero} leaves nothing to learn from but --data. Give that, and ask for no written text.")


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def _checked(name: str, kind: Any, value: Any) -> Any:
    """The value in its plain form: counts as integers, times as seconds, paths as strings."""
    if kind is Sources:
        values = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
        return [_path(name, source) for source in values]
    if name == "output" or kind is Folder:
        return _path(name, value)
    if name in ("device", "keep_layers"):
        return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)
    if name == "keep":
        parse_size(value)
    elif name == "max_memory":
        parse_bytes(value, flag(name))
    elif name == "vocab_size":
        return value if value == "auto" else parse_count(value, flag(name))
    elif kind is bool:
        _require(isinstance(value, bool), name, value, "true or false")
    elif name == "max_time":
        return parse_seconds(value, flag(name))
    elif kind is Count:
        return 0 if name in _MAY_BE_ZERO and value in (0, "0") else parse_count(value, flag(name))
    elif kind is Share:
        share = parse_share(value, flag(name))
        _require(share > 0 or name in _MAY_BE_ZERO, name, value, "above 0")
        return share
    elif kind is Switch and isinstance(value, bool):  # which is how YAML reads on and off
        return "on" if value else "off"
    elif choices := _choices(kind):
        _require(value in choices, name, value, f"one of {', '.join(choices)}")
    elif name == "jsd_beta":
        hint = "between 0 and 1; at either end the loss is zero, so use --loss forward_kl or reverse_kl there"
        _require(isinstance(value, float) and 0 < value < 1, name, value, hint)
    elif kind in (int, Number):
        least = 8 if name == "seq_len" else int(name not in _MAY_BE_ZERO)
        _require(isinstance(value, int) and least <= value < 2**63, name, value, f"a whole number, {least} or more")
    elif kind is float or name in ("temperature", "epochs", "learning_rate"):
        may_be_zero = name in _MAY_BE_ZERO or (name == "temperature" and kind is not float)  # generation's is optional
        valid = isinstance(value, int | float) and (0 < value < 1e9 or (may_be_zero and value == 0))
        _require(valid, name, value, "a number, 0 or more" if may_be_zero else "a number above 0")
    return value


def _choices(kind: Any) -> tuple[str, ...]:
    return next((get_args(part) for part in (kind, *get_args(kind)) if get_origin(part) is Literal), ())


def _path(name: str, value: Any) -> str:
    _require(isinstance(value, str | os.PathLike) and value != "", name, repr(value)[:60], "a path or a name")
    return os.fspath(value)


def _require(holds: bool, name: str, value: Any, expected: str) -> None:
    if not holds:
        raise ParedownError(f"{flag(name)} {value} is not valid. It must be {expected}.")
