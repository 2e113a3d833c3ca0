"""`distill` and `finetune` from end to end: the kinds of student, and the ways of fitting into memory."""

import json
import shlex
import shutil
from dataclasses import asdict
from types import SimpleNamespace

import families
import pytest
import torch
import toys
from safetensors.torch import load_file
from toys import CPU, QUICK
from transformers import AutoModelForCausalLM, GlmConfig

import paredown
from paredown import cli
from paredown.checkpoint.pairs import in_vocabulary_of, plan_between
from paredown.checkpoint.source import Source
from paredown.distillation import recovery
from paredown.distillation.features import Matching
from paredown.distillation.setup import choose_setup
from paredown.hardware import Hardware
from paredown.options import CompressOptions
from paredown.processes import Team
from paredown.pruning.shapes import Shapes

SHORT = QUICK | {"steps": 20, "batch_tokens": 512, "learning_rate": 2e-3}


def kl_before_and_after(result):
    return [model["quality"]["animals.txt"]["kl"] for model in result.record["models"][1:3]]


def test_steering_makes_a_damaged_student_end_its_answers_sooner(tokenizer):
    teacher, student = toys.make_llama(initializer_range=0.2), toys.make_llama(seed=1, initializer_range=0.2)
    options = QUICK | {"teacher": teacher, "tokenizer": tokenizer, "steps": 30, "own_tokens": "6k", "seq_len": 128}
    plain, steered = (paredown.distill(student, anti_loop=x, learning_rate=3e-3, **options) for x in (0, 2))
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "The cat sleeps in the garden."}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    before, after = (result.model(ids).logits[0, -9:].softmax(-1)[:, 0].mean() for result in (plain, steered))
    assert after > 2 * before


def test_a_student_that_equals_its_teacher_is_not_steered(source):
    assert paredown.distill(source, teacher=source, steps=1, **QUICK).record["training"]["anti_loop"] == 0


@pytest.mark.parametrize("loss", ["forward_kl", "reverse_kl", "jsd"])
def test_distillation_brings_the_student_closer(pruned, source, data, loss):
    result = paredown.distill(pruned, teacher=source, data=data, steps=25, learning_rate=2e-3, loss=loss, **QUICK)
    _, before, after = (model["quality"]["animals.txt"] for model in result.record["models"])
    assert after["kl"] < 0.9 * before["kl"]


def test_training_that_harms_returns_the_model_it_was_given_and_says_so(pruned, source, data):
    result = paredown.distill(pruned, teacher=source, data=data, steps=8, learning_rate=5.0, **QUICK)
    assert toys.same_weights(result.model, pruned.model)
    assert any("did not help" in note for note in result.record["notes"])


def test_a_teacher_with_a_padded_head_teaches_the_real_tokens_only(source, tokenizer, data):
    student, teacher = (AutoModelForCausalLM.from_pretrained(source) for _ in range(2))
    teacher.resize_token_embeddings(toys.VOCAB + 64)
    result = paredown.distill(
        student, teacher=teacher, tokenizer=tokenizer, data=data, steps=1, **QUICK | {"own_tokens": 0}
    )
    assert result.record["training"]["history"]["validation"][0][1] == pytest.approx(0, abs=1e-6)


def test_a_teacher_with_another_tokenizer_teaches_through_its_text_alone(source, tmp_path):
    other = toys.save(toys.make_llama(), toys.make_tokenizer(seed=5), tmp_path)
    with pytest.raises(paredown.ParedownError, match=r"different tokenizers.*--soft-weight 0 --hard-weight 1"):
        paredown.distill(other, teacher=source)
    with pytest.raises(paredown.ParedownError, match="different tokenizers"):
        paredown.distill(toys.make_llama(), tokenizer=toys.make_tokenizer(seed=5), teacher=source)
    result = paredown.distill(other, teacher=source, soft_weight=0, hard_weight=1, **SHORT | {"own_tokens": "6k"})
    text = result.tokenizer("\n".join(toys.sentences(4)), return_tensors="pt")["input_ids"]
    before, after = (model(text, labels=text).loss for model in (paredown.load(other), result.model))
    assert after < 0.9 * before


@pytest.mark.parametrize(("bound", "least"), [({"tokens": "10k"}, 10_000), ({"steps": 3, "batch_tokens": 512}, 1400)])
def test_training_has_the_length_asked_for(pruned, source, data, bound, least):
    training = paredown.distill(pruned, teacher=source, data=data, **bound, **QUICK).record["training"]
    assert least <= training["tokens"] <= 1.1 * least


