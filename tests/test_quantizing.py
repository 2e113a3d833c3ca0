"""Fewer bits for each weight, and zeros in place of some."""

import json

import chats
import families
import pictures
import pytest
import torch
import toys
import transformers
from safetensors.torch import load_file
from toys import QUICK

import paredown
from paredown import ParedownError
from paredown.checkpoint.source import Source
from paredown.deploy.rounding import to_four_bits, to_sparse
from paredown.options import PruneOptions
from paredown.pruning.shapes import Shapes

FAST = QUICK | {"speed": "off", "languages": "off", "needle": "off"}
KINDS = ["int8", "nf4", "w4a16"]


@pytest.fixture(scope="module")
def wide(tokenizer, tmp_path_factory):
    """Wide enough for nf4."""
    model = toys.make_llama(hidden_size=64, num_hidden_layers=3)
    return toys.save(toys.teach(model, tokenizer, steps=60), tokenizer, tmp_path_factory.mktemp("wide"))


def kl(result, model=-1):
    return next(iter(result.record["models"][model]["quality"].values()))["kl"]


def blocks(model):
    return [
        weight
        for name, weight in model.named_parameters()
        if weight.ndim == 2 and (".layers." in name or ".h." in name)
    ]


@pytest.mark.parametrize(
    "method", [lambda *a: to_four_bits(*a, 32), lambda *a: to_sparse(*a, 0.5), lambda *a: to_sparse(*a, "2:4")]
)
def test_the_other_weights_make_up_for_most_of_the_error(method):
    torch.manual_seed(0)
    inputs, weight = torch.randn(2000, 24) @ torch.randn(24, 160) + torch.randn(2000, 160), torch.randn(40, 160)
    plain, solved = ((inputs @ (method(weight, gram).weight - weight).T).norm() for gram in (None, inputs.T @ inputs))
    assert solved < 0.6 * plain


@pytest.mark.parametrize("kind", KINDS)
def test_a_quantized_model_is_smaller_and_opens_with_plain_transformers(kind, wide, data, tokenizer, tmp_path):
    result = paredown.quantize(wide, to=kind, data=data, output=tmp_path, **FAST | {"speed": "on"})
    before, after = result.record["models"]
    assert after["bytes"] == (tmp_path / "model.safetensors").stat().st_size < 0.55 * before["bytes"]
    assert after["parameters"] == before["parameters"] and 0 < kl(result) < 0.05 and after["speed"]["decode"]
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode
    inputs = tokenizer("The cat hides in the", return_tensors="pt")
    written = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generate(**inputs, max_new_tokens=3)
    assert paredown.generate(
        tmp_path, "The cat hides in the", raw=True, max_new_tokens=3, dtype="float32"
    ) == tokenizer.decode(written[0, -3:])
    assert (
        kind != "nf4"
        or json.loads((tmp_path / "config.json").read_text())["quantization_config"]["bnb_4bit_use_double_quant"]
    )
    with pytest.raises(ParedownError, match="already quantized"):
        paredown.prune(tmp_path, keep=0.5, **FAST)


def test_calibration_beats_plain_rounding_which_is_the_librarys(source, data, tmp_path):
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.utils import calculate_qparams

    plain = paredown.quantize(source, to="w4a16", data=data, no_repair=True, output=tmp_path, **FAST)
    assert kl(paredown.quantize(source, to="w4a16", data=data, **FAST)) < 0.67 * kl(plain)
    name = "model.layers.0.mlp.down_proj.weight"
    groups, arguments = (
        load_file(source / "model.safetensors")[name].view(32, -1, 32),
        QuantizationArgs(num_bits=4, group_size=32),
    )
    scales = calculate_qparams(groups.amin(2), groups.amax(2), arguments)[0]
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors")[f"{name}_scale"], scales)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("vit", "int8"), ("vit", "w4a16"), ("siglip", "nf4"), ("clip", "w4a16"), ("blip retrieval", "int8")],
)
def test_models_of_images_are_quantized_with_data_or_without(name, kind, tmp_path):
    data = pictures.table(tmp_path / "rows.parquet", pictures.rows(name, 60)) if name == "clip" else None
    result = paredown.quantize(
        pictures.save(name, tmp_path / "in"), to=kind, data=data, output=tmp_path / "out", **pictures.QUICK
    )
    assert result.record["models"][1]["bytes"] < 0.9 * result.record["models"][0]["bytes"] and kl(result) < 0.2
    assert Source(tmp_path / "out").quantization == kind and type(result.model).from_pretrained(tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "kind"), [*(("janus", kind) for kind in KINDS), ("llava", "w4a16"), ("smolvlm", "nf4")]
)
def test_chat_models_still_answer_and_draw(name, kind, tmp_path):
    data = pictures.table(tmp_path / "rows.parquet", chats.rows(40))
    options = chats.QUICK | {"speed": "off"} | ({"feature_model": "none"} if name == "janus" else {})
    result = paredown.quantize(
        chats.save(name, tmp_path / "in"), to=kind, data=data, output=tmp_path / "out", **options
    )
    figures = result.record["models"][1]["quality"]["rows.parquet"]
    assert 0 < figures["kl"] < 0.3 and (name != "janus" or 0 < figures["image_kl"] < 0.3)
    picture = pictures.draw(pictures.random.Random(0))[0]
    assert paredown.generate(result, "what is it?", image=picture, max_new_tokens=4)
    if name == "janus":
        model, processor = chats.stock(tmp_path / "out")
        inputs = processor(text="a red square", generation_mode="image", return_tensors="pt")
        assert model.generate(**inputs, generation_mode="image", do_sample=False).shape == (1, 16)
        assert pictures.Image.open(paredown.generate(result, "a red square", output=tmp_path / "a.png")).size == (
            16,
            16,
        )


