"""A trimmed tokenizer cuts the data as before, spells any other text, and survives a stock reload."""

import itertools
import json
import random
import string
from collections import Counter
from functools import cache

import pytest
import toys
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoTokenizer,
    BertTokenizer,
    ByT5Tokenizer,
    Gemma3Config,
    GemmaTokenizer,
    GenerationConfig,
    GPT2Tokenizer,
    LlamaConfig,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
)

from paredown.data.vocabulary import choose_tokens, renumber, token_ids, trim_tokenizer
from paredown.errors import ParedownError

DATA = " ".join(toys.sentences(8, seed=3))
UNSEEN = "Zebras quietly  jump,\tnaïve 你好，世界 🦊👍🏽\nthe end"  # noqa: RUF001
CHAT = [{"role": role, "content": "The cat"} for role in ("system", "user", "assistant", "user")]
WORDS = ["".join(random.Random(seed).choices(string.ascii_lowercase, k=5)) for seed in range(300)]
CORPUS = [*toys.sentences(300), *WORDS, *["system user assistant naïve 你好"] * 3]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def train(model, splitter, trainer, **options):
    backend = Tokenizer(model)
    backend.pre_tokenizer = splitter
    backend.train_from_iterator(CORPUS, trainer(vocab_size=900, show_progress=False, **options))
    return json.loads(backend.to_str())["model"]


def number(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def wrap(model, **options):
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(model), **options)


def byte_level(kind):
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model = train(models.BPE(), splitter, trainers.BpeTrainer, initial_alphabet=splitter.alphabet())
    return kind(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))


def sentencepiece(kind):
    """As converted from a .model file: every way to split a token is a merge. Like Gemma's, it lacks a byte."""
    model = train(models.BPE(), pre_tokenizers.Metaspace(), trainers.BpeTrainer, initial_alphabet=["\t"])
    vocab = number(["<unk>", *(byte for byte in BYTES if byte != "<0x09>"), *model["vocab"]])
    merges = [(t[:at], t[at:]) for t in vocab for at in range(len(t), 0, -1) if t[:at] in vocab and t[at:] in vocab]
    return kind(vocab=vocab, merges=merges, add_bos_token=True)


def wordpiece():
    model = train(models.WordPiece(), pre_tokenizers.BertPreTokenizer(), trainers.WordPieceTrainer)
    unused = [f"[unused{index}]" for index in range(50)]
    return BertTokenizer(vocab=number([*unused, "[UNK]", "[CLS]", "[SEP]", *model["vocab"]]), do_lower_case=False)


def unigram(byte_fallback):
    pieces = list(map(tuple, train(models.Unigram(), pre_tokenizers.Metaspace(), trainers.UnigramTrainer)["vocab"]))
    extra = [(token, 0.0) for token in ["<unk>", *BYTES * byte_fallback]]
    tokenizer = wrap(models.Unigram(pieces + extra, len(pieces), byte_fallback), unk_token="<unk>")
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.backend_tokenizer.decoder = sentencepiece(LlamaTokenizer).backend_tokenizer.decoder
    return tokenizer


KINDS = {
    "gpt2": lambda: byte_level(GPT2Tokenizer),
    "qwen": lambda: byte_level(Qwen2Tokenizer),
    "llama": lambda: sentencepiece(LlamaTokenizer),
    "gemma": lambda: sentencepiece(GemmaTokenizer),
    "bert": wordpiece,
    "unigram": lambda: unigram(False),
    "unigram with bytes": lambda: unigram(True),
}


@cache
def make(kind):
    tokenizer = KINDS[kind]()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|start|>", "<|end|>"]})
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template, tokenizer.padding_side, tokenizer.model_max_length = toys.TEMPLATE, "left", 777
    return tokenizer


def trim(tokenizer, text=DATA, size=None):
    kept = choose_tokens(tokenizer, Counter(tokenizer.encode(text)), size)
    return kept, trim_tokenizer(tokenizer, kept)


def smallest(tokenizer):
    with pytest.raises(ParedownError, match=r"--vocab-size 0 .* at least \d+") as error:
        choose_tokens(tokenizer, {}, 0)
    return int(str(error.value).split()[-1].rstrip("."))


