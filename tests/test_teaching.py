"""What a student is taught with: the teacher's cache and its text, and the order and packing of samples."""

import itertools
import json
import math
import random
import re
from dataclasses import replace

import pytest
import torch
import toys
from toys import CPU, QUICK, TASK
from transformers import AutoModelForCausalLM

import paredown
from paredown import ParedownError
from paredown.checkpoint.source import Source
from paredown.data.corpus import divide
from paredown.data.packing import pack
from paredown.data.reading import read
from paredown.data.samples import Encoder, count_tokens
from paredown.distillation.cache import Cache
from paredown.distillation.lessons import Lessons
from paredown.distillation.objective import Learning
from paredown.distillation.recovery import teaching
from paredown.distillation.setup import choose_setup
from paredown.progress import unwatched

SHORT = QUICK | {"steps": 8, "batch_tokens": 256, "learning_rate": 2e-3}


@pytest.fixture
def seen(monkeypatch):
    """The samples that are trained on."""
    samples, counts = [], {kind: kind.forward for kind in (Learning, *Learning.__subclasses__())}
    for kind, forward in counts.items():

        def noting(self, batch, phase, forward=forward):
            samples.extend(batch.samples if phase else ())
            return forward(self, batch, phase)

        monkeypatch.setattr(kind, "forward", noting)
    return samples


def with_paged_teacher(monkeypatch):
    monkeypatch.setattr(
        "paredown.commands.brief.choose_setup", lambda *a: replace(choose_setup(*a), paged_teacher=True)
    )


@pytest.mark.parametrize("paged", [False, True])
def test_a_cache_gives_the_live_teachers_result_at_any_temperature(paged, pruned, source, data, tmp_path, monkeypatch):
    options = SHORT | {"teacher": source, "data": data, "temperature": 2, "loss": "jsd"}
    live = paredown.distill(pruned, **options)
    if paged:
        with_paged_teacher(monkeypatch)
    filling = paredown.distill(pruned, cache=tmp_path, **options | {"temperature": 1, "loss": "forward_kl"})
    cached = paredown.distill(pruned, cache=tmp_path, **options)
    assert toys.same_weights(cached.model, live.model)
    assert filling.record["training"]["cached_tokens"] < live.record["training"]["tokens"] / 4
    assert cached.record["training"]["cached_tokens"] > live.record["training"]["tokens"]  # validation's too


def test_a_teacher_that_is_read_block_by_block_reads_each_block_once_for_many_batches(source, tmp_path):
    teacher, batches = Source(source), TASK.batches(toys.random_samples([60] * 70), CPU)
    read, names = teacher.read, []
    teacher.loader.read = lambda some: names.extend(some := list(some)) or read(some)
    with teaching(teacher, CPU, True, tmp_path) as paged:
        paged.prepare(batches)
        found = [paged.features(batch) for batch in batches]
    assert len(batches) == 5 and names.count("model.layers.2.mlp.up_proj.weight") == 1
    torch.testing.assert_close(found, [TASK.features(CPU.place(teacher.model), batch) for batch in batches])


def test_later_epochs_cost_no_teacher_pass(pruned, source, tmp_path):
    (data := tmp_path / "few.txt").write_text("\n".join(toys.sentences(300)))
    record = paredown.distill(pruned, teacher=source, data=data, epochs=3, **QUICK | {"own_tokens": 0}).record
    assert record["training"]["cached_tokens"] >= 1.7 * record["data"]["user"]["tokens"]


def test_a_cache_never_serves_another_teacher_or_a_damaged_entry(pruned, source, data, tmp_path):
    options, other = SHORT | {"data": data, "own_tokens": 0}, AutoModelForCausalLM.from_pretrained(source)
    other.model.norm.weight.data = other.model.norm.weight.data * 1.5
    first = paredown.distill(pruned, teacher=source, cache=tmp_path, **options)
    assert paredown.distill(pruned, teacher=other, cache=tmp_path, **options).record["training"]["cached_tokens"] == 0
    for number, file in enumerate(tmp_path.rglob("*.safetensors")):
        content = file.read_bytes()
        file.write_bytes(content[:-4] + b"\x7f" * 4 if number % 2 else content[:50])
    again = paredown.distill(pruned, teacher=source, cache=tmp_path, **options)
    assert again.record["training"]["cached_tokens"] == 0 and toys.same_weights(again.model, first.model)


