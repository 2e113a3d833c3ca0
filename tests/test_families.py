"""One battery of whole commands over every family."""

import json
from dataclasses import replace

import families
import pytest
import torch
import toys
from toys import QUICK
from transformers import AutoTokenizer

import paredown
from paredown import ParedownError
from paredown.checkpoint.source import Source
from paredown.data.reading import read
from paredown.families import FAMILIES
from paredown.pruning.method import Pruning
from paredown.tasks import TASKS

EVERY_AXIS = {"num_hidden_layers": 3, "intermediate_size": 96, "hidden_size": 48, "num_attention_heads": 6}


@pytest.fixture(params=families.SETTINGS)
def model(request):
    return families.make(request.param)


@pytest.fixture
def prune(model, data):
    generates = model.can_generate()
    tokenizer = toys.make_qwen_tokenizer() if model.config.model_type == "qwen2" else toys.make_tokenizer()
    options = QUICK | {"own_tokens": 0, "calibration_tokens": 2000, "for_": "transformers", "data": data}
    tokenizer = tokenizer if generates else toys.make_wordpiece()
    return lambda command=paredown.prune, **changes: command(model, tokenizer=tokenizer, **options | changes)


def kl(result):
    return result.record["models"][-1]["quality"]["animals.txt"]["kl"]


def stock(model, folder):
    return TASKS[FAMILIES[model.config.model_type].task].loader.from_pretrained(folder, output_loading_info=True)


@torch.no_grad()
def test_every_axis_is_cut_and_repaired_and_the_folder_is_stock(model, prune, tmp_path):
    result = prune(**EVERY_AXIS, output=tmp_path)
    reloaded, found = stock(model, tmp_path)
    assert not any(found.values())
    assert EVERY_AXIS.items() <= toys.structure_of(reloaded).shape.items()
    assert (
        reloaded.num_parameters()
        == paredown.inspect(model, **EVERY_AXIS, for_="transformers")["candidates"][0]["parameters"]
    )
    assert kl(result) < 0.7 * kl(prune(**EVERY_AXIS, no_repair=True))
    assert (tmp_path / "hidden_basis.npy").exists() == bool(result.record["plan"]["bases"])
    if model.can_generate():
        ids, settings = toys.random_ids(1), {"min_new_tokens": 8, "max_new_tokens": 8}
        assert torch.equal(reloaded.generate(ids, **settings), reloaded.generate(ids, use_cache=False, **settings))


def test_a_trial_measures_what_the_saved_model_does(model, prune, monkeypatch):
    """The streams of calibration must be those of a stock model: its masks, positions, norms and head."""
    seen, choose = {}, Pruning._choose

    def watched(self, *arguments):
        choice = choose(self, *arguments)
        self.effort = replace(self.effort, finalists=2)  # so that the whole design is tried
        seen.update(kl=self._try(*choice, []), batches=self.task.batches(self.held_out, self.hardware))
        return choice

    monkeypatch.setattr(Pruning, "_choose", watched)
    smaller = prune(**EVERY_AXIS, no_repair=True).model
    total = count = 0
    for batch in seen["batches"]:
        before, after = (each(**batch.inputs).logits.log_softmax(-1) for each in (model, smaller))
        divergences = (before.exp() * (before - after)).sum(-1)
        total += (divergences[batch.scored] if model.can_generate() else divergences).sum().item()
        count += len(batch.labels)
    assert seen["kl"] == pytest.approx(total / count, rel=1e-3)


@torch.no_grad()
def test_reading_block_by_block_gives_the_same_model(model, prune, monkeypatch, tmp_path):
    whole = prune(**EVERY_AXIS, effort="fast")
    monkeypatch.setattr("paredown.commands.resources._SMALL", 0)
    monkeypatch.setattr("paredown.commands.job._PAGED_SHARD", 10_000)
    paged = prune(**EVERY_AXIS, effort="fast", output=tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) >= 3
    torch.testing.assert_close(paged.model.state_dict(), whole.model.state_dict(), atol=1e-4, rtol=1e-3)
    assert kl(paged) == pytest.approx(kl(whole), rel=1e-3)
    assert paged.record["models"][0].get("answers") == whole.record["models"][0].get("answers")


