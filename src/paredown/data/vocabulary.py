"""Which tokens a smaller vocabulary keeps, and the tokenizer and configs that go with it."""

import copy
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, pairwise, product
from typing import Any

from jinja2 import Environment, TemplateError
from tokenizers import Tokenizer
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from paredown.errors import ParedownError

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_NAMES_IDS = re.compile(r"token_(ids?|index)$|suppress_tokens$|_words_ids$|^sequence_bias$")
_SETTINGS = (
    *("chat_template", "response_template", "chat_control_tokens", "sanitize_control_tokens", "extra_special_tokens"),
    *("padding_side", "truncation_side", "model_max_length", "model_input_names"),
    *("add_prefix_space", "split_special_tokens", "clean_up_tokenization_spaces"),
)


def choose_tokens(
    tokenizer: Any, counts: Mapping[int, int], size: int | None, required: Collection[int] = ()
) -> list[int]:
    """The ids to keep, ascending. Text that was made of these tokens alone is cut as before.

    kept = choose_tokens(tokenizer, Counter(ids), 32000, token_ids(model.config))
    """
    spec, ids = _read(tokenizer), tokenizer.get_vocab()
    model, tokens = spec["model"], {index: token for token, index in ids.items()}
    if unknown := sorted(set(required) - tokens.keys()):
        raise ParedownError(f"--vocab-size cannot keep the id {unknown[0]}: the config names it, but no token has it.")
    if size is not None and size > len(ids):
        raise ParedownError(f"--vocab-size {size} is more than the tokenizer has. Use at most {len(ids)}.")
    ranks = {tuple(pair): rank for rank, pair in enumerate(model.get("merges", ()))}
    common = _commonest(model, tokenizer)
    kept = dict.fromkeys(ids[token] for token in _alphabet(spec, common) if token in ids)
    kept |= dict.fromkeys([*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids])

    def keep(index: int) -> None:  # ancestors come first, so `kept` can be cut off anywhere
        if index in tokens and index not in kept:
            kept.update(dict.fromkeys(ids[token] for token in _lineage(tokens[index], ranks)))

    for index in chain(required, _framing(tokenizer)):
        keep(index)
    if size is not None and size < len(kept):
        raise ParedownError(
            f"--vocab-size {size} has no room for the special tokens, the alphabet and the chat template's words. "
            f"Use at least {len(kept)}."
        )
    for _, index in sorted((-count, index) for index, count in counts.items() if count > 0):
        keep(index)
    size = size or min(len(kept) + -len(kept) % 64, len(ids))
    for index in chain(map(ids.get, common), sorted(tokens)):
        if len(kept) >= size:
            break
        keep(index)
    return sorted(list(kept)[:size])


def trim_tokenizer(tokenizer: Any, kept: Sequence[int]) -> Any:
    """A new tokenizer, whose ids are positions in `kept`.

    trim_tokenizer(tokenizer, choose_tokens(tokenizer, counts, None)).save_pretrained(folder)
    """
    spec, new = _read(tokenizer), {old: index for index, old in enumerate(kept)}
    model = spec["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [model["vocab"][old] for old in kept if old < len(model["vocab"])]
        model["unk_id"] = new.get(model["unk_id"])
    else:
        model["vocab"] = {token: new[old] for token, old in model["vocab"].items() if old in new}
    if model["type"] == "BPE":
        model["merges"] = [[a, b] for a, b in model["merges"] if model["vocab"].keys() >= {a, b, a + b}]
    for token in spec["added_tokens"]:
        token["id"] = new[token["id"]]
    _renumber_processor(spec["post_processor"] or {}, new)
    spec["padding"] = spec["truncation"] = None  # left over from the last call

    # The plain class, since a model's own rebuilds the pipeline and may hard-code ids. Where AutoTokenizer forces
    # one all the same, a role that is saved as None stops it from adding its default token.
    roles = dict.fromkeys(tokenizer.SPECIAL_TOKENS_ATTRIBUTES) | tokenizer.special_tokens_map
    settings = {name: copy.deepcopy(value) for name in _SETTINGS if (value := getattr(tokenizer, name, None))}
    trimmed = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(spec)), **roles, **settings)
    expected = {token: new[old] for token, old in tokenizer.get_vocab().items() if old in new}
    assert trimmed.get_vocab() == expected, "added tokens must stay after the others"
    return trimmed


def token_ids(config: Any) -> set[int]:
    """Every token id that a model's config or a generation config names: `token_ids(model.config)`."""
    found: dict[int, int] = {}
    _rewrite(copy.deepcopy(config), lambda index: found.setdefault(index, index))
    return set(found)


def renumber(config: Any, kept: Sequence[int]) -> None:
    """Rewrite the ids that `token_ids` finds as positions in `kept`: `renumber(model.generation_config, kept)`."""
    _rewrite(config, kept.index)


