"""The command line and the Python functions, as users call them."""

import copy
import json
import shlex
import shutil
import subprocess
import sys

import families
import pytest
import torch
import toys
from toys import QUICK
from transformers import AutoModelForCausalLM, T5Config

import paredown
from paredown.cli import main
from paredown.hardware import choose_hardware


@pytest.fixture
def here(source, data, tmp_path, monkeypatch):
    shutil.copytree(source, tmp_path / "toy")
    shutil.copy(data, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(command):
    main(shlex.split(command))


def test_compress_needs_only_a_model_a_size_and_a_folder(here, capsys):
    run("compress toy --keep 75% -o small")
    out, err = capsys.readouterr()
    assert ["original", "pruned", "recovered"] in [line.split() for line in out.splitlines()]
    assert err.index("of memory") < err.index("Writing data") < err.index("Distilling")
    record = json.loads((here / "small" / "paredown.json").read_text())
    original, pruned, recovered = record["models"]
    assert recovered["parameters"] <= 0.75 * original["parameters"]
    assert recovered["quality"]["the model's own text"]["kl"] < pruned["quality"]["the model's own text"]["kl"]
    assert sorted([*record["files"], "paredown.json"]) == sorted(path.name for path in (here / "small").iterdir())


@pytest.mark.parametrize("bound", ["--max-time 5s", "--tokens 3k", "--epochs 0.1"])
def test_the_recorded_command_repeats_the_run_exactly(here, bound, capsys, monkeypatch):
    toys.even_clock(monkeypatch)
    run(f"compress toy --keep 60% --data animals.txt --eval-tokens 300 --seed 3 {bound} -o small --json --device cpu")
    repeat = json.loads(capsys.readouterr().out)["repeat"]
    first = (here / "small").rename(here / "first")
    run(repeat.removeprefix("paredown"))
    assert (first / "model.safetensors").read_bytes() == (here / "small" / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("./absent --keep 75% -o out", "./absent is not a folder"),
        ("toy --keep 75% --data absent.txt -o out", "absent.txt does not exist"),
        ("toy --keep 75% --data corpora/absent.txt -o out", "corpora/absent.txt does not exist"),
        ("toy --keep 75% --data animals.txt --eval-data absent -o out", "absent does not exist"),
        ("gpt --keep 75% -o out", "'t5', which paredown does not support. Supported families: llama"),
        ("toy --keep 1% -o out", "smallest reachable size"),
        ("toy --keep 9B -o out", "more than the model's"),
        ("toy --keep 75 -o out", "--keep 75 is not a size"),
        ("toy -o out", "--keep 75%"),
        ("toy --keep 75%", "-o DIR"),
        ("toy --keep 75% --data empty.txt -o out", "empty.txt is empty"),
        ("toy --keep 75% -o gpt", "already exists"),
        ("toy --keep 75% -o empty.txt/out", "cannot be written"),
        ("toy --keep 75% --seq-len 9999 -o out", "--seq-len 9999"),
        ("toy --keep 75% --steps 5 --tokens 1k -o out", "--tokens and --steps"),
        ("toy --keep 75% --batch-tokens 8 -o out", "less than one sample"),
        ("toy --keep 75% --max-time soon -o out", "not a duration"),
        ("toy --keep 75% --device cuda:99 -o out", "--device cuda:99"),
    ],
)
def test_a_mistake_is_explained_before_any_weights_load_and_leaves_nothing(here, arguments, message, capsys):
    (here / "toy" / "model.safetensors").unlink()
    (here / "empty.txt").write_text(" \n\n")
    T5Config().save_pretrained(here / "gpt")
    before = sorted(here.rglob("*"))
    with pytest.raises(SystemExit) as caught:
        run(f"compress {arguments}")
    out, err = capsys.readouterr()
    assert (caught.value.code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert sorted(here.rglob("*")) == before


def test_inspect_reads_no_weights_and_explains_each_field(here, capsys):
    (here / "toy" / "model.safetensors").unlink()
    run("inspect toy --keep 50%")
    out = capsys.readouterr().out
    for expected in ("down_proj", "embeddings", "intermediate_size", "neurons in each", "meet the size", "tied"):
        assert expected in out
    assert f"{toys.make_llama().num_parameters():,} parameters" in out


def test_eval_takes_several_models_and_sources(here, capsys):
    (here / "more.txt").write_text("Some other text, which is quite short.")
    run("eval toy toy --data animals.txt --data more.txt --eval-tokens 500 --json")
    models = json.loads(capsys.readouterr().out)["models"]
    assert [model["name"] for model in models] == ["toy", "toy (2)"]
    assert list(models[1]["quality"]) == ["animals.txt", "more.txt"]


@pytest.mark.parametrize("raw", [False, True])
def test_generate_streams_what_transformers_generates(tokenizer, raw):
    model, prompt, pieces = toys.make_llama(initializer_range=0.3), "The cat", []
    answer = paredown.generate(
        model,
        prompt,
        tokenizer=tokenizer,
        raw=raw,
        max_new_tokens=30,
        stream=pieces.append,
        device="cpu",
        dtype="float32",
    )
    chat = [{"role": "user", "content": prompt}]
    text = prompt if raw else tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(text, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
    assert answer == "".join(pieces) == tokenizer.decode(expected, skip_special_tokens=True)
    assert len(pieces) > 5


def test_generate_prints_the_answer(here, capsys):
    run("generate toy 'The owl hides in the' --raw --max-new-tokens 3")
    assert capsys.readouterr().out.startswith(" barn")


def test_a_loaded_model_is_left_unchanged_and_shares_nothing_with_the_result(source, data):
    model = AutoModelForCausalLM.from_pretrained(source).train()
    before, random_state = copy.deepcopy(model), torch.get_rng_state()
    result = paredown.compress(model, keep=0.75, steps=3, data=data, **QUICK)
    for parameter in result.model.parameters():
        parameter.data.zero_()
    assert toys.same_weights(model, before)
    assert model.config.to_dict() == before.config.to_dict()
    assert model.training
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_result_without_a_folder_can_be_used_again_and_keeps_its_licence(here, data):
    (here / "toy" / "LICENSE").write_text("Terms.")
    pruned = paredown.prune("toy", keep=0.5, data=data, **QUICK)
    assert pruned.output is None
    paredown.distill(pruned, teacher="toy", steps=2, data=data, output="out", **QUICK)
    assert (here / "out" / "LICENSE").read_text() == "Terms."


@pytest.mark.parametrize("chats", [True, False])
def test_a_sharded_model_of_another_make_is_compressed_without_data(tmp_path, chats):
    tokenizer, model = toys.make_sentencepiece(), toys.make_llama(max_position_embeddings=100, eos_token_id=None)
    if not chats:
        tokenizer.chat_template = tokenizer.eos_token = None
    tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, max_shard_size="100kB")
    record = paredown.compress(tmp_path, keep="75%", steps=2, eval_tokens=300).record
    assert record["notes"] == [note for note in record["notes"] if "failed" not in note]
    assert record["models"][-1]["answers"][0]["prompt"].endswith("?") == chats


def test_a_single_line_is_enough_data(source, tmp_path):
    (tmp_path / "a.txt").write_text("The cat sleeps.")
    record = paredown.compress(source, keep=0.75, steps=2, data=tmp_path / "a.txt", **QUICK).record
    assert any("too small to hold a part out" in note for note in record["notes"])


def test_an_unknown_keyword_names_the_nearest():
    with pytest.raises(paredown.ParedownError, match="'seq_len'"):
        paredown.prune("no model is needed", keep=0.5, seqlen=8)


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "paredown", "compress", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--keep" in done.stdout
    assert {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "tyro"} == {"tyro"}


@pytest.mark.parametrize(
    ("feature", "allowed", "dtype"),
    [("avx2", True, torch.float32), ("avx512_bf16", True, torch.bfloat16), ("avx512_bf16", False, torch.float32)],
)
def test_bf16_is_used_only_where_the_cpu_has_it(feature, allowed, dtype, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {feature: True})
    monkeypatch.setattr("paredown.hardware._onednn_has_bf16", lambda: allowed)
    monkeypatch.setattr("torch.backends.mkldnn.is_available", lambda: True)
    assert choose_hardware("cpu").dtype == dtype


def test_a_classifier_whose_few_distinct_rows_are_all_held_out_asks_for_more(data):
    model, tokenizer = families.make("bert"), toys.make_wordpiece()
    with pytest.raises(paredown.ParedownError, match="too small"):
        paredown.prune(model, tokenizer=tokenizer, keep="75%", data=data, seq_len=8, device="cpu")
