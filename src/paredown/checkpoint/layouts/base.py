"""What a layout consists of, and the steps that all layouts share."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, processors
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedTokenizerFast

from paredown.errors import ParedownError, quoted

NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


class Origin(NamedTuple):
    name: str  # of the published tensor
    take: Callable[[Tensor], Tensor]  # gets the native tensor out of it


@dataclass(frozen=True)
class Layout:
    """How to read one published format.

    config = layout.config(json.loads((folder / "config.json").read_bytes()))
    name, take = layout.origin("model.layers.0.self_attn.k_proj.weight", config)
    keys = take(tensors[name])
    """

    config: Callable[[dict], PretrainedConfig]  # the published config.json -> the native config
    origin: Callable[[str, PretrainedConfig], Origin]  # a native parameter's name, the native config -> where it is
    ignored: str  # a regex for the published tensors that are not parameters
    tokenizer: Callable[[Path], Any]  # the published folder -> a stock tokenizer
    processor: Callable[[Path], Any] | None = None  # the same for a model that sees


def native_config(kind: Any, published: dict, renamed: Mapping[str, str], **settings: Any) -> PretrainedConfig:
    """A config of the class `kind`. `renamed` has the published key of each setting that carries over as it is."""
    if published.get("quantization_config") or published.get("quantization_bit"):
        raise ParedownError("This model is already quantized. Start from the model that it was made from.")
    if missing := [key for key in renamed.values() if key not in published]:
        raise ParedownError(f"The config.json has no {missing[0]}. Use the one that was published with the weights.")
    settings |= {native: published[key] for native, key in renamed.items()}
    settings |= {key: published[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in published}
    try:
        return kind(dtype=published.get("dtype") or published.get("torch_dtype"), **settings)
    except Exception as error:  # config validation raises classes of its own
        raise ParedownError(f"The config.json is not valid: {quoted(error.__cause__ or error)}.") from error


def locate(name: str, modules: Mapping[str, str], config: PretrainedConfig, grouped: bool) -> Origin:
    """`modules` has the published name of each native module, with {} for the number of a layer.

    Queries, keys and values share a tensor. If `grouped`, each key-value head has a [q; k; v] block of its own.
    """
    module, _, kind = name.rpartition(".")
    published = modules[re.sub(r"\d+", "{}", module)].format(*re.findall(r"\d+", module)) + f".{kind}"
    if not (part := re.search(r"\.([qkv])_proj$", module)):
        return Origin(published, lambda tensor: tensor)
    blocks = config.num_key_value_heads if grouped else 1
    queries, keys = (config.head_dim * n // blocks for n in (config.num_attention_heads, config.num_key_value_heads))

    def take(fused: Tensor) -> Tensor:
        if len(fused) != (rows := blocks * (queries + 2 * keys)):
            raise ParedownError(
                f"{published} has {len(fused)} rows, but the heads in config.json need {rows}. "
                "Use the config that was published with the weights."
            )
        parts = fused.unflatten(0, (blocks, -1)).split([queries, keys, keys], dim=1)
        return parts["qkv".index(part[1])].flatten(0, 1).clone()  # a view would keep the whole tensor in memory

    return Origin(published, take)


def read_tokenizer_files(folder: Path) -> tuple[bytes, dict[str, Any], dict[int, AddedToken]]:
    """The contents of tokenizer.model, the tokenizer's settings, and its added tokens by id."""
    try:
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        if (template := folder / "chat_template.jinja").is_file():
            settings["chat_template"] = template.read_text(encoding="utf-8")
        added = {int(index): AddedToken(**token) for index, token in settings.get("added_tokens_decoder", {}).items()}
        return (folder / "tokenizer.model").read_bytes(), settings, added
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ParedownError(
            f"The model's tokenizer cannot be read: {quoted(error)}. "
            "It needs the published tokenizer.model and tokenizer_config.json."
        ) from error


def find_merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece and tiktoken join the two neighbours that make the lowest-ranked token, however they divide it."""
    merges = []
    for token in sorted(ranks, key=ranks.__getitem__):
        cuts = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        merges += [(left, right) for left, right in cuts if left in ranks and right in ranks]
    return merges


def stock_tokenizer(
    backend: Tokenizer,
    settings: dict[str, Any],
    added: Mapping[int, AddedToken],
    start: Sequence[str],
    end: Sequence[str] = (),
) -> Any:
    """`backend` with the `added` tokens at their ids. It puts the tokens `start` and `end` around a text."""
    backend.add_tokens([added[index] for index in sorted(added)])
    for index, token in sorted(added.items()):
        if backend.token_to_id(token.content) != index:
            raise ParedownError(
                f"tokenizer_config.json gives {token.content} the id {index}, which does not fit tokenizer.model. "
                "Use both files of the same model."
            )
    named = {key: spelling(settings[key]) for key in NAMED_TOKENS if settings.get(key)}
    others = [spelling(token) for token in settings.get("additional_special_tokens") or ()]
    for text in (*start, *end, *named.values(), *others):
        if backend.token_to_id(text) is None:  # transformers would give it an id that the model never saw
            raise ParedownError(f"tokenizer_config.json gives {text} no id. Use the file published with the weights.")
    backend.post_processor = processors.TemplateProcessing(
        single=[*start, "$A", *end],
        pair=[*start, "$A", "$B", *end],
        special_tokens=[(text, backend.token_to_id(text)) for text in (*start, *end)],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        extra_special_tokens=others,
        clean_up_tokenization_spaces=False,
        add_prefix_space=False,  # llama.cpp adds a space unless this is written down
        model_input_names=["input_ids", "attention_mask"],
        padding_side=settings.get("padding_side", "left"),
        **named,
        **{key: settings[key] for key in ("chat_template", "model_max_length") if key in settings},
    )


def spelling(token: str | dict[str, Any]) -> str:
    """tokenizer_config.json holds a token as its text, or as a record."""
    return token if isinstance(token, str) else token["content"]