def test_a_cache_stays_within_its_room(tmp_path):
    cache, samples = Cache(tmp_path, "teacher", torch.float32, room=50_000), toys.random_samples([40] * 20)
    for sample in samples:
        cache.put(sample, torch.ones(39, 32))
    assert 40_000 < sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors")) <= 50_000
    assert cache.get(samples[0]).shape == (39, 32) and cache.get(samples[-1]) is None


def test_packing_wastes_little_and_loses_nothing():
    samples = toys.random_samples(random.Random(0).choices(range(2, 65), k=400))
    rows = pack(samples, 64)
    assert max(map(count_tokens, rows)) <= 64 and count_tokens(samples) > 0.97 * 64 * len(rows)
    assert sorted(s.ids for row in rows for s in row) == sorted(s.ids for s in samples)


def test_an_epoch_trains_on_every_sample_once(source, data, seen):
    record = paredown.finetune(source, data=data, epochs=1, **QUICK | {"own_tokens": None}).record
    assert len(set(seen)) == record["data"]["user"]["samples"]
    assert count_tokens(seen) == record["training"]["tokens"] <= record["data"]["user"]["tokens"] + 1024


def test_finetuning_ends_each_row_of_text_but_no_passage_of_running_text(source, data, tmp_path, seen):
    (rows := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in toys.sentences(200)))
    for file, ends in ((rows, {True}), (data, {False})):
        seen.clear()
        paredown.finetune(source, data=file, **SHORT | {"own_tokens": None})
        assert {sample.ids[-1] == 0 for sample in seen} == ends


@pytest.mark.parametrize(
    "row",
    [
        lambda q, a: {"instruction": q, "input": "", "output": a},
        lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
        lambda q, a: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]},
        lambda q, a: {"prompt": q, "completion": a},
    ],
)
def test_instruction_tuning_counts_only_the_answers(row, source, tokenizer, tmp_path, seen):
    (data := tmp_path / "chats.jsonl").write_text("\n".join(json.dumps(row(q, "yard")) for q in toys.sentences(200)))
    history = paredown.finetune(source, data=data, **SHORT | {"own_tokens": None}).record["training"]["history"]
    assert history["counts"]["cross_entropy"] == len(seen) * len(tokenizer("yard<|end|>")["input_ids"])
    assert history["validation"][-1][1] < history["validation"][0][1] / 2


def test_a_long_context_gets_some_long_samples(tokenizer, data, seen):
    model = toys.make_llama(max_position_embeddings=4096, num_hidden_layers=1)
    paredown.finetune(model, tokenizer=tokenizer, data=data, steps=64, **QUICK)
    (long,) = (sample for sample in seen if len(sample) > 64)
    assert len(long) > 1900 and len(long) / count_tokens(seen) == pytest.approx(1 / 32, rel=0.1)


def test_training_starts_on_what_calibration_has_not_seen(tokenizer, data):
    corpus = divide([read(str(data), None)], [], Encoder(tokenizer, 64), 200, 200, seed=0)
    lessons = itertools.islice(Lessons(corpus, 0, 64, 1024, seen=6000), 10)
    trained = {sample for lesson in lessons for row in lesson.rows for sample in row}
    assert not trained & set(corpus.calibration(5000, random.Random(0)))


@pytest.mark.parametrize("share", [0.25, 0.75])
def test_the_teachers_text_has_the_share_asked_for(share, pruned, source, tokenizer, data, seen):
    paredown.distill(
        pruned, teacher=source, data=data, own_share=share, **QUICK | {"own_tokens": None, "tokens": "12k"}
    )
    text = data.read_text()
    own = [sample for sample in seen if tokenizer.decode(sample.ids) not in text]
    assert count_tokens(own) / count_tokens(seen) == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("name", ["prompts.txt", "prompts.jsonl"])