@torch.no_grad()
def test_an_uneven_model_is_opened_by_paredown_alone(model, prune, tmp_path):
    tower = toys.structure_of(model).tower
    model.get_parameter(f"{tower.prefix(1)}{tower.branch('mlp').output}.weight").data *= 0.01
    if norm := tower.branch("mlp").output_norm:
        model.get_parameter(f"{tower.prefix(1)}{norm}.weight").data.fill_(
            0.01 - toys.structure_of(model).family.norm_offset
        )
    result = prune(keep="75%", num_hidden_layers=4, hidden_size=64, uneven=True, effort="fast", output=tmp_path)
    widths = [block["intermediate_size"] for block in result.record["models"][-1]["uneven"]]
    assert widths[1] == min(widths) < max(widths)
    loaded = paredown.load(tmp_path)
    assert loaded.num_parameters() == result.record["models"][-1]["parameters"] <= 0.75 * model.num_parameters()
    assert torch.equal(loaded(toys.random_ids()).logits, result.model(toys.random_ids()).logits)
    if model.can_generate():
        ids, settings = toys.random_ids(1), {"min_new_tokens": 8, "max_new_tokens": 8}
        assert torch.equal(loaded.generate(ids, **settings), loaded.generate(ids, use_cache=False, **settings))
    with pytest.raises(RuntimeError):
        stock(model, tmp_path)


def test_compress_recovers_and_then_trims_the_vocabulary(model, prune, tmp_path):
    size = 288 if model.can_generate() else 128
    result = prune(
        paredown.compress, keep="60%", vocab_size=size, steps=20, effort="fast", no_repair=True, output=tmp_path
    )
    original, pruned, recovered, trimmed = result.record["models"]
    assert recovered["quality"]["animals.txt"]["kl"] < pruned["quality"]["animals.txt"]["kl"]
    reloaded, tokenizer = stock(model, tmp_path)[0], AutoTokenizer.from_pretrained(tmp_path)
    assert reloaded.num_parameters() == trimmed["parameters"] <= 0.6 * original["parameters"]
    assert len(tokenizer) == len(reloaded.get_input_embeddings().weight) == size
    assert not any("failed" in note for note in result.record["notes"])
    if model.can_generate():
        assert tokenizer.decode(tokenizer("猫 🐈 cat")["input_ids"]) == "猫 🐈 cat"


@pytest.mark.parametrize("name", ["llama, with biases", "qwen2", "gpt2"])
def test_rotation_wins_where_the_stream_lies_in_a_tilted_subspace(name, data):
    model = families.make(name, tie_word_embeddings=False)
    structure, basis = toys.structure_of(model), torch.linalg.qr(torch.randn(64, 24)).Q
    writers = ("embed", "wte", "wpe", *(branch.output for branch in structure.tower.branches))
    for key, parameter in model.named_parameters():
        if any(writer in key for writer in writers):
            axis = structure.weights[key].axes.index((("hidden",),))
            parameter.data = (parameter.data.movedim(axis, -1) @ basis @ basis.T).movedim(-1, axis).contiguous()
    heads = {"num_attention_heads": 4} if name == "gpt2" else {}
    for block in structure.blocks(model, structure.tower) if heads else ():
        block.attn.c_proj.weight.data[32:] = 0
    tokenizer = toys.make_qwen_tokenizer() if name == "qwen2" else toys.make_tokenizer()
    result = paredown.prune(
        model, tokenizer=tokenizer, hidden_size=32, **heads, for_="transformers", data=data, **QUICK
    )
    rotated, sliced = (trial["kl"] for trial in result.record["trials"])
    assert result.record["plan"]["bases"]
    assert max(rotated, kl(result)) < min(2e-3, 0.5 * sliced)


@pytest.mark.parametrize(
    ("name", "asked", "message"),
    [
        (
            "gpt2",
            {"num_attention_heads": 4},
            "exactly as wide as hidden_size.*--hidden-size 32 --num-attention-heads 4",
        ),
        ("bert", {"num_key_value_heads": 2}, "a bert config has none"),
        ("llama", {"num_attention_heads": 7}, "equally many of its 4 query heads.*nearest legal shape"),
        ("llama", {"num_attention_heads": 6}, "multiple of num_attention_heads"),
        ("qwen2", {"num_attention_heads": 4}, "llama.cpp.*--for transformers"),
        ("glm", {"num_key_value_heads": 1}, "llama.cpp.*--for transformers"),
        ("gemma3_text", {"keep_layers": "0,2,3"}, "llama.cpp would silently get wrong"),
        ("gemma3_text", {"num_hidden_layers": 1}, "one layer must have full attention"),
        ("mistral", {"hidden_size": 128}, "cannot add any"),
    ],
)
def test_a_shape_that_cannot_be_held_or_served_is_refused_with_the_reason(name, asked, message):
    with pytest.raises(ParedownError, match=message):
        paredown.inspect(families.make(name), **asked)
    if "llama.cpp" in message:
        assert paredown.inspect(families.make(name), **asked, **{"for": "transformers"})["candidates"]


