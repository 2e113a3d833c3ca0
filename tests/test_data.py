import csv
import gzip
import itertools
import json
import random
import re

import pyarrow
import pyarrow.parquet
import pytest
import torch
import toys
from toys import CPU

from paredown import ParedownError
from paredown.data.corpus import divide
from paredown.data.decoding import complete, decode
from paredown.data.prompts import OPENINGS, QUESTIONS, languages, seeds
from paredown.data.reading import Reading, read
from paredown.data.samples import Encoder, count_tokens, take
from paredown.data.writing import write

TEXTS = ['One, "quoted".', "Zwei Bären\nin two lines", "三"]
CHAT = (("user", "Hi\n\nthere"), ("assistant", "Hello"))


def write_rows(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return path
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8-sig", newline="") as file:
        if path.suffix in (".csv", ".tsv"):
            writer = csv.DictWriter(file, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.write(json.dumps(rows) if path.suffix == ".json" else "\r\n\r\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.parquet", "my 数据.v2.jsonl.gz"])
def test_every_format_gives_the_same_documents(tmp_path, name):
    path = write_rows(tmp_path / name, [{"id": "x", "Text": text} for text in [*TEXTS, ""]])
    reading = read(str(path), None)
    assert reading.documents == TEXTS == read(str(tmp_path), None).documents
    assert reading.notes == [f"{name}: 1 empty rows were skipped."]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "User", "content": "Hi\n\nthere"}, {"role": "assistant", "content": "Hello"}]},
        {"conversations": [{"from": "human", "value": "Hi\n\nthere"}, {"from": "gpt", "value": "Hello"}]},
        {"instruction": "Hi", "input": "there", "output": "Hello"},
        {"prompt": "Hi\n\nthere", "completion": "Hello"},
    ],
)
def test_every_chat_layout_gives_the_same_chat(tmp_path, row):
    assert read(str(write_rows(tmp_path / "a.jsonl", [row])), None).documents == [CHAT]


@pytest.mark.parametrize(
    ("name", "separator"), [("a.csv", ";"), ("a.csv", "\t"), ("a.csv", ", "), ("a.csv", "|"), ("a.tsv", ",")]
)
def test_a_table_may_use_any_usual_separator(tmp_path, name, separator):
    (tmp_path / name).write_text(f'\ufeffid{separator}text\n\n1{separator}"a, b; c"\n', encoding="utf-8")
    assert read(str(tmp_path / name), None).documents == ["a, b; c"]


def test_half_an_emoji_does_not_stop_the_tokenizer(tmp_path, tokenizer):
    reading = read(str(write_rows(tmp_path / "a.jsonl", [{"text": "The cat \ud83d"}])), None)
    assert tokenizer.decode(Encoder(tokenizer, 64).encode(reading.documents)[0].ids) == "The cat ?"


def test_unclear_columns_are_listed_and_can_be_chosen(tmp_path):
    path = str(write_rows(tmp_path / "a.csv", [{"title": "a", "body": "b"}]))
    with pytest.raises(ParedownError, match=r"'title', 'body'.*--column"):
        read(path, None)
    assert read(path, "Body").documents == ["b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-8"),
        ("a.csv", b"A title\nid,text\n1,a,b\n", "line 3"),
        ("a.parquet", b"not parquet", "cannot be read"),
        ("a.pdf", b"%PDF", r"\.jsonl"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ParedownError, match=message):
        read(str(tmp_path / name), None)


def test_a_hub_data_set_is_streamed_only_as_far_as_needed(monkeypatch):
    pytest.importorskip("datasets")
    calls = []

    def load_dataset(*arguments, streaming):
        calls.append((*arguments, streaming))
        return {"train": itertools.repeat({"text": "x" * 1_000_000}), "validation": [{"text": "held out"}]}

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    assert "only the first" in read("owner/corpus:en:train", None, held_out=True).notes[-1]
    assert read("owner/corpus", None, held_out=True).documents == ["held out"]
    assert calls == [("owner/corpus", "en", True), ("owner/corpus", None, True)]