@pytest.mark.parametrize("sparsity", ["50%", "2:4"])
def test_zeros_stay_zero_in_training_and_count_as_parameters(sparsity, source, data, tmp_path):
    sparse = paredown.prune(source, sparsity=sparsity, data=data, output=tmp_path, **FAST)
    assert kl(sparse) < 0.5 * kl(paredown.prune(source, sparsity=sparsity, data=data, no_repair=True, **FAST))
    assert len({model["parameters"] for model in sparse.record["models"]}) == 1
    trained = paredown.distill(tmp_path, teacher=source, data=data, steps=10, weight_decay=0.1, **FAST)
    for before, after in zip(blocks(sparse.model), blocks(trained.model), strict=True):
        assert (
            (before == 0).float().mean() == 0.5
            and torch.equal(before == 0, after == 0)
            and not torch.equal(before, after)
        )
        assert sparsity != "2:4" or ((before == 0).view(-1, 4).sum(1) == 2).all()
    paredown.quantize(
        tmp_path, to="w4a16", data=data, output=(packed := tmp_path.with_name(tmp_path.name + "-4")), **FAST
    )
    name = "model.layers.1.mlp.up_proj.weight"
    assert not Source(packed).read([name])[name][sparse.model.get_parameter(name) == 0].any()
    with pytest.raises(ParedownError, match="fill in the zeros"):
        paredown.finetune(tmp_path, data=data, lora=4, **FAST)


def test_gpt2s_transposed_layers_are_sparse_along_their_inputs(tokenizer, data):
    result = paredown.prune(families.make("gpt2"), tokenizer=tokenizer, sparsity="2:4", data=data, **FAST)
    assert all(((weight.T == 0).reshape(-1, 4).sum(1) == 2).all() for weight in blocks(result.model))
    with pytest.raises(ParedownError, match="Use nf4"):
        paredown.quantize(families.make("gpt2"), tokenizer=tokenizer, to="int8", **FAST)


def test_compress_runs_all_stages_in_turn(source, data, tmp_path):
    options = {"keep": "70%", "vocab_size": 300, "sparsity": 0.3, "quantize": "w4a16", "steps": 4}
    result = paredown.compress(source, data=data, output=tmp_path, **options, **FAST)
    names = [model["name"] for model in result.record["models"]]
    assert names == ["original", "pruned", "sparse", "recovered", "trimmed", "quantized"]
    trimmed, quantized = (model["quality"]["animals.txt"]["bits_per_byte"] for model in result.record["models"][-2:])
    assert quantized == pytest.approx(trimmed, rel=0.1) and Source(tmp_path).quantization == "w4a16"


def test_a_later_format_constrains_the_shape():
    with torch.device("meta"):
        structure = toys.structure_of(
            toys.make_llama(hidden_size=1024, intermediate_size=2048, num_attention_heads=16, num_hidden_layers=2)
        )

    def aligned(step, **options):
        shapes = Shapes(structure, PruneOptions(keep=0.6, **options)).candidates(2)
        return all(each.shape[field] % step == 0 for each in shapes for field in ("hidden_size", "intermediate_size"))

    assert aligned(128, quantize="w4a16") and aligned(256, export="gguf", gguf_type="q4_k_m") and not aligned(128)


def test_mistakes_are_named_before_any_work(source, tmp_path, monkeypatch):
    for message, run in {
        "No format was given": lambda: paredown.quantize(source),
        "is for --to w4a16": lambda: paredown.quantize(source, to="int8", no_repair=True),
        "needs a stock shape": lambda: paredown.compress(source, keep=0.5, uneven=True, quantize="int8"),
        "a pattern such as 2:4": lambda: paredown.prune(source, sparsity="4:2"),
        "logit_scale. Use w4a16": lambda: paredown.quantize(pictures.save("clip", tmp_path / "clip"), to="int8"),
        "is no stock model": lambda: paredown.quantize(pictures.save("segmenter", tmp_path), to="int8"),
    }.items():
        with pytest.raises(ParedownError, match=message):
            run()
    monkeypatch.setattr("paredown.errors.find_spec", lambda name: None if name == "bitsandbytes" else name)
    with pytest.raises(ParedownError, match=r"Run: pip install bitsandbytes$"):
        paredown.compress(source, keep=0.5, quantize="nf4")


def test_quantizing_leaves_image_splitting_as_it_is(tmp_path):
    source = chats.save("smolvlm", tmp_path / "in", processor=chats.make_processor("smolvlm", splits=True))
    paredown.quantize(source, to="int8", output=tmp_path / "out", speed="off", **chats.QUICK)
    assert Source(tmp_path / "out").processor.image_processor.do_image_splitting
