"""Two real processes under torchrun train as one does."""

import json
import subprocess
import sys

import chats
import pictures
import pytest
import torch
from toys import QUICK

import paredown

BASE = QUICK | {"keep": "50%", "effort": "fast", "no_repair": True, "steps": 6, "batch_tokens": 192}  # three rows
CASES = {
    "ddp": {"parallel": "ddp"},
    "fsdp": {"parallel": "fsdp"},
    "ddp, with unequal passes": {"parallel": "ddp", "batch_tokens": 33 * 64, "steps": 3, "on_policy": 0.3},
    "fsdp, with unequal passes": {"parallel": "fsdp", "batch_tokens": 33 * 64, "steps": 3, "on_policy": 0.3},
    "ddp, with an idle process": {"parallel": "ddp", "batch_tokens": 64, "lora": 4},
    "fsdp, with adapters": {"parallel": "fsdp", "lora": 4, "activation_checkpointing": "on"},
    "fsdp, with every loss": {"parallel": "fsdp", "keep": None, "hidden_size": 24, "train_embeddings": "on"}
    | {"hard_weight": 0.1, "hidden_weight": 1, "attention_weight": 1},
    "fsdp, interrupted": {"parallel": "fsdp"},
    "fsdp, resumed alone": {"parallel": "fsdp"},
    "fsdp, harmful": {"parallel": "fsdp", "learning_rate": 0.5, "steps": 2, "train_embeddings": "on"},
    "ddp, in bf16": {"parallel": "ddp", "dtype": "bfloat16"},
}
IMAGE_MODELS = "clip", "blip retrieval", "segmenter"
IMAGES = pictures.QUICK | {"keep": "60%", "effort": "fast", "steps": 3, "batch_size": 6, "parallel": "fsdp"}
IMAGES |= {"no_repair": True}
TALKS = chats.QUICK | {"intermediate_size": 64, "no_repair": True, "steps": 3, "batch_size": 3, "parallel": "fsdp"}
TALKERS = {"janus": TALKS | {"feature_model": "none"}, "smolvlm": TALKS | {"train_vision": "off"}}
SCRIPT = """
import contextlib, json, os, signal, sys
from pathlib import Path
import paredown
from paredown.distillation.objective import Learning

source, folder, cases, rank = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]), os.environ["RANK"]
held, phases = {}, Learning.phases

def measured_phases(self):
    sizes = [(weight.to_local().numel(), weight.numel()) for weight in self.parameters()]
    held[name] = sum(local for local, _ in sizes) / sum(whole for _, whole in sizes)
    return phases(self)

def interrupt(self, step, steps):
    if step == 3 and rank == "1" and ("interrupted" in name or "alone" in name):
        os.kill(os.getpid(), signal.SIGINT)

Learning.phases, Learning.after_step = measured_phases, interrupt
for name, options in cases.items():
    with contextlib.suppress(KeyboardInterrupt):
        paredown.compress(source, output=folder / name, **options)
        assert "interrupted" not in name
    if "interrupted" in name:
        assert paredown.compress(source, output=folder / name, resume=True, **options).record["training"]
paredown.run(folder / "recipe.yaml", output=folder / "recipe")
for name in ("clip", "blip retrieval", "segmenter"):
    options = json.loads(sys.argv[4]) | {"data": folder / f"{name}.parquet", "output": folder / f"small {name}"}
    paredown.compress(folder / name, **options)
for name, options in json.loads(sys.argv[5]).items():
    paredown.compress(folder / name, data=folder / "talks.parquet", output=folder / f"small {name}", **options)
(folder / f"held-{rank}.json").write_text(json.dumps(held))
"""


@pytest.fixture(scope="module")
def folder(source, data, tmp_path_factory):
    """All cases in one launch, since starting takes longer than any of them."""
    folder = tmp_path_factory.mktemp("processes")
    (folder / "script.py").write_text(SCRIPT)
    steps = [
        {"prune": {"keep": "50%", "effort": "fast", "no_repair": True}},
        {"eval": {"data": str(data)}},
        {"finetune": {"steps": 4}},
    ]
    recipe = {"version": 1, "model": str(source), "data": str(data), "options": QUICK, "steps": steps}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    for name in IMAGE_MODELS:
        pictures.save(name, folder / name)
        pictures.table(folder / f"{name}.parquet", pictures.rows(name, 60))
    for name in TALKERS:
        chats.save(name, folder / name)
    imageless = ({"questions": [f"what is {number}?"], "answers": ["red"]} for number in range(40))
    pictures.table(folder / "talks.parquet", [*chats.rows(40), *imageless])
    cases = json.dumps({name: BASE | {"data": str(data)} | case for name, case in CASES.items()})
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = [folder / "script.py", source, folder, cases, json.dumps(IMAGES), json.dumps(TALKERS)]
    subprocess.run([*torchrun, "--nproc-per-node=2", *script], check=True, timeout=600)
    return folder


def assert_alike(output, alone, tolerance=1e-3):
    record = json.loads((output / "paredown.json").read_text())
    found, expected = (each["training"]["history"] for each in (record, alone.record))
    assert "2 processes" in record["protocol"]["hardware"]
    assert found["counts"] == expected["counts"] and found["kept_step"] == expected["kept_step"]
    assert (found["kept_step"] == 0) == ("harmful" in output.name)
    for step in found["losses"]:  # a process with no image looks at a blank one, whose loss counts for nothing
        if step.get("vision features") == 0:
            del step["vision features"]
    for key in ("losses", "validation"):
        torch.testing.assert_close(found[key], expected[key], rtol=tolerance, atol=0)
    weights = [torch.cat([p.flatten() for p in model.parameters()]) for model in (paredown.load(output), alone.model)]
    assert (weights[0] - weights[1]).abs().mean() < tolerance / 100


@pytest.mark.parametrize("name", CASES)
def test_two_processes_give_the_losses_and_weights_of_one(name, folder, source, data):
    options = BASE | {"data": data} | CASES[name]
    if "alone" in name:
        assert list(folder.glob(f"{name}.work/*/progress/checkpoints/step-3"))
        paredown.compress(source, output=folder / name, resume=True, **options)
    assert_alike(folder / name, paredown.compress(source, **options), 0.03 if "bf16" in name else 1e-3)
    assert not (folder / f"{name}.work").exists()


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_models_of_images_train_in_two_processes_as_in_one(name, folder):
    alone = paredown.compress(folder / name, data=folder / f"{name}.parquet", **IMAGES)
    if name == "blip retrieval":  # each process pairs its texts with other images of its own
        record = json.loads((folder / f"small {name}/paredown.json").read_text())
        assert record["training"]["history"]["counts"]["tokens"] == alone.record["training"]["tokens"]
    else:
        assert_alike(folder / f"small {name}", alone)


@pytest.mark.parametrize("name", TALKERS)
def test_processes_that_get_different_kinds_of_samples_train_as_one(name, folder):
    assert_alike(
        folder / f"small {name}", paredown.compress(folder / name, data=folder / "talks.parquet", **TALKERS[name])
    )


def test_fsdp_really_shards_and_ddp_does_not(folder):
    for rank in (0, 1):
        for name, share in json.loads((folder / f"held-{rank}.json").read_text()).items():
            tolerance = 0.01 if name in CASES else 0.03  # models of images have odd sizes, which split unevenly
            assert share == pytest.approx(1 if name.startswith("ddp") else 0.5, abs=tolerance)


def test_a_recipe_runs_under_torchrun(folder, tmp_path):
    assert_alike(folder / "recipe", paredown.run(folder / "recipe.yaml", output=tmp_path / "out"))
