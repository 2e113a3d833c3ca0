import json
import math

import pytest
import torch
import toys
from toys import QUICK
from transformers import AutoModelForCausalLM

import paredown

PLAIN = {"quiet": True, "device": "cpu", "dtype": "float32"}


@torch.no_grad()
def test_the_figures_equal_those_of_plain_transformers(source, tokenizer, tmp_path):
    text = " ".join(toys.sentences(8, seed=7))
    (tmp_path / "a.txt").write_text(text)
    models = AutoModelForCausalLM.from_pretrained(source), toys.make_llama(seed=3)
    record = paredown.evaluate(*models, tokenizer=tokenizer, data=tmp_path / "a.txt", **PLAIN)
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    first, second = (model(ids, labels=ids) for model in models)
    p, q = (output.logits[0, :-1].double().softmax(-1) for output in (first, second))
    expected = {
        "loss": second.loss.item(),
        "perplexity": second.loss.exp().item(),
        "bits_per_byte": second.loss.item() * len(p) / math.log(2) / len(text.removeprefix("The")),
        "kl": (p * (p / q).log()).sum(-1).mean().item(),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).float().mean().item(),
    }
    assert record["models"][1]["quality"]["a.txt"] == pytest.approx(expected, rel=1e-4)
    assert record["models"][0]["perplexity"] == pytest.approx(first.loss.exp().item(), rel=1e-4)


def test_the_report_gives_the_figures_of_the_saved_folder_under_the_same_protocol(source, data, tmp_path):
    (held_out := tmp_path / "test.txt").write_text("\n".join(toys.sentences(200, seed=8)))
    job = paredown.compress(
        source, keep="60%", steps=5, data=data, eval_data=held_out, output=tmp_path / "out", **QUICK
    )
    assert json.loads((tmp_path / "out" / "paredown.json").read_text()) == json.loads(json.dumps(job.record))
    again = paredown.evaluate(source, tmp_path / "out", data=held_out, seq_len=64, eval_tokens=256, **PLAIN)
    assert again["protocol"]["held_out"]["test.txt"] == job.record["protocol"]["held_out"]["test.txt"]
    for index in (0, -1):
        assert again["models"][index]["quality"]["test.txt"] == job.record["models"][index]["quality"]["test.txt"]
    assert {"torch", "transformers", "paredown"} <= job.record["versions"].keys()


def test_another_window_length_shows_in_the_protocol(source, data):
    one, other = (paredown.evaluate(source, data=data, seq_len=length, **PLAIN)["protocol"] for length in (32, 64))
    assert (one["seq_len"], other["seq_len"]) == (32, 64)
    assert one["held_out"]["animals.txt"]["fingerprint"] != other["held_out"]["animals.txt"]["fingerprint"]


def test_models_with_different_tokenizers_are_compared_in_bits_per_byte(source, data, tmp_path):
    other = toys.save(toys.make_llama(), toys.make_tokenizer(seed=5), tmp_path)
    record = paredown.evaluate(source, other, data=data, seq_len=64, eval_tokens=500, **PLAIN)
    trained, untrained = (model["quality"]["animals.txt"] for model in record["models"])
    assert trained["bits_per_byte"] < 0.5 * untrained["bits_per_byte"]
    assert "kl" not in untrained
    assert "bits per byte" in record["notes"][0]


def test_without_data_the_first_model_writes_some(source, tmp_path):
    record = paredown.evaluate(source, source, eval_tokens=300, output=tmp_path, **PLAIN)
    assert record["models"][1]["quality"]["the model's own text"]["top1_agreement"] == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["paredown.json", "report.html"]


def test_names_stay_text_and_the_users_data_stays_out(source, tmp_path):
    path = tmp_path / "<img src=x> [a](b) | `c`.txt"
    path.write_text("\n".join(f"Confidential: {sentence}" for sentence in toys.sentences(500)))
    paredown.compress(source, keep="75%", steps=6, data=path, output=tmp_path / "out", **QUICK)
    page, card = ((tmp_path / "out" / name).read_text() for name in ("report.html", "README.md"))
    assert "&lt;img src=x&gt;" in page
    assert "<img" not in page
    assert r"\<img src=x\> \[a\](b) \| \`c\`" in card
    assert not any(b"Confidential" in file.read_bytes() for file in (tmp_path / "out").iterdir())