@pytest.mark.parametrize("kind", KINDS)
def test_the_data_is_cut_as_before(kind):
    source = make(kind)
    before = source.backend_tokenizer.to_str()
    kept, trimmed = trim(source)
    assert len(trimmed) == len(kept) < len(source)
    assert len(kept) % 64 == 0
    assert kept == sorted(set(kept))
    assert [kept[index] for index in trimmed.encode(DATA + "<think>")] == source.encode(DATA + "<think>")
    assert source.backend_tokenizer.to_str() == before


@pytest.mark.parametrize("kind", KINDS)
def test_the_smallest_vocabulary_still_spells_any_text(kind):
    source = make(kind)
    kept, trimmed = trim(source, size=smallest(source))
    for text in (UNSEEN, " ".join(WORDS)):
        assert trimmed.decode(trimmed.encode(text)) == source.decode(source.encode(text))
    if kind not in ("bert", "unigram"):
        assert trimmed.decode(trimmed.encode(UNSEEN, add_special_tokens=False)) == UNSEEN
    chat = [message | {"content": "a"} for message in CHAT]
    old, new = (t.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for t in (source, trimmed))
    assert [kept[index] for index in new] == old


@pytest.mark.parametrize("kind", KINDS)
def test_at_any_size_text_of_kept_tokens_is_cut_as_before(kind):
    source = make(kind)
    texts = [*WORDS, *toys.sentences(30)]
    for size in [*range(smallest(source), len(source), 97), len(source)]:
        kept, trimmed = trim(source, " ".join(WORDS[:40]), size)
        assert len(kept) == len(trimmed) == size
        for old, new in zip(source(texts)["input_ids"], trimmed(texts)["input_ids"], strict=True):
            assert ([kept[index] for index in new] == old) == set(old).issubset(kept)


@pytest.mark.parametrize("ignore_merges", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_merges_in_any_order(seed, ignore_merges):
    words = ["".join(letters) for length in range(1, 7) for letters in itertools.product("ab", repeat=length)]
    vocab = number(word for word in words if len(word) < 6)
    merges = [(word[:at], word[at:]) for word in vocab for at in range(1, len(word))]
    source = wrap(models.BPE(vocab, random.Random(seed).sample(merges, 120), ignore_merges=ignore_merges))
    for word in words[::5]:
        kept, trimmed = trim(source, word, size=7)
        assert [kept[index] for index in trimmed.encode(word)] == source.encode(word)


def test_required_tokens_come_first_then_frequent_ones_then_early_merges():
    merges = [("a", "a"), ("b", "c"), ("a", "b"), ("ab", "c"), ("a", "bc"), ("c", "c")]
    source = wrap(models.BPE(number(["a", "b", "c", "ab", "bc", "abc", "cc", "aa"]), merges))

    def chosen(size, required=()):
        return source.convert_ids_to_tokens(choose_tokens(source, {5: 9, 6: 2, 3: 0, 99: 50}, size, required))[3:]

    assert chosen(5) == ["bc", "abc"]
    assert chosen(6) == ["bc", "abc", "cc"]
    assert chosen(7) == ["bc", "abc", "cc", "aa"]
    assert chosen(4, required=[3]) == ["ab"]
    assert len(chosen(None)) == 5


def test_placeholders_do_not_fill_the_room():
    _, trimmed = trim(make("bert"), size=400)
    assert "[unused0]" not in trimmed.get_vocab()


def test_a_token_stays_if_its_letters_cannot_spell_it():
    source = wrap(models.WordPiece(number(["[UNK]", "a", "##a", "aa", "aé"]), unk_token="[UNK]"))
    assert choose_tokens(source, {}, 4) == [0, 1, 2, 4]


def test_the_words_of_every_template_and_branch_stay():
    source = byte_level(GPT2Tokenizer)
    source.chat_template = {
        "default": "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}{{ messages[0].role }}",
        "tool_use": "{% for tool in tools %} meadow{{ '\\n forest' }}{% endfor %}",
    }
    _, trimmed = trim(source, size=smallest(source))
    assert trimmed.tokenize("user meadow forest") == source.tokenize("user meadow forest")
    assert trimmed.chat_template == source.chat_template


@pytest.mark.parametrize(
    ("kind", "model_type"),
    [
        *itertools.product(["gpt2"], ["gpt2", "llama", "mistral", "glm", "glm4"]),
        *itertools.product(["qwen"], ["qwen2", "qwen3"]),
        *itertools.product(["llama"], ["llama", "mistral", "phi3"]),
        *itertools.product(["gemma"], ["gemma2", "gemma3_text"]),
        *itertools.product(["bert", "unigram"], ["bert", "distilbert"]),
    ],
)
def test_a_stock_reload_gives_the_same_ids(kind, model_type, tmp_path):
    source = make(kind)
    kept, trimmed = trim(source)
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    trimmed.save_pretrained(tmp_path)
    reloaded = AutoTokenizer.from_pretrained(tmp_path)
    assert reloaded.get_vocab() == trimmed.get_vocab()
    assert reloaded(UNSEEN, DATA) == trimmed(UNSEEN, DATA)
    assert reloaded.apply_chat_template(CHAT) == trimmed.apply_chat_template(CHAT)
    pair = reloaded(DATA, DATA)
    assert {**pair, "input_ids": [kept[index] for index in pair["input_ids"]]} == dict(source(DATA, DATA))
    for name in ("special_tokens_map", "all_special_tokens", "chat_template", "padding_side", "model_max_length"):
        assert getattr(reloaded, name) == getattr(source, name)


def test_a_forced_class_adds_no_tokens_of_its_own(tokenizer, tmp_path):
    _, trimmed = trim(tokenizer, size=300)
    AutoConfig.for_model("qwen2").save_pretrained(tmp_path)
    trimmed.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).get_vocab() == trimmed.get_vocab()


