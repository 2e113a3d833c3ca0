"""Skipped without a GPU."""

from dataclasses import replace

import chats
import families
import pictures
import pytest
import torch
import toys
from transformers import AutoModelForCausalLM

import paredown
from paredown.calibration import Gram
from paredown.checkpoint.configs import QUANTIZERS
from paredown.commands.resources import fit_memory
from paredown.distillation.setup import choose_setup

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_bf16_statistics_are_summed_in_fp32():
    rows, gram = (300 * torch.randn(4096, 900, device="cuda")).bfloat16(), Gram(900, torch.device("cuda"))
    gram.add(rows)
    exact = rows.double().T @ rows.double()
    assert (gram.matrix() - exact).abs().max() < 1e-4 * exact.max()


def test_the_gpu_is_the_default_and_does_as_well_as_the_cpu(source, data):
    options = {
        "keep": "50%",
        "data": data,
        "steps": 20,
        "calibration_tokens": "8k",
        "own_tokens": 0,
        "eval_tokens": "2k",
    }
    gpu, cpu = (paredown.compress(source, device=device, **options).record for device in (None, "cpu"))
    assert torch.cuda.get_device_name() in gpu["protocol"]["hardware"]
    for on_gpu, on_cpu in zip(gpu["models"], cpu["models"], strict=True):
        assert on_gpu["perplexity"] == pytest.approx(on_cpu["perplexity"], rel=0.03)


def test_a_model_that_is_already_on_the_gpu_is_left_unchanged(source):
    model, before = (AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).cuda() for _ in range(2))
    result = paredown.compress(model, keep="50%", steps=6, eval_tokens=500)
    assert result.model.num_parameters() <= 0.5 * model.num_parameters()
    assert toys.same_weights(model, before)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("paged", [False, True])
def test_every_axis_is_cut_on_the_gpu_as_on_the_cpu(name, paged, tokenizer, data, monkeypatch):
    def fit(*arguments):
        room = fit_memory(*arguments)
        return replace(room, whole=False, writes=False, device_shelf=50_000, shelf=50_000) if paged else room

    monkeypatch.setattr("paredown.commands.brief.fit_memory", fit)
    shape = {"num_hidden_layers": 3, "intermediate_size": 96, "hidden_size": 32, "num_attention_heads": 4}
    options = {"tokenizer": tokenizer, "data": data, "own_tokens": 0, "eval_tokens": "2k", "for_": "transformers"}
    records = (paredown.prune(families.make(name), device=d, **shape, **options).record for d in ("cuda", "cpu"))
    gpu, cpu = (record["models"][-1]["quality"]["animals.txt"]["kl"] for record in records)
    assert gpu == pytest.approx(cpu, rel=0.25)


@pytest.mark.parametrize(
    ("setup", "more"),
    [
        ({}, {"hidden_weight": 1, "attention_weight": 1, "hard_weight": 0.1, "train_embeddings": "on"}),
        ({"offload": True, "checkpointing": True, "pass_tokens": 256}, {"on_policy": 0.2}),
        ({"paged_teacher": True}, {"lora": 4, "easiest": 0.8, "cache": "cache"}),
        ({}, {"compile": True}),
    ],
)
def test_every_way_of_training_works_on_the_gpu(setup, more, pruned, source, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = toys.QUICK | {"teacher": source, "data": data, "own_tokens": 0, "steps": 12, "save_every": 5} | more
    cpu = paredown.distill(pruned, **options | {"compile": False})
    monkeypatch.setattr("paredown.commands.brief.choose_setup", lambda *args: replace(choose_setup(*args), **setup))
    gpu = paredown.distill(pruned, output="out", **options | {"device": "cuda", "dtype": "bfloat16"})
    found, expected = (result.record["training"]["history"]["validation"][-1][1] for result in (gpu, cpu))
    assert found == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("name", pictures.MODELS)
@pytest.mark.parametrize("method", [{"effort": "fast", "uneven": True}, {"method": "upop", "search_steps": 4}])
def test_models_of_images_are_compressed_on_the_gpu(name, method, tmp_path):
    data = pictures.table(tmp_path / "rows.parquet", pictures.rows(name, 120))
    options = {"keep": "60%", "data": data, "steps": 4, "batch_size": 8, **pictures.readers(name), **method}
    record = paredown.compress(pictures.make(name), **options).record
    assert torch.cuda.get_device_name() in record["protocol"]["hardware"]
    assert record["models"][-1]["flops"] < record["models"][0]["flops"]


@pytest.mark.parametrize("name", chats.NAMES)
@pytest.mark.parametrize("vision", ["on", "off"])
def test_chat_models_that_see_are_compressed_on_the_gpu(name, vision, tmp_path):
    data = pictures.table(tmp_path / "rows.parquet", chats.rows(120))
    options = {"hidden_size": 48, "data": data, "steps": 12, "batch_size": 8, "train_vision": vision}
    judge = {"feature_model": pictures.save("clip", tmp_path / "judge")} if name == "janus" else {}
    record = paredown.compress(chats.make(name), processor=chats.make_processor(name), **options, **judge).record
    assert torch.cuda.get_device_name() in record["protocol"]["hardware"]
    pruned, recovered = (model["quality"]["rows.parquet"]["kl"] for model in record["models"][1:])
    assert recovered < 1.1 * pruned


@pytest.mark.filterwarnings("ignore:The generator collapsed")
@pytest.mark.parametrize("method", ["replay", "dafl", "noise"])
def test_classifiers_are_taught_without_data_on_the_gpu(method, tmp_path):
    teacher = paredown.distill("resnet14", teacher=pictures.save("vit", tmp_path / "vit"), steps=8, batch_size=32)
    record = paredown.distill("resnet8", teacher=teacher, method=method, steps=40, batch_size=32).record
    first, *_, last = record["training"]["history"]["losses"]
    assert torch.cuda.get_device_name() in record["protocol"]["hardware"] and last != first
    assert paredown.compress(teacher, keep="60%", steps=2, batch_size=32).record["stages"]


def test_costs_and_checks_are_measured_on_the_gpu(source, data):
    model = paredown.evaluate(source, data=data, languages="on", needle=256, soak=0.5).pop("models")[0]
    assert model["peak_gpu_bytes"] > model["bytes"] / 2 and model["soak"]["failures"] == 0


@pytest.mark.parametrize("kind", ["int8", "nf4", "w4a16"])
def test_models_are_quantized_on_the_gpu(kind, source, data):
    pytest.importorskip(QUANTIZERS[kind].replace("-", "_"))
    record = paredown.quantize(source, to=kind, data=data, own_tokens=0).record
    assert record["models"][1]["quality"]["animals.txt"]["kl"] < 0.1