def _read(tokenizer: Any) -> dict[str, Any]:
    """What its tokenizer.json would hold."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        reason = f"{type(tokenizer).__name__} has no tokenizer.json to rewrite"
    elif (model := (spec := json.loads(tokenizer.backend_tokenizer.to_str()))["model"])["type"] == "WordLevel":
        reason = "a WordLevel tokenizer has no smaller pieces with which to spell a dropped word"
    elif model["type"] == "BPE" and (model["continuing_subword_prefix"] or model["end_of_word_suffix"]):
        reason = "BPE that marks the middle or the end of a word is not supported"
    else:
        return spec
    raise ParedownError(f"The vocabulary cannot be trimmed: {reason}. Leave out --vocab-size.")


def _commonest(model: dict[str, Any], tokenizer: Any) -> list[str]:
    """The tokens that text can produce, in the tokenizer's own order of frequency."""
    if model["type"] == "BPE":
        return [a + b for a, b in model["merges"]]
    if model["type"] == "Unigram":
        return [token for token, _ in sorted(model["vocab"], key=lambda entry: -entry[1])]
    # BERT's list starts with a thousand placeholders such as [unused0], which are split before they are looked up.
    splitter, prefix = tokenizer.backend_tokenizer.pre_tokenizer, model["continuing_subword_prefix"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return [t for t in tokens if splitter is None or len(splitter.pre_tokenize_str(t.removeprefix(prefix))) < 2]


def _alphabet(spec: dict[str, Any], common: list[str]) -> list[str]:
    """The tokens that spell whatever could be spelt before. Some may not be in the vocabulary."""
    model = spec["model"]
    vocab, prefix = dict(model["vocab"]), model.get("continuing_subword_prefix") or ""
    has_bytes = model.get("byte_fallback") and "ByteFallback" in json.dumps(spec["decoder"])

    def in_bytes(letter: str) -> bool:
        # The bytes of ▁ would not decode to a space, and a model has never seen those of its ASCII letters.
        return has_bytes and letter != "▁" and not letter.isascii() and all(_BYTES[b] in vocab for b in letter.encode())

    def spelt(token: str) -> bool:
        rest = token.removeprefix(prefix)[1:]
        letters = [token.removesuffix(rest), *(prefix + letter for letter in rest)]
        return all(letter in vocab or in_bytes(letter) for letter in letters)

    needed = [t for t in vocab if 1 in (len(t), len(t.removeprefix(prefix))) and not in_bytes(t)]
    if model["type"] != "BPE":  # only BPE is sure to have each letter of each token
        needed += [token for token in common if not spelt(token)]
    if model["type"] == "Unigram":  # the lowest score sets the cost of an unknown letter
        needed += [common[-1], model["vocab"][model["unk_id"] or 0][0]]
    return [*needed, *_BYTES, model.get("unk_token")]


def _lineage(token: str, ranks: Mapping[tuple[str, ...], int]) -> list[str]:
    """The tokens that BPE passes through on its way to `token`, and then `token`.

    Several merges may spell it. No merge crosses the edge of a finished token, so any text takes the route that the
    token takes alone. One that merges do not reach is looked up whole (ignore_merges), and needs no other.
    """
    parts, passed, never = list(token), list(token), 1 << 62
    order = [ranks.get(pair, never) for pair in pairwise(parts)]
    while (rank := min(order, default=never)) < never:
        at = order.index(rank)
        parts[at] += parts.pop(at + 1)
        passed.append(parts[at])
        start = max(at - 1, 0)
        order[start : at + 2] = [ranks.get(pair, never) for pair in pairwise(parts[start : at + 2])]
    return passed if len(parts) == 1 else [token]


def _framing(tokenizer: Any) -> Iterator[int]:
    """The ids that the post-processor and the chat templates put around the user's words."""
    templates, texts = tokenizer.chat_template or {}, [""]
    chats = [("user",), ("user", "assistant", "user"), ("system", "user", "assistant")]
    for template in templates.values() if isinstance(templates, dict) else [templates]:
        for roles, answer_next in product(chats, (False, True)):
            chat = [{"role": role, "content": "a"} for role in roles]
            options = {"chat_template": template, "add_generation_prompt": answer_next, "tokenize": False}
            with suppress(TemplateError, TypeError):  # it may refuse a role, or need tools
                texts.append(tokenizer.apply_chat_template(chat, **options))
        with suppress(TemplateError):  # the branches that those chats do not take
            for _, kind, text in Environment().lex(template):
                if kind == "string":
                    texts.append(text[1:-1].encode("ascii", "backslashreplace").decode("unicode-escape"))
                elif kind == "data":
                    texts.append(text)
    return chain(*tokenizer(texts, verbose=False)["input_ids"], *tokenizer([""], [""])["input_ids"])


def _renumber_processor(processor: dict[str, Any], new: Mapping[int, int]) -> None:
    for step in processor.get("processors", ()):
        _renumber_processor(step, new)
    for token in processor.get("special_tokens", {}).values():
        token["ids"] = [new[old] for old in token["ids"]]
    for role in processor.keys() & {"cls", "sep"}:
        processor[role][1] = new[processor[role][1]]


def _rewrite(config: Any, change: Callable[[int], int]) -> None:
    """Lists and dicts are replaced, not changed: a model's two configs may share them."""

    def visit(value: Any, holds_ids: bool) -> Any:
        if isinstance(value, PreTrainedConfig):
            _rewrite(value, change)
        elif isinstance(value, dict) and holds_ids:  # sequence_bias, whose keys are ids
            return {visit(key, True): item for key, item in value.items()}
        elif isinstance(value, dict):
            return {key: visit(item, bool(_NAMES_IDS.search(str(key)))) for key, item in value.items()}
        elif holds_ids and isinstance(value, list | tuple):
            return type(value)(visit(item, True) for item in value)
        elif holds_ids and type(value) is int and value >= 0:  # -1 stands for none
            return change(value)
        return value

    vars(config).update(visit(vars(config), False))
