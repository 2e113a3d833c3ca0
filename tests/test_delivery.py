import errno

import pytest
from toys import QUICK
from transformers import AutoModelForCausalLM

import paredown
from paredown import ParedownError


@pytest.fixture
def prune(source, data, tmp_path):
    return lambda **options: paredown.prune(source, **{"data": data, "output": tmp_path / "out"} | QUICK | options)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def failing(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def test_an_existing_folder_is_kept_unless_overwrite_is_given(prune, tmp_path):
    prune(keep="75%")
    before = contents(tmp_path)
    with pytest.raises(ParedownError, match="--overwrite"):
        prune(keep="50%")
    assert contents(tmp_path) == before
    prune(num_hidden_layers=1, overwrite=True)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.num_hidden_layers == 1
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_overwrite_never_removes_what_paredown_did_not_write(prune, tmp_path):
    prune(keep="75%")
    (tmp_path / "out" / "thesis.tex").write_text("years of work")
    with pytest.raises(ParedownError, match=r"thesis\.tex"):
        prune(keep="50%", overwrite=True)
    assert (tmp_path / "out" / "thesis.tex").exists()


@pytest.mark.parametrize("relative", [".", "inside", ".."])
def test_the_output_may_not_overlap_the_source(prune, source, relative):
    with pytest.raises(ParedownError, match="overlaps"):
        prune(keep="75%", output=source / relative, overwrite=True)


def test_a_failure_while_saving_leaves_the_earlier_result_and_nothing_else(prune, tmp_path, monkeypatch):
    prune(keep="75%")
    before = contents(tmp_path)
    monkeypatch.setattr("shutil.copyfile", failing(OSError(errno.ENOSPC, "No space left on device")))
    for output in (tmp_path / "out", tmp_path / "new" / "deep" / "out"):
        with pytest.raises(OSError, match="No space"):
            prune(keep="50%", output=output, overwrite=True)
    assert contents(tmp_path) == before


def test_an_interrupted_job_keeps_its_finished_stage_and_a_rerun_leaves_it(source, data, tmp_path, monkeypatch):
    options = {"keep": "75%", "steps": 1, "data": data, "output": tmp_path / "out"} | QUICK
    with monkeypatch.context() as patch:
        patch.setattr("paredown.distillation.recovery.fit", failing(KeyboardInterrupt()))
        with pytest.raises(KeyboardInterrupt) as caught:
            paredown.compress(source, **options)
    (kept,) = tmp_path.glob("out.work/*/pruned")
    assert str(kept) in caught.value.__notes__[-1]
    assert not (tmp_path / "out").exists()
    parameters = paredown.compress(source, **options).model.num_parameters()
    assert AutoModelForCausalLM.from_pretrained(kept).num_parameters() == parameters


def test_a_folder_that_is_taken_during_the_run_is_not_replaced(prune, tmp_path, monkeypatch):
    def take_it(*args):
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out" / "theirs").touch()
        return {}

    monkeypatch.setattr("paredown.commands.measuring.built_in", take_it)
    monkeypatch.setattr("paredown.commands.record.render_page", str)
    with pytest.raises(ParedownError, match="already exists"):
        prune(keep="75%")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["theirs"]
    assert list(tmp_path.glob("out.work/*/*/model.safetensors"))


def test_the_model_is_delivered_though_evaluation_fails(prune, tmp_path, monkeypatch):
    monkeypatch.setattr("paredown.commands.measuring.Exam.score", failing(RuntimeError("out of memory")))
    prune(keep="75%")
    assert (tmp_path / "out" / "model.safetensors").exists()
    assert "Evaluation failed, so figures are missing: out of memory" in (tmp_path / "out" / "report.html").read_text()