def test_the_post_processor_and_the_padding_follow():
    source = wrap(models.BPE(number(["a", "b", "ab", "<s>", "</s>", "<pad>"]), [("a", "b")]), pad_token="<pad>")
    source.backend_tokenizer.post_processor = processors.Sequence([processors.BertProcessing(("</s>", 4), ("<s>", 3))])
    kept = choose_tokens(source, {}, 5)
    source(["a", "aa"], padding=True)
    assert trim_tokenizer(source, kept)(["a", "ab"], padding=True)["input_ids"] == [[2, 0, 3, 4], [2, 0, 1, 3]]


def test_impossible_requests_are_refused(tokenizer):
    with pytest.raises(ParedownError, match=f"--vocab-size 999 .* at most {len(tokenizer)}"):
        choose_tokens(tokenizer, {}, 999)
    with pytest.raises(ParedownError, match=f"at least {smallest(tokenizer)}"):
        choose_tokens(tokenizer, {}, smallest(tokenizer) - 1)
    with pytest.raises(ParedownError, match="id 5000"):
        choose_tokens(tokenizer, {}, None, [5000])


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: wrap(models.WordLevel({"a": 0}, unk_token="a")), "WordLevel"),
        (lambda: wrap(models.BPE({"a</w>": 0}, [], end_of_word_suffix="</w>")), "end of a word"),
        (ByT5Tokenizer, "no tokenizer.json"),
    ],
)
def test_other_tokenizers_are_refused(build, reason):
    with pytest.raises(ParedownError, match=reason):
        choose_tokens(build(), {}, None)
    with pytest.raises(ParedownError, match=reason):
        trim_tokenizer(build(), [0])


def test_both_configs_are_renumbered_once():
    kept, ends = [0, 10, 20, 30, 40, 50, 60, 70], [20, 30]
    config = LlamaConfig(bos_token_id=10, eos_token_id=ends, pad_token_id=-1)
    generation = GenerationConfig(
        eos_token_id=ends,
        suppress_tokens=[40],
        bad_words_ids=[[50, 0]],
        sequence_bias=[[[60], -2.0]],
        generation_kwargs={"boi_token_id": 70},
        max_new_tokens=10,
    )
    assert token_ids(config) == {10, 20, 30}
    assert token_ids(generation) == set(kept) - {10}
    renumber(config, kept)
    renumber(generation, kept)
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (1, [2, 3], -1)
    assert (generation.eos_token_id, generation.suppress_tokens, generation.bad_words_ids) == ([2, 3], [4], [[5, 0]])
    assert (generation.sequence_bias, generation.generation_kwargs) == ([[[6], -2.0]], {"boi_token_id": 7})
    assert generation.max_new_tokens == 10


def test_nested_configs_are_renumbered():
    config = Gemma3Config(text_config={"eos_token_id": 106}, image_token_index=900)
    kept = sorted(token_ids(config))
    renumber(config, kept)
    assert (kept[config.text_config.eos_token_id], kept[config.image_token_id]) == (106, 900)
    assert token_ids(config) == set(range(len(kept)))
