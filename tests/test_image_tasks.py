"""Every image task, end to end: a toy learns it, is compressed, and is measured after a reload."""

import json

import pictures
import pytest
import torch
import transformers
from pictures import QUICK

import paredown

# Each one's figure, what chance would score, and the steps in which a toy learns to beat that by far.
TASKS = {
    "vit": ("accuracy", 1 / 6, 40),
    "distilled deit": ("accuracy", 1 / 6, 40),
    "clip": ("image_to_text_r1", 1 / 12, 60),
    "siglip": ("image_to_text_r1", 1 / 12, 80),
    "blip retrieval": ("image_to_text_r10", 0.1, 60),
    "blip captions": ("cider", 2.0, 80),
    "blip questions": ("vqa_accuracy", 1 / 3, 80),
    "blip pair": ("accuracy", 0.5, 50),
    "segmenter": ("miou", 0.15, 80),
}


def figures(record):
    return [next(iter(model["quality"].values())) for model in record["models"]]


@pytest.fixture(scope="module", params=TASKS)
def taught(request, tmp_path_factory):
    """The task's name, a toy that `finetune` has taught it, and the options that name its data."""
    name, folder = request.param, tmp_path_factory.mktemp("task")
    data = {
        "data": pictures.table(folder / "train.parquet", pictures.rows(name, 240)),
        "eval_data": pictures.table(folder / "test.parquet", pictures.rows(name, 48, seed=1)),
    }
    start = pictures.save(name, folder / "random")
    settings = {"learning_rate": 3e-3, "batch_size": 16, "train_embeddings": "on", "steps": TASKS[name][2]}
    return name, paredown.finetune(start, output=folder / "taught", **data, **settings, **QUICK), data


def test_a_toy_learns_its_task_and_keeps_it_when_it_is_compressed(taught, tmp_path):
    name, original, data = taught
    key, chance, _ = TASKS[name]
    random, learnt = (each[key] for each in figures(original.record))
    assert learnt > max(1.4 * chance, random)

    settings = {"steps": 12, "calibration_tokens": 3000, "trials": "off", "output": tmp_path / "small"}
    result = paredown.compress(original, keep="65%", **data, **settings, **QUICK)
    first, _, last = result.record["models"]
    assert 0.6 < last["parameters"] / first["parameters"] <= 0.65 and last["flops"] < 0.8 * first["flops"]
    assert figures(result.record)[-1][key] > (learnt + chance) / 2
    assert not any("failed" in note for note in result.record["notes"])

    again = paredown.evaluate(original, tmp_path / "small", data=data["eval_data"], **QUICK)
    assert figures(again)[1] == pytest.approx(figures(result.record)[-1], abs=1e-4)
    if last["stock"]:
        kind = getattr(transformers, json.loads((tmp_path / "small/config.json").read_text())["architectures"][0])
        model, found = kind.from_pretrained(tmp_path / "small", output_loading_info=True)
        assert not any(found.values()) and model.num_parameters() == last["parameters"]
    assert last["stock"] == (name not in ("blip pair", "segmenter"))


def test_an_uneven_student_is_repaired_and_then_distilled(taught, tmp_path):
    _, original, data = taught
    settings = data | QUICK | {"keep": "45%", "uneven": True, "effort": "fast", "calibration_tokens": 3000}
    repaired = paredown.prune(original, output=tmp_path / "small", **settings)
    only_cut = paredown.prune(original, no_repair=True, **settings)
    assert figures(repaired.record)[-1]["kl"] < figures(only_cut.record)[-1]["kl"]
    assert paredown.load(tmp_path / "small").num_parameters() == repaired.record["models"][-1]["parameters"]

    settings = data | QUICK | {"steps": 6, "attention_weight": 1, "hard_weight": 0.1}
    result = paredown.distill(tmp_path / "small", teacher=original, **settings)
    losses = result.record["training"]["history"]["losses"][0]
    assert len(losses) == 2 + 2 * len(result.record["models"][0]["layers"]) and losses["forward_kl"] > 0


def test_upop_searches_cuts_and_retrains(taught, tmp_path):
    _, original, data = taught
    settings = {"method": "upop", "search_steps": 6, "steps": 4, "batch_size": 8, "output": tmp_path / "small"}
    result = paredown.compress(original, keep="60%", **settings, **data, **QUICK)
    first, _, last = result.record["models"]
    assert 0.58 < last["parameters"] / first["parameters"] <= 0.6 and not last["stock"]
    assert result.record["training"]["loss"] == "cross_entropy"
    # The last validation of the search was of the masked model, and the first of retraining is of the saved one.
    masked, cut = (
        result.record["search"]["history"]["validation"][-1],
        result.record["training"]["history"]["validation"][0],
    )
    assert cut[1] == pytest.approx(masked[1], rel=1e-4)
    assert all(torch.isfinite(parameter).all() for parameter in paredown.load(tmp_path / "small").parameters())