def test_the_teacher_answers_the_users_prompts(name, pruned, source, tokenizer, tmp_path, seen):
    prompts = [f"Where is cat {number}?" for number in range(40)]
    lines = prompts if name.endswith("txt") else [json.dumps({"instruction": p, "output": "UNUSED"}) for p in prompts]
    (tmp_path / name).write_text("\n".join([*lines, lines[0].replace("0", "0 " * 99)]))
    options = QUICK | {"own_tokens": None, "epochs": 1, "output": tmp_path / "out"}
    record = paredown.distill(pruned, teacher=source, prompts=tmp_path / name, **options).record
    texts = [tokenizer.decode([t for t, scored in zip(s.ids, s.scored, strict=True) if not scored]) for s in seen]
    asked = {p for p in prompts if f"<|start|>user\n{p}<|end|>\n<|start|>assistant\n" in texts}
    assert len(asked) == 36 and "the teacher's answers to held-out prompts" in record["models"][-1]["quality"]
    assert "UNUSED" not in tokenizer.decode([token for sample in seen for token in sample.ids])
    assert any("1 prompts were too long" in note for note in record["notes"])
    assert not any(b"Where is cat" in file.read_bytes() for file in (tmp_path / "out").iterdir())


def test_prompts_of_held_out_chats_are_not_answered(pruned, source, tokenizer, tmp_path, seen):
    rows = (json.dumps({"prompt": f"Where is cat {number}?", "completion": "Here."}) for number in range(60))
    (data := tmp_path / "chats.jsonl").write_text("\n".join(rows))
    options = QUICK | {"own_tokens": None, "epochs": 1}
    record = paredown.distill(pruned, teacher=source, data=data, prompts=data, **options).record
    assert len({re.search(r"cat \d+\?|$", tokenizer.decode(sample.ids))[0] for sample in seen} - {""}) == 54
    assert any("6 prompts were not used" in note for note in record["notes"])


def test_a_student_with_a_padded_head_attempts_only_real_tokens(source, tokenizer, data, seen):
    options = SHORT | {"tokenizer": tokenizer, "data": data, "steps": 1, "on_policy": 1}
    paredown.distill(toys.make_llama(vocab_size=4 * toys.VOCAB), teacher=source, **options)
    assert seen and all(sample.attempt and max(sample.ids) < toys.VOCAB for sample in seen)


def test_the_teachers_own_loss_is_shown_before_training(pruned, source, data, capsys):
    options = SHORT | {"data": data, "own_tokens": 0, "steps": 1}
    paredown.distill(pruned, teacher=source, **options | {"quiet": False})
    loss = paredown.finetune(source, **options).record["training"]["history"]["validation"][0][1]
    assert f"own loss on the validation data is {loss:.3f}" in capsys.readouterr().err


def test_on_policy_samples_are_the_students_own(source, tokenizer, data, seen):
    student = toys.make_llama(seed=1, tie_word_embeddings=False)
    student.model.embed_tokens.weight.data[:, 0] = student.lm_head.weight.data[77, 0] = 100  # it always says 77
    options = SHORT | {"tokenizer": tokenizer, "data": data, "own_tokens": 0, "steps": 24, "learning_rate": 1e-6}
    paredown.distill(student, teacher=source, on_policy="50%", **options)
    attempts = [sample for sample in seen if sample.attempt]
    assert len(attempts) / len(seen) == pytest.approx(0.5, abs=0.15)
    assert all(set(sample.ids[32:]) <= {77} and sample.ids[-1] == 77 for sample in attempts)


