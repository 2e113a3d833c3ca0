"""What the machine and other runs can do to a job, and what must never reach a folder that is shared."""

import errno
import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import toys
from test_delivery import contents, failing
from toys import QUICK

import paredown
from paredown import ParedownError, machine
from paredown.checkpoint.saving import Writer
from paredown.cli import main
from paredown.commands.cutting import CuttingStage
from paredown.commands.measuring import Measuring
from paredown.commands.training import TrainingStage
from paredown.errors import first_line, shareable
from paredown.hardware import choose_hardware

FAST = QUICK | {"effort": "fast"}
TOKEN = "hf_" + "aB3" * 12
# Each job dies in a fork of one process, which has imported everything. It prints how each ended.
KILLS = """
import json, os, signal, sys, paredown.commands.jobs, paredown.cli, pathlib
from paredown.checkpoint import saving
def dying(function, when, kind):
    def wrapped(*args):
        if when(*args):
            os.kill(os.getpid(), kind)
        return function(*args)
    return wrapped
for place, kind, arguments in json.loads(sys.argv[1]):
    if not (child := os.fork()):
        if place == "saving":
            saving.Writer.finish = dying(saving.Writer.finish, lambda writer, *_: not writer._flush(), kind)
        else:
            pathlib.Path.rename = dying(pathlib.Path.rename, lambda path, _: path.name == "output", kind)
        sys.argv[1:] = arguments
        paredown.cli.main()
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture
def prune(source, data, tmp_path):
    return lambda **options: paredown.prune(source, **{"data": data, "output": tmp_path / "out"} | FAST | options)


def test_a_second_run_is_refused_while_the_first_writes_the_folder(prune, tmp_path, monkeypatch):
    refusals, cut = [], CuttingStage.run

    def second():
        with pytest.raises(ParedownError, match="Another run is writing") as caught:
            prune(keep="50%", overwrite=True)
        refusals.append(caught.value)

    def meanwhile(*args):
        (thread := threading.Thread(target=second)).start()
        thread.join()
        return cut(*args)

    monkeypatch.setattr(CuttingStage, "run", meanwhile)
    assert prune(keep="75%").record["options"]["keep"] == "75%"
    assert len(refusals) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_killed_run_harms_no_earlier_result_and_blocks_no_later_one(prune, source, data, tmp_path, capsys):
    faults = {"a": ("saving", signal.SIGKILL), "b": ("renaming", signal.SIGKILL), "c": ("saving", signal.SIGTERM)}
    words = ["prune", str(source), "--keep", "50%", "--data", str(data), "--effort", "fast", "--overwrite", "-o"]
    before = {name: contents(prune(keep="75%", output=tmp_path / name).output) for name in faults}
    jobs = json.dumps([(*fault, [*words, str(tmp_path / name)]) for name, fault in faults.items()])
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run([sys.executable, "-c", KILLS, jobs], capture_output=True, text=True, env=environment)
    assert ended.stdout.split() == ["-9", "-9", "130"], ended.stderr
    assert not (tmp_path / "c.work").exists()
    assert not (tmp_path / "b").exists()
    with pytest.raises(ParedownError, match="already exists"):
        prune(keep="50%", output=tmp_path / "b")
    assert {name: contents(tmp_path / name) for name in faults} == before
    main([*words, str(tmp_path / "a")])
    assert f"unfinished work in {tmp_path / 'a.work' / 'run-'}" in capsys.readouterr().err


@pytest.mark.parametrize("room", [100, 20_000, 100_000])
def test_a_disk_that_fills_is_named_and_costs_nothing(room, prune, source, data, tmp_path, capsys, monkeypatch):
    """A limit on the size of files makes the libraries' own writes fail."""
    prune(keep="75%")
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    words = ["--data", str(data), "--effort", "fast", "-o", str(tmp_path / "out"), "--overwrite", "--quiet"]
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # which the limit would cut short
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(SystemExit, match="1"):
            main(["prune", str(source), "--keep", "90%", *words])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert capsys.readouterr().err.startswith("paredown: The disk is full")
    assert contents(tmp_path) == before