@pytest.mark.parametrize("template", [toys.TEMPLATE, None])
def test_only_answers_and_their_end_tokens_count_though_the_end_token_pads(template):
    tokenizer = toys.make_tokenizer(template=template)
    chats = [(("user", prompt), ("assistant", answer)) for prompt, answer in [("a b", "X"), ("a b c d e f g", "Y")]]
    batch = toys.TASK.batches(Encoder(tokenizer, 128).encode(chats), CPU)[0]
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    assert tokenizer.convert_ids_to_tokens(batch.labels) == ["Y", "<|end|>", "X", "<|end|>"]
    assert tokenizer.decode(batch.inputs["input_ids"][batch.scored]) == "\nY\nX"


def test_every_answer_of_a_long_chat_counts(tokenizer):
    chat = (("system", "s"), ("user", "X"), ("assistant", "X"), ("user", "Y"), ("assistant", "assistant"))
    batch = toys.TASK.batches(Encoder(tokenizer, 128).encode([chat]), CPU)[0]
    assert tokenizer.decode(batch.labels) == "X<|end|>assistant<|end|>"


def test_a_chat_whose_answer_is_cut_off_is_skipped_and_counted(tokenizer):
    encoder, long = Encoder(tokenizer, 48), (("user", "word " * 99), ("assistant", "a"))
    assert len(encoder.encode([long, CHAT, long])) == 1
    assert encoder.skipped == 1, "however often it is read"
    with pytest.raises(ParedownError, match="--seq-len 48"):
        divide([Reading("chats", [long], [])], [], encoder, 100, 100, seed=0)


def test_held_out_text_is_never_trained_on_whatever_the_seed(tokenizer):
    documents = toys.sentences(400) * 2
    corpora = [divide([Reading("a", documents, [])], [], Encoder(tokenizer, 64), 200, 200, seed) for seed in (0, 1)]
    for corpus in corpora:
        corpus.load(10**9)
        parts = [set(corpus.user), set(corpus.validation), set(corpus.held_out["a"])]
        assert all(parts)
        assert len(set.union(*parts)) == sum(map(len, parts))
    assert corpora[0].held_out == corpora[1].held_out
    assert corpora[0].user != corpora[1].user


def test_eval_data_that_is_the_training_data_is_refused(tokenizer, data):
    reading = read(str(data), None)
    with pytest.raises(ParedownError, match="also in --eval-data"):
        divide([reading], [reading], Encoder(tokenizer, 64), 200, 200, seed=0)


def test_eval_data_that_is_a_part_of_a_training_file_is_taken_out_of_it(tokenizer):
    lines = [f"{number}: {sentence}" for number, sentence in enumerate(toys.sentences(600))]
    train, test = (Reading("a", ["\n".join(part)], []) for part in (lines, lines[217:301]))
    corpus = divide([train], [test], Encoder(tokenizer, 4096), 200, 10**6, seed=0)
    corpus.load(10**9)
    seen = {line for s in (*corpus.user, *corpus.validation) for line in tokenizer.decode(s.ids).splitlines()}
    assert seen == set(lines[:217] + lines[301:])
    assert "also in --eval-data" in corpus.notes[0]


def test_long_samples_can_be_asked_for(tokenizer):
    corpus = divide([Reading("a", ["\n".join(toys.sentences(20_000))], [])], [], Encoder(tokenizer, 8192), 1, 1, seed=0)
    corpus.load(1)
    assert max(map(len, corpus.user)) == 8192


def test_every_sample_and_prompt_has_exactly_one_start_token():
    tokenizer = toys.make_sentencepiece()
    encoder = Encoder(tokenizer, 40)
    samples = encoder.encode([" ".join(toys.sentences(20)), CHAT])
    for ids in [*(sample.ids for sample in samples), encoder.prompt("The"), encoder.prompt(CHAT[:1])]:
        assert (ids[0], ids.count(tokenizer.bos_token_id)) == (tokenizer.bos_token_id, 1)
    assert max(map(len, samples)) == 40
    assert tokenizer.decode(toys.TASK.batches(samples[-1:], CPU)[0].labels).strip() == "Hello</s>"


