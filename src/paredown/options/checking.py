"""Checks each option's value, and how the options go together."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, Literal, TypeVar, get_args, get_origin

from paredown.errors import ParedownError
from paredown.options.declared import (
    GENERATOR_WEIGHTS,
    Count,
    DistillOptions,
    ExportOptions,
    FinetuneOptions,
    Folder,
    JobOptions,
    Number,
    Options,
    Pairs,
    PruneOptions,
    QuantizeOptions,
    Real,
    Share,
    Sizes,
    Sources,
    Switch,
    Temperature,
    flag,
    given,
)
from paredown.sizes import parse_bytes, parse_count, parse_lengths, parse_seconds, parse_share, parse_size

_MAY_BE_ZERO = {"seed", "own_tokens", "long_len", "lora", "save_every", "weight_decay", "anti_loop", "own_share"}
_MAY_BE_ZERO |= {"on_policy", "soft_weight", "hard_weight", "hidden_weight", "attention_weight", "ignore_label"}
_MAY_BE_ZERO |= {"shots", "replies", "draw_share", "vision_weight", *GENERATOR_WEIGHTS}
_UPOP_OPTIONS = ("shrink", "allocation", "ratio", "search_steps", "search_rate", "retrain")
_NOT_UPOP_OPTIONS = (
    *("num_hidden_layers", "intermediate_size", "hidden_size", "num_attention_heads", "num_key_value_heads"),
    *("keep_layers", "tower", "calibration_tokens", "trials", "prefer", "no_repair"),
)

T = TypeVar("T", bound=Options)


def build(kind: type[T], keywords: Mapping[str, Any]) -> T:
    """Options from keywords. None stands for an option that is left out."""
    known = {option.name: option.type for option in fields(kind)}
    keywords = {"for_" if key == "for" else key: value for key, value in keywords.items()}
    for key in keywords:
        if key not in known:
            nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
            raise ParedownError(f"There is no option {key!r}. The nearest is {nearest!r}.")
    chosen = {key: _checked(key, known[key], value) for key, value in keywords.items() if value is not None}
    if len(lengths := [flag(name) for name in ("tokens", "steps", "epochs") if name in chosen]) > 1:
        raise ParedownError(f"{' and '.join(lengths)} each set the length of training. Give one of them.")
    options = kind(**chosen)
    if isinstance(options, JobOptions | ExportOptions):
        _check_serving(options)
    if isinstance(options, PruneOptions):
        _check_method(options)
    if isinstance(options, FinetuneOptions) and options.ignore_label is not None and options.new_head != "segmenter":
        raise ParedownError("--ignore-label is for --new-head segmenter. A model that exists has it in its config.")
    if isinstance(options, DistillOptions):
        _check_losses_and_data(options)
    return options


def refuse(options: Options, names: Iterable[str], reason: str) -> None:
    """If any of these options is given."""
    if unfit := given(options, names):
        raise ParedownError(f"{flag(unfit[0])} {reason}. Leave it out.")


def settings(pairs: Iterable[str], option: str, example: str) -> dict[str, str]:
    parts = [pair.partition("=") for pair in pairs]
    if wrong := [key for key, _, value in parts if not value.strip()]:
        raise ParedownError(f"{option} {wrong[0]} has no value. Write it as {example}.")
    return {key.strip(): value.strip() for key, _, value in parts}


def _check_method(options: PruneOptions) -> None:
    upop = options.method == "upop"
    refuse(options, _NOT_UPOP_OPTIONS * upop, "does not go with --method upop")
    refuse(options, _UPOP_OPTIONS * (not upop), "needs --method upop")
    if options.sweep and (options.keep is None or options.vocab_size):
        raise ParedownError("--sweep tries other values of --keep. Give that too, and leave out --vocab-size.")


def _check_serving(options: JobOptions | ExportOptions) -> None:
    if isinstance(options, QuantizeOptions | ExportOptions) and options.to is None:
        choices = choices_of(type(options).__annotations__["to"])
        raise ParedownError(f"No format was given. Add --to, with one of {', '.join(choices)}.")
    exported = options.to if isinstance(options, ExportOptions) else options.export
    if options.gguf_type != "auto" and exported != "gguf":
        raise ParedownError("--gguf-type is for an export to gguf. Ask for one, or leave it out.")
    if options.public and not options.push_to_hub:
        raise ParedownError("--public is for --push-to-hub. Name a repository, or leave it out.")
    if isinstance(options, QuantizeOptions) and options.to != "w4a16":
        refuse(options, ("calibration_tokens", "no_repair"), f"is for --to w4a16, since {options.to} is not calibrated")
    if isinstance(options, PruneOptions) and (options.uneven or options.method == "upop"):
        for name in ["--quantize"] * bool(options.quantize) + ["--export gguf"] * (exported == "gguf"):
            raise ParedownError(f"{name} needs a stock shape, which an uneven one is not. Export to onnx or pt2.")
    if exported == "gguf" and getattr(options, "for_", "all") != "all":
        raise ParedownError("--export gguf needs a shape that llama.cpp loads. Leave out --for transformers.")
    if getattr(options, "sparsity", None) and getattr(options, "lora", None):
        raise ParedownError("--lora would fill in the zeros of --sparsity. Leave it out.")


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


def _checked(name: str, kind: Any, value: Any) -> Any:
    """The value in its plain form: counts as integers, times as seconds, paths as strings."""
    if kind is Sources:
        values = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
        return [as_path(name, source) for source in values]
    if kind in (Pairs, Sizes):
        values = [f"{key}={each}" for key, each in value.items()] if isinstance(value, Mapping) else value
        values = list(map(str, values if isinstance(values, list | tuple) else [values]))
        sizes = [size.strip() for each in values for size in each.split(",")] if kind is Sizes else []
        return [size for size in sizes if parse_size(size)] or values
    if name == "class_prompt":
        _require(isinstance(value, str) and "{}" in value, name, value, "a text with {} in the place of the class")
    if name == "image" and hasattr(value, "getbands"):  # Pillow's, from Python
        return value
    if name in ("caption_prompt", "column", "system"):
        _require(isinstance(value, str) and (name == "system" or bool(value.strip())), name, repr(value), "a text")
    if name in ("output", "classes", "questions", "feature_model", "image") or kind is Folder:
        return as_path(name, value)
    if name in ("device", "keep_layers"):
        return _listed(value)
    if name == "keep":
        parse_size(value)
    elif name == "max_memory":
        parse_bytes(value, flag(name))
    elif name == "vocab_size":
        return value if value == "auto" else parse_count(value, flag(name))
    elif kind is bool:
        _require(isinstance(value, bool), name, value, "true or false")
    elif name == "sparsity":
        pattern = re.fullmatch(r"([1-7]):([248])", str(value).strip())
        share = int(pattern[1]) / int(pattern[2]) if pattern else parse_share(value, "--sparsity")
        _require(0 < share < 1, name, value, "a share between 0 and 100%, or a pattern such as 2:4")
        return pattern[0] if pattern else share
    elif name == "push_to_hub":
        _require(isinstance(value, str) and bool(re.fullmatch(r"([\w.-]+/)?[\w.-]+", value)), name, value, "owner/name")
    elif name == "needle":
        text = ("auto" if value else "off") if isinstance(value, bool) else _listed(value)
        return text if text in ("auto", "off") else ",".join(map(str, parse_lengths(text)))
    elif name in ("max_time", "soak"):
        return parse_seconds(value, flag(name))
    elif kind is Count:
        return 0 if name in _MAY_BE_ZERO and value in (0, "0") else parse_count(value, flag(name))
    elif kind is Share:
        share = parse_share(value, flag(name))
        _require(share > 0 or name in _MAY_BE_ZERO, name, value, "above 0")
        return share
    elif kind is Switch and isinstance(value, bool):  # which is how YAML reads on and off
        return "on" if value else "off"
    elif choices := choices_of(kind):
        _require(value in choices, name, value, f"one of {', '.join(choices)}")
    elif name == "jsd_beta":
        hint = "between 0 and 1; at either end the loss is zero, so use --loss forward_kl or reverse_kl there"
        _require(isinstance(value, float) and 0 < value < 1, name, value, hint)
    elif kind in (int, Number):
        least = 8 if name == "seq_len" else int(name not in _MAY_BE_ZERO)
        _require(
            type(value) is not bool and isinstance(value, int) and least <= value < 2**63,
            name,
            value,
            f"a whole number, {least} or more",
        )
    elif kind in (float, Real, Temperature):
        may_be_zero = name in _MAY_BE_ZERO or kind is Temperature
        valid = (
            type(value) is not bool
            and isinstance(value, int | float)
            and (0 < value < 1e9 or (may_be_zero and value == 0))
        )
        _require(valid, name, value, "a number, 0 or more" if may_be_zero else "a number above 0")
    return value


def choices_of(kind: Any) -> tuple[str, ...]:
    return next((get_args(part) for part in (kind, *get_args(kind)) if get_origin(part) is Literal), ())


def _listed(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)


def as_path(name: str, value: Any) -> str:
    _require(
        isinstance(value, str | os.PathLike) and value != "" and "\0" not in str(value),
        name,
        repr(value)[:60],
        "a path or a name",
    )
    return os.fspath(value)


def _require(holds: bool, name: str, value: Any, expected: str) -> None:
    if not holds:
        raise ParedownError(f"{flag(name)} {value} is not valid. It must be {expected}.")