@pytest.mark.parametrize("name", ["qwen2", "phi3", "glm", "gpt2", "bert"])
def test_by_default_heads_go_only_with_their_channels_where_a_runtime_needs_that(name):
    shapes = paredown.inspect(families.make(name), keep="40%")["candidates"]
    assert shapes
    assert all(shape["num_attention_heads"] * 8 == shape["hidden_size"] for shape in shapes)


def test_gemma_keeps_the_order_of_its_kinds_of_attention_unless_told_otherwise(tokenizer, data):
    model = families.make("gemma2")
    for name in ("post_attention_layernorm", "post_feedforward_layernorm"):
        model.model.layers[1].get_submodule(name).weight.data.fill_(-1)
    kept = [
        paredown.prune(model, tokenizer=tokenizer, num_hidden_layers=3, for_=target, effort="fast", data=data, **QUICK)
        for target in ("all", "transformers")
    ]
    assert [result.record["plan"]["layers"]["text"] for result in kept] == [[0, 1, 2], [0, 2, 3]]


def test_a_classifier_reads_labels_and_pairs_and_reports_accuracy(tmp_path):
    model, tokenizer = families.make("bert", id2label=dict(enumerate(toys.HOMES))), toys.make_wordpiece()
    rows = [{"sentence1": "Who is it?", "sentence2": text, "Label": text.split()[1]} for text in toys.sentences(2000)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = QUICK | {"own_tokens": None, "data": data, "eval_tokens": 2000}
    taught = paredown.finetune(model, tokenizer=tokenizer, steps=60, learning_rate=3e-3, **options)
    before, after = (entry["accuracy"] for entry in taught.record["models"])
    assert before < 0.4 < 0.9 < after
    assert paredown.prune(taught, keep="60%", **options).record["models"][-1]["accuracy"] > 0.9

    inputs = tokenizer(
        [row["sentence1"] for row in rows[:50]],
        [row["sentence2"] for row in rows[:50]],
        padding=True,
        return_tensors="pt",
    )
    (few := tmp_path / "few.jsonl").write_text("\n".join(map(json.dumps, rows[:50])))
    labels = torch.tensor([list(toys.HOMES).index(row["Label"]) for row in rows[:50]])
    figures = paredown.evaluate(model, tokenizer=tokenizer, data=few, dtype="float32")["models"][0]["quality"]
    assert figures["few.jsonl"]["loss"] == pytest.approx(model(**inputs, labels=labels).loss.item(), rel=1e-4)

    with pytest.raises(ParedownError, match=r"cannot write its own data.*label"):
        paredown.prune(taught, keep="60%")
    few.write_text('{"text": "The cat", "label": "horse"}')
    with pytest.raises(ParedownError, match="'horse'"):
        paredown.evaluate(taught, data=few)


def test_gemma_3_keeps_its_two_rotary_settings_and_its_token_without_a_row(data, tmp_path):
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 2e6},
    }
    model, tokenizer = families.make("gemma3_text", rope_parameters=rope), toys.make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    result = paredown.prune(model, tokenizer=tokenizer, vocab_size=288, data=data, output=tmp_path, **QUICK)
    assert result.model.config.rope_parameters == rope
    assert (result.model.config.vocab_size, result.tokenizer("<image>")["input_ids"]) == (288, [288])


def test_phi_3_keeps_its_long_rotary_factors_through_a_narrower_stream(data, tokenizer):
    rope = {"rope_type": "longrope", "short_factor": [1, 2, 3, 4], "long_factor": [2, 4, 6, 8], "rope_theta": 1e4}
    model = families.make("phi3", rope_parameters=rope, original_max_position_embeddings=100, num_key_value_heads=8)
    smaller = paredown.prune(model, tokenizer=tokenizer, hidden_size=32, data=data, **QUICK).model
    assert smaller.config.num_attention_heads == 4
    assert torch.equal(smaller.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq)


def test_a_model_too_large_to_write_asks_for_data_and_is_pruned_with_it(source, data, monkeypatch):
    monkeypatch.setattr("paredown.commands.resources._SMALL", 0)
    options = QUICK | {"own_tokens": None, "keep": "75%", "max_memory": "2650kB"}
    with pytest.raises(ParedownError, match=r"too large to write its own data.*--data"):
        paredown.prune(source, **options)
    assert paredown.prune(source, data=data, **options).record["data"]["own"]["tokens"] == 0


def test_labels_mean_the_same_however_a_table_spells_them(tmp_path):
    (data := tmp_path / "rows.csv").write_text("Text;Label\nthe cat;1\nthe dog;1.0\nthe fox; label_1\nthe owl;\n")
    encoder = Source(families.make("bert"), toys.make_wordpiece()).encoder(16)
    assert [sample.label for sample in encoder.encode(read(str(data), None).documents)] == [1, 1, 1, -1]