def test_text_without_line_breaks_or_spaces_is_divided_without_loss(tokenizer):
    text = "".join(random.Random(0).choices("山川田中水火木金", k=3000))
    corpus = divide([Reading("a", [text], [])], [], Encoder(tokenizer, 4096), 10**6, 10**6, seed=0)
    corpus.load(10**9)
    pieces = [tokenizer.decode(s.ids) for s in (*corpus.user, *corpus.validation, *corpus.held_out["a"])]
    assert "".join(sorted(pieces, key=text.index)) == text


def test_a_sixth_of_training_is_the_models_own_text(tokenizer, data):
    corpus = divide([read(str(data), None)], [], Encoder(tokenizer, 64), 200, 200, seed=0)
    corpus.own = toys.random_samples([30] * 20)
    stream = take(filter(None, corpus.endless(0)), 100_000)
    assert count_tokens(s for s in stream if s in corpus.own) == pytest.approx(100_000 / 6, rel=0.01)


def test_batched_decoding_equals_transformers_one_prompt_at_a_time():
    model, ends = toys.make_llama(initializer_range=0.3), list(range(25))
    prompts = [sample.ids for sample in toys.random_samples([3, 9, 5, 14, 7, 2, 11, 6])]
    found = complete(decode(model, prompts, set(ends), limit=20))
    for prompt, answer in zip(prompts, found, strict=True):
        ids = torch.tensor([prompt])
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=20, eos_token_id=ends)
        assert answer == expected[0, len(prompt) :].tolist()
    assert len(set(map(len, found))) > 2, "rows must end at different steps"


def test_the_model_writes_chats_and_texts_repeatably(tokenizer):
    model, encoder = toys.make_llama(), Encoder(tokenizer, 256)
    samples = write(model, encoder, 4000, 192, seed=0)
    assert count_tokens(samples) == pytest.approx(4000, rel=0.3)
    assert {tokenizer.decode(sample.ids).startswith("<|start|>user") for sample in samples} == {True, False}
    assert samples == write(model, encoder, 4000, 192, seed=0) != write(model, encoder, 4000, 192, seed=1)


def test_the_model_finishes_the_questions_that_it_then_answers(tokenizer, monkeypatch):
    def always_why(model, prompts, ends, limit, *sampling):
        for token in tokenizer(" and why? No")["input_ids"]:
            yield dict.fromkeys(range(len(prompts)), token)

    monkeypatch.setattr("paredown.data.writing.decode", always_why)
    samples = write(toys.make_llama(), Encoder(tokenizer, 256), 4000, 192, seed=0)
    texts = [tokenizer.decode(sample.ids) for sample in samples if sample.own_chat]
    assert sum(" and why?<|end|>" in text for text in texts) > len(texts) / 3
    assert not any("quiz" in text for text in texts)


def test_the_prompts_of_the_report_are_never_trained_on():
    prompts = {
        p if isinstance(p, str) else p[0][1]
        for p in itertools.islice(seeds(random.Random(0), [], [], True, {}), 50_000)
    }
    assert len(prompts) > 5000
    assert not prompts & {*QUESTIONS, *OPENINGS}


def test_prompts_cover_code_and_the_languages_that_a_vocabulary_shows():
    def shares(pieces):
        prompts = itertools.islice(seeds(random.Random(0), [], [], True, languages(pieces)), 2000)
        texts = [prompt if isinstance(prompt, str) else prompt[0][1] for prompt in prompts]
        patterns = "[\u4e00-\u9fff]", "[\uac00-\ud7af]", r"\bdef\b|\bclass\b"
        return [sum(bool(re.search(pattern, text)) for text in texts) / len(texts) for pattern in patterns]

    english, bilingual = shares(["the"] * 100), shares(["the"] * 80 + ["你好"] * 20)
    assert english[0] == english[1] == bilingual[1] == 0
    assert 0.2 < bilingual[0] < 0.45
    assert min(english[2], bilingual[2]) > 0.04