def test_a_trimmed_student_is_taught_the_teachers_own_logits_for_its_tokens(source, tokenizer, data):
    small = paredown.prune(source, keep="40%", vocab_size=288, data=data, effort="fast", **QUICK)
    kept, student = torch.tensor(small.record["plan"]["indices"]["vocab"]), Source(small)
    ids = student.tokenizer(toys.sentences(1)[0], return_tensors="pt")["input_ids"]
    with in_vocabulary_of(student, Source(source)).placed(CPU) as teacher:
        torch.testing.assert_close(teacher(ids).logits, paredown.load(source)(kept[ids]).logits[..., kept])
    original = Source(source)
    assert original.fingerprint != in_vocabulary_of(student, original).fingerprint, "their caches must stay apart"
    result = paredown.distill(small, teacher=source, data=data, **SHORT)
    before, after = kl_before_and_after(result)
    assert after < 0.9 * before and result.model.config.vocab_size == len(result.tokenizer) == 288


@pytest.mark.parametrize("given", ["file", "folder", "object"])
def test_a_bare_config_becomes_a_student(given, source, data, tmp_path):
    config = toys.make_llama(
        num_hidden_layers=1, hidden_size=48, tie_word_embeddings=False, initializer_range=0.02
    ).config
    config.save_pretrained(tmp_path / "bare")
    student = {"file": shutil.copy(tmp_path / "bare" / "config.json", tmp_path / "small.json"), "object": config}
    options = SHORT | {"learning_rate": None, "steps": 60, "output": tmp_path / "out"}
    result = paredown.distill(student.get(given, tmp_path / "bare"), teacher=source, data=data, **options)
    before, after = kl_before_and_after(result)
    assert after < 0.4 * before and result.record["training"]["setup"]["embeddings"]
    assert paredown.generate(tmp_path / "out", "The cat", raw=True, max_new_tokens=3)