def test_the_easiest_samples_are_those_that_the_teacher_predicts_best(source, tokenizer, tmp_path):
    easy = Encoder(tokenizer, 32).encode(["\n".join(toys.sentences(80))])[:20]
    samples = random.Random(0).sample([*easy, *toys.random_samples([32] * 60)], 80)
    with teaching(Source(source), CPU, True, tmp_path) as teacher:
        choice, tokens = teacher.easiest(samples, 0.25, 10**6, CPU, unwatched)
    assert choice == [sample in easy for sample in samples] and tokens == 20 * 32


def test_progressive_stages_go_from_easy_to_all_and_share_a_cache(pruned, source, tokenizer, tmp_path, seen):
    rng = random.Random(0)
    texts = toys.sentences(150) + ["#" + "".join(rng.choices("zqxjkv", k=12)) for _ in range(150)]
    (data := tmp_path / "mixed.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    stages = [{"easiest": "30%", "epochs": 2, "temperature": 4}, {"epochs": 1, "temperature": 1}]
    recipe = {"version": 1, "steps": [{"distill": stage | {"teacher": str(source)}} for stage in stages]}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    options = QUICK | {"model": pruned.output, "data": data, "own_tokens": 0, "batch_tokens": 64}
    record = paredown.run(tmp_path / "recipe.yaml", output=tmp_path / "out", **options).record
    first, all_tokens = record["steps"][0]["training"]["tokens"], record["data"]["user"]["tokens"]
    assert first == pytest.approx(2 * 0.3 * all_tokens, rel=0.1)
    hard = (
        done
        for done, s in zip(itertools.accumulate(map(len, seen)), seen, strict=True)
        if "#" in tokenizer.decode(s.ids)
    )
    assert next(hard) > first
    assert record["training"]["cached_tokens"] > 0


def test_data_beyond_the_first_window_streams_and_keeps_held_out_text_out(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("paredown.data.reading.LOCAL_WINDOW", 5000)
    monkeypatch.setattr("paredown.data.reading._OPEN_FILES", 2)
    monkeypatch.setattr("paredown.data.corpus._HELPING", 500)
    monkeypatch.setattr("paredown.data.corpus._MOST_HELD", 1000)
    texts = [f"{text} Row {number}." for number, text in enumerate(toys.sentences(1500))]
    for number in range(3):  # every file ends with the very first rows again
        rows = texts[number::3] + texts[:30]
        (tmp_path / f"{number}.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in rows))
    reading = read(str(tmp_path), None)
    assert len(reading.documents) < 120
    corpus = divide([reading], [], Encoder(tokenizer, 64), 10**6, 10**6, seed=0)
    aside = {tokenizer.decode(sample.ids) for sample in (*corpus.validation, *corpus.held_out[reading.name])}
    stream = corpus.endless(0)
    passes = [[tokenizer.decode(sample.ids) for sample in iter(stream.__next__, None)] for _ in range(2)]
    assert aside and set(passes[0]) == set(passes[1]) == set(texts) - aside and passes[0] != passes[1]
    assert corpus.count(math.inf) == sum(len(tokenizer(text)["input_ids"]) for text in passes[0])
    assert count_tokens(corpus.user) < 2000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"soft_weight": 0}, "leaves no loss"),
        ({"hard_weight": -1}, "0 or more"),
        ({"own_share": "120%"}, "not a share"),
        ({"own_share": 0}, "nothing to learn from"),
        ({"easiest": 0}, "above 0"),
        ({"cache": "somewhere", "hidden_weight": 1}, "soft labels alone"),
        ({"on_policy": 0.5, "soft_weight": 0, "hard_weight": 1}, "needs the teacher"),
        ({"resume": True}, "needs output="),
        ({"long_len": 300}, "does not suit"),
        ({"cache": "out/cache", "output": "out"}, "inside the output folder"),
        ({"tensorboard": __file__}, "not a folder"),
        ({"prompts": "absent.txt"}, "does not exist"),
    ],
)
def test_mistakes_are_refused_before_any_work(options, message, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ParedownError, match=message):
        paredown.distill(source, teacher=source, seq_len=64, **options)
    assert not any(tmp_path.iterdir())
