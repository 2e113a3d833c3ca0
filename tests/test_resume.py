"""A run that is broken off and resumed ends with the very weights of an unbroken one."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import chats
import pytest
import torch
import toys
from filelock import FileLock
from toys import QUICK

import paredown
from paredown import ParedownError
from paredown.distillation.objective import Learning

OPTIONS = QUICK | {"keep": "50%", "effort": "fast", "no_repair": True, "steps": 14, "batch_tokens": 256}
KILLED = """
import json, os, signal, sys, torch, paredown
from paredown.training import checkpoints
torch.set_num_threads(int(sys.argv[3]))
write = checkpoints.Checkpoints._write
def write_and_die(self, folder, tensors):
    write(self, folder, tensors)
    if folder.name == "step-9":  # its tensors are there, but it is not whole
        os.kill(os.getpid(), signal.SIGKILL)
checkpoints.Checkpoints._write = write_and_die
paredown.compress(sys.argv[1], **json.loads(sys.argv[2]))
"""


@pytest.fixture
def steps(monkeypatch):
    """The steps that are made; and at `steps.stop`, Ctrl-C."""

    class Steps(list):
        stop = None

    def after_step(self, step, _):
        made.append(step)
        if len(made) == made.stop:
            os.kill(os.getpid(), signal.SIGINT)

    made = Steps()
    monkeypatch.setattr(Learning, "after_step", after_step)
    return made


@contextmanager
def interrupted(steps, after):
    steps.clear()
    steps.stop = after
    with pytest.raises(KeyboardInterrupt) as caught:
        yield
    assert "--resume" in caught.value.__notes__[0]
    steps.clear()
    steps.stop = None


@pytest.fixture(scope="module")
def unbroken(source, data):
    return paredown.compress(source, data=data, **OPTIONS)


def assert_same(found, expected):
    assert toys.same_weights(found.model, expected.model)
    histories = [result.record["training"]["history"] for result in (found, expected)]
    assert histories[0]["kept_step"] > 0
    assert json.dumps(histories[0] | {"clock": 0}) == json.dumps(histories[1] | {"clock": 0})


@pytest.mark.parametrize(
    "more",
    [
        {"dtype": "bfloat16", "long_len": 128, "batch_tokens": 2048, "steps": 20},
        {"hidden_size": 24, "keep": None, "hidden_weight": 1, "attention_weight": 1, "hard_weight": 0.1},
        {"on_policy": "50%", "easiest": "60%"},
        {"lora": 4, "train_embeddings": "on", "own_share": 1, "own_tokens": 600},  # so few that they are cached
    ],
)
def test_after_ctrl_c(more, source, data, tmp_path, steps):
    options = OPTIONS | {"data": data} | more
    expected = paredown.compress(source, **options)
    for after in (5, 4):
        with interrupted(steps, after):
            paredown.compress(source, output=tmp_path / "out", resume=True, **options)
    assert_same(paredown.compress(source, output=tmp_path / "out", resume=True, **options), expected)
    assert steps == list(range(10, options["steps"] + 1))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_ctrl_c_in_the_last_step_stops_too_and_loses_nothing(source, data, tmp_path, steps, unbroken):
    options = OPTIONS | {"data": data, "output": tmp_path / "out"}
    with interrupted(steps, 14):
        paredown.compress(source, **options)
    assert_same(paredown.compress(source, resume=True, **options), unbroken)
    assert not steps


def test_after_sigkill_in_the_middle_of_a_checkpoint(source, data, tmp_path, steps, unbroken):
    options = OPTIONS | {"data": str(data), "output": str(tmp_path / "out"), "save_every": 3}
    command = [sys.executable, "-c", KILLED, str(source), json.dumps(options), str(torch.get_num_threads())]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert sorted(path.name for path in tmp_path.glob("out.work/*/*/checkpoints/step-*")) == ["step-6", "step-9"]
    assert_same(paredown.compress(source, resume=True, **options), unbroken)
    assert steps[0] == 7


@pytest.mark.parametrize(
    ("full_at", "goes_on_at"), [("step-9", [7]), ("generation_config.json", [13]), ("README.md", [])]
)
def test_after_a_full_disk(full_at, goes_on_at, source, data, tmp_path, steps, unbroken, monkeypatch):
    options = OPTIONS | {"data": data, "output": tmp_path / "out", "save_every": 3}
    opened = open

    def open_or_fail(path, mode="r", *args, **kwargs):
        if steps and "w" in mode and full_at in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        return opened(path, mode, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises((OSError, ParedownError), match="No space left"):
        patch.setattr("io.open", open_or_fail)
        patch.setattr("builtins.open", open_or_fail)
        paredown.compress(source, **options)
    steps.clear()
    assert_same(paredown.compress(source, resume=True, **options), unbroken)
    assert steps[:1] == goes_on_at


def test_only_the_same_run_is_resumed_and_nothing_is_lost_by_asking(source, data, tmp_path, steps, unbroken):
    options = OPTIONS | {"data": data, "output": tmp_path / "out", "resume": True}
    with interrupted(steps, 3):
        paredown.compress(source, **options)
    (other := tmp_path / "other.txt").write_text(data.read_text() + "One more line.")
    changed = paredown.load(source)
    changed.model.norm.weight.data = changed.model.norm.weight.data + 1
    for model, change, message in [
        (source, {"steps": 15}, r"differs in --steps \(14, and now 15\)"),
        (source, {"data": other}, "differs in the data"),
        (changed, {}, "differs in the model"),
    ]:
        with pytest.raises(ParedownError, match=message):
            paredown.compress(model, **options | change)
    with FileLock(tmp_path / "out.work" / "paredown.lock"), pytest.raises(ParedownError, match="Another run"):
        paredown.compress(source, **options)
    (tmp_path / "moved").mkdir()
    moved = shutil.copy(data, tmp_path / "moved")
    assert_same(paredown.compress(source, **options | {"data": moved, "activation_checkpointing": "on"}), unbroken)
    assert steps[0] == 4


def test_a_recipe_goes_on_within_its_step(source, data, tmp_path, steps):
    recipe = tmp_path / "recipe.yaml"
    stages = [{"distill": {"steps": 6, "temperature": 2}}, {"distill": {"steps": 6}}, {"finetune": {"steps": 6}}]
    pruning = {"prune": {"keep": "50%", "effort": "fast", "no_repair": True}}
    recipe.write_text(json.dumps({"version": 1, "steps": [pruning, *stages]}))
    options = QUICK | {"model": source, "data": data, "batch_tokens": 256}
    expected = paredown.run(recipe, output=tmp_path / "whole", **options)
    for after in (9, 5):  # in the third step, and then in the last
        with interrupted(steps, after):
            paredown.run(recipe, output=tmp_path / "out", resume=True, **options)
    found = paredown.run(recipe, output=tmp_path / "out", resume=True, **options)
    assert_same(found, expected)
    assert steps == [3, 4, 5, 6] and len(found.record["steps"]) == 3
    assert not (tmp_path / "out.work").exists()


@pytest.mark.parametrize("vision", ["on", "off"])
def test_janus_resumes_with_the_drawings_and_answers_that_it_has_written(vision, steps, tmp_path, monkeypatch):
    folder = chats.save("janus", tmp_path / "janus")
    options = chats.QUICK | {"intermediate_size": 32, "no_repair": True, "steps": 5, "eval_samples": 4}
    options |= {"feature_model": "none", "train_vision": vision, "calibration_tokens": 3000, "max_samples": 40}
    unbroken = paredown.compress(folder, **options)
    with interrupted(steps, after=2):
        paredown.compress(folder, output=tmp_path / "out", **options)
    monkeypatch.setattr("paredown.tasks.drawing.Drawing.complete", None)
    assert_same(paredown.compress(folder, output=tmp_path / "out", resume=True, **options), unbroken)
    assert steps == [3, 4, 5]