def test_a_folder_that_has_only_lost_its_weights_is_no_bare_config(source, tmp_path):
    shutil.copytree(source, tmp_path / "broken", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(paredown.ParedownError, match="there is no model"):
        paredown.distill(tmp_path / "broken", teacher=source, **SHORT)


def test_projections_start_from_the_plan_are_trained_and_are_not_exported(source, data, tmp_path, monkeypatch):
    made = []
    monkeypatch.setattr(recovery, "Matching", lambda *args: made.append((Matching(*args), args[2])) or made[0][0])
    shape = {"hidden_size": 24, "num_attention_heads": 2, "keep_layers": "0,1,3", "for_": "transformers"}
    small = paredown.prune(source, data=data, effort="fast", output=tmp_path / "small", **shape, **QUICK)
    options = SHORT | {"hidden_weight": 1, "attention_weight": 1, "hard_weight": 0.1, "output": tmp_path / "out"}
    result = paredown.distill(small, teacher=source, data=data, **options)
    ((matching, pairing),) = made
    assert pairing.blocks == [0, 1, 3] and len(matching.projections) == 3
    torch.testing.assert_close(pairing.projection.T @ pairing.projection, torch.eye(24), atol=1e-3, rtol=0)
    assert not any(torch.equal(projection, pairing.projection) for projection in matching.projections)
    assert (
        load_file(tmp_path / "out/model.safetensors").keys() == load_file(tmp_path / "small/model.safetensors").keys()
    )
    first, *_, last = result.record["training"]["history"]["losses"]
    assert list(first) == ["forward_kl", "cross_entropy", "hidden_mse", "attention"]
    assert all(last[name] < first[name] for name in ("forward_kl", "hidden_mse", "attention"))
    assert plan_between(Source(result), Source(source)).layers == {"text": [0, 1, 3]}, "for a later stage"
    assert plan_between(Source(result), Source(small)) is None


def test_hints_alone_train_the_blocks_up_to_the_middle(source, tokenizer, data):
    student = toys.make_llama(seed=1, hidden_size=16)
    options = SHORT | {
        "tokenizer": tokenizer,
        "data": data,
        "soft_weight": 0,
        "hidden_weight": 1,
        "hidden_loss": "hint",
    }
    after = paredown.distill(student, teacher=source, **options).model
    same = [toys.same_weights(a, b) for a, b in zip(student.model.layers, after.model.layers, strict=True)]
    assert same == [False, False, True, True]


@pytest.mark.parametrize("name", ["llama, with biases", "gpt2", "phi3", "distilbert"])
def test_adapters_are_merged_into_the_model_that_was_validated(name, tokenizer, data):
    student, teacher = families.make(name, initializer_range=0.05), families.make(name, initializer_range=0.2)
    options = SHORT | {"teacher": teacher, "tokenizer": tokenizer, "data": data, "own_tokens": 0, "lora": 2}
    result = paredown.distill(student, **options)
    changes = [after - before for before, after in zip(student.parameters(), result.model.parameters(), strict=True)]
    assert {int(torch.linalg.matrix_rank(change, atol=1e-5)) for change in changes if change.ndim == 2} == {0, 2}
    again = paredown.distill(result, **options | {"steps": 1})
    losses = [dict(each.record["training"]["history"]["validation"]) for each in (result, again)]
    assert losses[1][0] == pytest.approx(min(losses[0].values()), rel=1e-3) and losses[1][0] < losses[0][0]


def test_ever_less_memory_brings_ever_more_savings_and_at_last_a_clear_refusal(tokenizer, data):
    model = toys.make_llama(num_hidden_layers=24, hidden_size=64, intermediate_size=256)
    options = SHORT | {"teacher": model, "tokenizer": tokenizer, "data": data, "steps": 1, "own_tokens": 0}
    setups = []
    for limit in (None, 100, 42, 20):
        record = paredown.distill(model, max_memory=limit and f"{limit}MB", **options).record
        setups.append(record["training"]["setup"])
        assert setups[-1]["memory"] < 1e6 * (limit or 1e3) and "quality" in record["models"][-1]
    assert setups[1]["pass_tokens"] < setups[0]["pass_tokens"] and setups[2]["checkpointing"]
    assert [bool(setup["lora"]) for setup in setups] == [False, False, False, True] and setups[3]["paged_teacher"]
    with pytest.raises(paredown.ParedownError, match=r"Training needs about \d+.* MB of memory"):
        paredown.distill(model, max_memory="20MB", lora=0, **options)


def test_the_command_for_a_loss_that_was_still_falling_goes_on(pruned, source, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    teacher, text = (shutil.copytree(source, "teacher"), shutil.copy(data, data.name))
    first = paredown.distill(pruned, teacher=teacher, data=text, output="out", **SHORT | {"steps": 6})
    (note,) = (note for note in first.record["notes"] if "still falling" in note)
    assert "still falling" in (tmp_path / "out" / "report.html").read_text()
    cli.main(shlex.split(note.partition("To go on: paredown ")[2]))
    models = json.loads((tmp_path / "out-more" / "paredown.json").read_text())["models"]
    assert models[-1]["quality"]["animals.txt"]["kl"] < kl_before_and_after(first)[1]


def test_tensorboard_gets_each_loss_apart(pruned, source, data, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = paredown.distill(pruned, teacher=source, data=data, hard_weight=0.5, tensorboard=tmp_path, **SHORT)
    events, history = EventAccumulator(str(tmp_path)).Reload(), result.record["training"]["history"]
    for name in ("forward_kl", "cross_entropy"):
        expected = [losses[name] for losses in history["losses"]]
        assert [event.value for event in events.Scalars(f"training/{name}")] == pytest.approx(expected)
    assert [event.step for event in events.Scalars("validation/loss")] == [step for step, _ in history["validation"]]


@pytest.mark.parametrize(
    ("gigabytes", "processes", "options", "expected"),
    [
        (16, 1, {}, {"lora": 16, "paged_teacher": True, "checkpointing": True}),
        (32, 1, {"tokens": 10**7}, {"lora": 0, "offload": True}),
        (80, 1, {}, {"lora": 64, "paged_teacher": False}),
        (80, 8, {}, {"lora": 0, "shard": True, "checkpointing": False, "long_len": 8192}),
        (141, 8, {}, {"lora": 0, "shard": False}),
    ],
)
def test_half_of_glm_4_9b_is_planned_for_any_gpu(gigabytes, processes, options, expected, monkeypatch):
    monkeypatch.setattr(Hardware, "memory", lambda _: gigabytes * 10**9)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=128 * 10**9))
    with torch.device("meta"):
        glm = Source(AutoModelForCausalLM.from_config(GlmConfig(num_key_value_heads=4), dtype=torch.bfloat16))
    options = CompressOptions(keep="50%", **options)
    shapes = [candidate.shape for candidate in Shapes(glm.structure, options, 0).candidates(2)]
    gpu = Hardware(torch.device("cuda"), torch.bfloat16, 8192, team=Team(size=processes))
    setup = asdict(choose_setup(glm, shapes, glm, options, gpu, 512))
    assert setup | expected == setup and setup["memory"] < 0.9 * gigabytes * 10**9