def test_a_disk_that_is_too_small_is_refused_before_the_work(prune, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(CuttingStage, "run", failing(AssertionError()))
    with pytest.raises(ParedownError, match="has 1 kB free"):
        prune(keep="75%")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "raised", "message"),
    [
        (lambda *_: torch.empty(2**58), ParedownError, "This machine ran out of memory"),
        (lambda *_: bytearray(2**60), ParedownError, "This machine ran out of memory"),
        (failing(torch.OutOfMemoryError("CUDA out of memory. Tried to")), ParedownError, "The GPU ran out of memory"),
        (failing(OSError(errno.EDQUOT, "over")), OSError, "The disk is full"),
    ],
)
def test_a_finished_stage_outlives_a_fault_and_is_not_repeated(
    fault, raised, message, source, data, tmp_path, monkeypatch
):
    options = FAST | {"keep": "50%", "steps": 2, "data": data, "output": tmp_path / "out", "resume": True}
    with monkeypatch.context() as patch, pytest.raises(raised, match=message) as caught:
        patch.setattr(TrainingStage, "run", fault)
        paredown.compress(source, **options)
    assert "--resume" in caught.value.__notes__[0]
    monkeypatch.setattr(CuttingStage, "run", failing(AssertionError("pruned again")))
    monkeypatch.setattr("paredown.commands.job.write_own", failing(AssertionError("wrote again")))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Measuring, "run", failing(KeyboardInterrupt()))
        paredown.compress(source, **options)
    monkeypatch.setattr(Writer, "add", failing(AssertionError("saved again")))
    assert [m["name"] for m in paredown.compress(source, **options).record["models"]][1:] == ["pruned", "recovered"]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_stage_whose_folder_was_deleted_is_made_again(source, data, tmp_path, monkeypatch):
    options = FAST | {"keep": "50%", "steps": 2, "data": data, "output": tmp_path / "out", "resume": True}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Measuring, "run", failing(KeyboardInterrupt()))
        paredown.compress(source, **options)
    (staging,) = tmp_path.glob("out.work/*/output")
    staging.rename(tmp_path / "taken")
    assert toys.same_weights(paredown.compress(source, **options).model, paredown.load(tmp_path / "taken"))


def test_no_token_text_or_folder_reaches_the_output_or_the_log(source, tmp_path, monkeypatch, capfd):
    (private := tmp_path / "Zelda Quimby").mkdir()
    chats = [{"question": f"Xylo{n} owes what?", "answer": text} for n, text in enumerate(toys.sentences(300))]
    (private / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("paredown.commands.measuring.find_needles", failing(RuntimeError(f"Bearer {TOKEN} failed")))
    options = FAST | {"keep": "50%", "steps": 2, "needle": "128", "quiet": False}
    result = paredown.compress(source, data=private / "chats.jsonl", output=private / "out", **options)
    assert "needle failed" in result.record["failure"]
    assert result.record["protocol"]["held_out"]["chats.jsonl"]["replies"]
    written = [file.read_bytes().decode("latin-1") for file in result.output.iterdir()]
    assert not re.findall(f"{TOKEN}|Xylo", "".join([*written, *capfd.readouterr()]))
    assert not re.findall(f"Quimby|{re.escape(str(source.parent))}", "".join(written))


@pytest.mark.parametrize(
    ("text", "shown", "shared"),
    [
        (f"Illegal header value b'Bearer {TOKEN}'", "Illegal header value b'Bearer ...'", "Illegal header value ..."),
        ("404 for https://me:secret@mirror/a?Sig=12", "404 for https://...@mirror/a?", "404 for a"),
        ("The model's label 'my diary' is unknown", None, "The model's label ... is unknown"),
        ("no such file: /home/Zelda Quimby/notes/a.txt", None, "no such file: a.txt"),
        (r"cannot open C:\Users\zelda\a.txt, sorry", None, "cannot open a.txt, sorry"),
    ],
)
def test_a_quoted_error_holds_no_secret(text, shown, shared):
    assert (first_line(OSError(text)), shareable(OSError(text))) == (shown or text, shared)


@pytest.mark.parametrize(
    ("groups", "files", "memory", "cores"),
    [
        ("0::/job/step", {"job/memory.max": "4000", "job/step/memory.max": "max", "job/cpu.max": "150 100"}, 4000, 2),
        ("0::/", {"memory.max": "max", "cpu.max": "max 100"}, None, None),
        ("4:memory:/docker/1", {"memory/memory.limit_in_bytes": "9000"}, 9000, None),
        ("1:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, None, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None, None),
    ],
)
def test_a_containers_limits_count(groups, files, memory, cores, tmp_path, monkeypatch):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_MOUNT", Path(tmp_path))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=10**9))
    assert (choose_hardware("cpu").memory(), machine.core_quota()) == (memory or 10**9, cores)


def test_a_model_that_exceeds_the_memory_still_answers(source, monkeypatch):
    options = {"raw": True, "max_new_tokens": 8, "device": "cpu", "dtype": "float32"}
    expected, wholes, place = (
        paredown.generate(source, "The cat", **options),
        [],
        paredown.checkpoint.source.Source.placed,
    )
    monkeypatch.setattr("paredown.hardware.ram", lambda: 100_000)
    monkeypatch.setattr("paredown.checkpoint.source.Source.placed", lambda *a: wholes.append(a[2]) or place(*a))
    assert paredown.generate(source, "The cat", **options) == expected
    assert wholes == [False]
