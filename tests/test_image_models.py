"""Shapes, files and options of the models that read images."""

import json
import re

import pictures
import pytest
import torch
import yaml
from pictures import COLOURS, QUICK
from safetensors.torch import load_file
from torch.nn import functional

import paredown
from paredown import ParedownError
from paredown.cli import main

FAST = QUICK | {"effort": "fast"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A function from a model's name to a table for it."""
    folder = tmp_path_factory.mktemp("tables")
    return lambda name: pictures.table(folder / f"{name}.parquet", pictures.rows(name, 60))


def prune(name, data, model=None, **options):
    return paredown.prune(model or pictures.make(name), data=data(name), **pictures.readers(name), **FAST | options)


@pytest.mark.parametrize("name", pictures.MODELS)
def test_inspect_predicts_the_saved_count(name, data):
    listed = paredown.inspect(pictures.make(name), keep="60%")
    assert all(0.57 <= shape["parameters"] / listed["parameters"] <= 0.6 for shape in listed["candidates"])
    assert prune(name, data, keep="60%").model.num_parameters() in [
        shape["parameters"] for shape in listed["candidates"]
    ]


@pytest.mark.parametrize("idle", ["vision", "text"])
def test_the_budget_is_taken_from_the_tower_that_does_nothing(idle, data):
    model = pictures.make("clip")
    for name, parameter in getattr(model, f"{idle}_model").encoder.named_parameters():
        parameter.data *= 1e-3 if "fc2" in name or "out_proj" in name else 1
    first, last = prune("clip", data, model, keep="80%").record["models"]
    changed = {part.split()[0] for part in first["parts"] if first["parts"][part] != last["parts"][part]}
    assert changed - {"other"} == {idle}


def test_uneven_takes_heads_from_cross_attention_that_does_nothing(data):
    model = pictures.make("blip retrieval")
    for layer in model.text_encoder.encoder.layer:
        layer.crossattention.output.dense.weight.data *= 1e-3
    blocks = prune("blip retrieval", data, model, keep="85%", num_hidden_layers=3, uneven=True).record["models"][-1][
        "uneven"
    ]
    assert sum(block["text_config.cross_heads"] for block in blocks["text"]) <= 4
    assert min(block["text_config.num_attention_heads"] for block in blocks["text"]) > 1


def test_the_user_is_told_when_uneven_would_lose_much_less(data):
    model = pictures.make("clip")
    for name, parameter in model.named_parameters():  # three of four heads do nothing, and a stock CLIP must keep them
        if name.endswith("out_proj.weight"):
            parameter.data[:, 8:] = 0
    stock, uneven = (
        prune("clip", data, model, keep="80%", uneven=uneven, effort="normal").record for uneven in (False, True)
    )
    assert any("--uneven would lose" in note for note in stock["notes"]) and not uneven["notes"]
    turned = [1 - next(iter(record["models"][-1]["quality"].values()))["image_cosine"] for record in (stock, uneven)]
    assert turned[1] < turned[0] / 2


def test_sizes_can_be_given_for_each_tower(data):
    first, last = prune("siglip", data, tower={"vision.keep": "50%", "text.keep_layers": "0,2"}).record["models"]
    vision = [sum(sum(block.values()) for block in model["layers"]["vision"]) for model in (first, last)]
    assert 0.4 < vision[1] / vision[0] < 0.51  # the share counts the norms too
    assert last["layers"]["text"] == first["layers"]["text"][:2]


def test_repair_of_siglips_pooling_head_beats_cutting_it(data):
    model = pictures.make("siglip")
    for layer in model.vision_model.encoder.layers:  # only the head's neurons matter
        layer.mlp.fc2.weight.data.zero_()
    shape = {"tower": "vision.intermediate_size=64", "calibration_tokens": 4000}
    cosines = [
        next(iter(prune("siglip", data, model, no_repair=only_cut, **shape).record["models"][-1]["quality"].values()))[
            "image_cosine"
        ]
        for only_cut in (False, True)
    ]
    assert 1 - cosines[0] < (1 - cosines[1]) / 4


def test_a_vit_is_stored_under_its_published_names_with_its_processor(data, tmp_path):
    source = pictures.save("vit", tmp_path / "vit")
    paredown.prune(
        source, intermediate_size=64, num_attention_heads=2, data=data("vit"), output=tmp_path / "small", **FAST
    )
    files = [tmp_path / "small", source]
    assert len({frozenset(load_file(folder / "model.safetensors")) for folder in files}) == 1
    assert len({(folder / "preprocessor_config.json").read_bytes() for folder in files}) == 1


@pytest.mark.parametrize("name", ["vit", "clip", "blip captions", "blip questions", "segmenter"])
def test_compression_needs_no_labels(name, tmp_path):
    rows = ({key: row[key] for key in row.keys() & {"image", "questions"}} for row in pictures.rows(name, 60))
    settings = {"data": pictures.table(tmp_path / "bare.parquet", rows), **pictures.readers(name), **FAST}
    record = paredown.compress(pictures.make(name), keep="50%", steps=16, no_repair=True, **settings).record
    (_, before), *_, (_, after) = record["training"]["history"]["validation"]
    assert after < before and set(record["models"][-1]["quality"]["bare.parquet"]) <= {
        "kl",
        "top1_agreement",
        "image_cosine",
        "text_cosine",
    }
    assert ("Writing data" in record["seconds"]) == name.startswith("blip")


def test_zero_shot_classes_come_from_a_file_and_all_of_them_compete(data, tmp_path):
    (classes := tmp_path / "classes.txt").write_text("\n".join(COLOURS))
    model, readers = pictures.make("clip"), pictures.readers("clip")
    settings = {"classes": classes, "class_prompt": "a {} square", "data": data("vit"), **QUICK}
    taught = paredown.finetune(model, steps=40, learning_rate=3e-3, train_embeddings="on", **readers, **settings)
    assert paredown.evaluate(taught, **settings)["models"][0]["accuracy"] > 0.9
    classes.write_text("\n".join(reversed(COLOURS)))
    assert paredown.evaluate(taught, **settings)["models"][0]["accuracy"] < 0.1


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_the_loss_on_captions_is_the_models_own(name):
    from test_upop import CPU, Source, to_scene

    source = Source(pictures.make(name), **pictures.readers(name))
    rows = (row | {"captions": [f"a {colour}"]} for row, colour in zip(pictures.rows(name, 4), COLOURS, strict=False))
    (batch,) = source.task.batches(source.encoder(12).encode(to_scene(row, None, "", None) for row in rows), CPU)
    loss = source.task.contrast(source.given_model, source.task.features(source.given_model, batch), batch)
    torch.testing.assert_close(loss / len(batch.labels), source.given_model(**batch.inputs, return_loss=True).loss)


def test_a_student_may_be_a_bare_config_and_models_are_evaluated_through_their_own_processors(data, tmp_path):
    teacher = pictures.save("vit", tmp_path / "vit")
    config = type(pictures.make("deit").config)(**pictures.MODELS["deit"][2] | {"id2label": {0: "x", 1: "y"}})
    student = paredown.distill(config, teacher=teacher, data=data("vit"), steps=2, **QUICK)
    assert student.model.config.id2label == dict(enumerate(COLOURS))
    other = pictures.save("vit", tmp_path / "other")
    processor = pictures.make_processor()
    processor.image_mean = [0.1] * 3
    processor.save_pretrained(other)
    assert (
        paredown.evaluate(teacher, other, data=data("vit"), **QUICK)["models"][1]["quality"]["vit.parquet"]["kl"] > 1e-3
    )
    student = paredown.distill(other, teacher=teacher, data=data("vit"), steps=2, **QUICK)
    assert list(student.processor.image_mean) == [0.5] * 3
    assert student.record["models"][1]["quality"]["vit.parquet"]["kl"] < 1e-6
    pictures.save("clip", tmp_path / "clip")
    processor.save_pretrained(other := pictures.save("clip", tmp_path / "other clip"))
    with pytest.raises(ParedownError, match="different image processors"):
        paredown.distill(other, teacher=tmp_path / "clip", data=data("clip"), steps=2, **QUICK)


@pytest.mark.parametrize(
    ("start", "head", "task"), [("deit", "segmenter", "segmenter"), ("blip captions", "pair", "blip pair")]
)
def test_a_new_head_starts_from_stock_weights(start, head, task, data, tmp_path):
    (classes := tmp_path / "classes.json").write_text(json.dumps([*COLOURS, "unlabelled"]))
    stock = pictures.make(start)
    settings = {
        "new_head": head,
        "classes": classes,
        "steps": 1,
        "learning_rate": 1e-9,
        "multi_scale": head == "segmenter",
    }
    folder = pictures.save(start, tmp_path / "stock", stock)
    result = paredown.finetune(folder, data=data(task), output=tmp_path / "new", **settings, **QUICK)
    new = paredown.load(tmp_path / "new")
    ours, theirs = (new.encoder, stock.deit) if head == "segmenter" else (new.text_encoder, stock.text_decoder.bert)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    if head == "segmenter":
        assert str(tmp_path) not in (tmp_path / "new/config.json").read_text()
        assert (new.config.num_labels, new.config.ignore_label) == (6, 6)
        assert "miou_multi_scale" in result.record["models"][-1]["quality"]["segmenter.parquet"]


@torch.no_grad()
def test_the_pair_head_tells_the_left_image_from_the_right():
    model, pixels, ids = pictures.make("blip pair"), torch.randn(2, 3, 16, 16), torch.tensor([[2, 7, 3]])
    assert not torch.allclose(model(pixels, ids).logits, model(pixels.flip(0), ids).logits, atol=1e-5)


@torch.no_grad()
def test_segmenter_is_read_from_its_authors_layout(tmp_path):
    torch.manual_seed(0)
    shapes = {"encoder.cls_token": (1, 1, 64), "encoder.pos_embed": (1, 5, 64), "decoder.cls_emb": (1, 3, 64)}
    shapes |= {"decoder.proj_patch": (64, 64), "decoder.proj_classes": (64, 64)}
    layers = {"encoder.patch_embed.proj": (64, 3, 4, 4), "encoder.head": (9, 64), "decoder.proj_dec": (64, 64)}
    layers |= {"encoder.norm": (64,), "decoder.decoder_norm": (64,), "decoder.mask_norm": (3,)}
    block = {
        "norm1": (64,),
        "norm2": (64,),
        "attn.qkv": (192, 64),
        "attn.proj": (64, 64),
        "mlp.fc1": (256, 64),
        "mlp.fc2": (64, 256),
    }
    layers |= {f"{tower}.blocks.0.{name}": shape for tower in ("encoder", "decoder") for name, shape in block.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    w = {name: torch.randn(shape) / 4 for name, shape in shapes.items()}
    net = {
        "d_model": 64,
        "n_heads": 2,
        "n_layers": 1,
        "n_cls": 3,
        "image_size": (8, 8),
        "patch_size": 4,
        "normalization": "vit",
    }
    variant = {
        "net_kwargs": net | {"decoder": {"name": "mask_transformer", "n_layers": 1}},
        "dataset_kwargs": {"dataset": "ade20k"},
    }
    (tmp_path / "variant.yml").write_text(yaml.dump(variant))
    torch.save({"model": w, "epoch": 3}, tmp_path / "checkpoint.pth")

    def apply(name, x):
        weight, bias = w[f"{name}.weight"], w[f"{name}.bias"]
        return x @ weight.T + bias if weight.ndim == 2 else functional.layer_norm(x, weight.shape, weight, bias)

    def through(name, x, heads):
        qkv = apply(f"{name}.attn.qkv", apply(f"{name}.norm1", x)).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + apply(f"{name}.attn.proj", functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2))
        return x + apply(f"{name}.mlp.fc2", functional.gelu(apply(f"{name}.mlp.fc1", apply(f"{name}.norm2", x))))

    pixels = torch.randn(1, 3, 8, 8)
    x = (
        functional.conv2d(pixels, w["encoder.patch_embed.proj.weight"], w["encoder.patch_embed.proj.bias"], 4)
        .flatten(2)
        .mT
    )
    x = apply(
        "encoder.norm",
        through("encoder.blocks.0", torch.cat([w["encoder.cls_token"], x], 1) + w["encoder.pos_embed"], 2),
    )
    x = torch.cat([apply("decoder.proj_dec", x[:, 1:]), w["decoder.cls_emb"]], 1)
    x = apply("decoder.decoder_norm", through("decoder.blocks.0", x, 1))
    cosines = functional.cosine_similarity(
        (x[:, :4] @ w["decoder.proj_patch"])[:, :, None], (x[:, 4:] @ w["decoder.proj_classes"])[:, None], -1
    )
    expected = functional.interpolate(
        apply("decoder.mask_norm", cosines).mT.reshape(1, 3, 2, 2), (8, 8), mode="bilinear"
    )
    model = paredown.load(tmp_path / "checkpoint.pth")
    torch.testing.assert_close(model(pixels).logits, expected, atol=1e-4, rtol=1e-4)
    assert model.config.ignore_label == 0 and paredown.inspect(tmp_path)["parameters"] == model.num_parameters()


def test_the_report_has_a_sweep_what_remains_and_counted_flops(data, tmp_path, capsys):
    source = pictures.save("blip captions", tmp_path / "blip")
    options = ["--keep", "60%", "--sweep", "80%,40%", "--effort", "fast", "--data", str(data("blip captions"))]
    main(["prune", str(source), *options, "-o", str(tmp_path / "small")])
    assert "MLP width (text)" in capsys.readouterr().out
    record, page = (
        json.loads((tmp_path / "small/paredown.json").read_text()),
        (tmp_path / "small/report.html").read_text(),
    )
    total = record["models"][0]["parameters"]
    assert [each["parameters"] / total for each in record["sweep"]] == pytest.approx([0.785, 0.385], abs=0.015)
    assert page.count("<circle") == 4 and len(re.findall("Share of (vision|text) (.*) kept", page)) == 5
    assert not any(colour in page for colour in COLOURS[1:4])  # no caption


def test_the_counter_and_inspect_agree_on_the_flops_of_a_vit(data):
    model = pictures.make("vit")
    counted = paredown.evaluate(model, data=data("vit"), **pictures.readers("vit"), **QUICK)["models"][0]["flops"]
    assert counted == paredown.inspect(model)["flops"] + 2 * 32 * (16 * 48 + 6)  # the patches and the classifier


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("clip", {"num_attention_heads": 2}, "exactly as wide.*--uneven lifts this"),
        ("vit", {"hidden_size": 16}, "keeps its width"),
        ("vit", {"tower": "vision.keep=50%"}, "has one"),
        ("clip", {"tower": "audio.keep=50%"}, "towers vision, text"),
        ("clip", {"tower": "text.keep=1%"}, "text tower cannot be cut"),
        ("clip", {"keep": "70%", "vocab_size": 20}, "--vocab-size does not apply"),
        ("vit", {"keep": "70%", "multi_scale": True}, "for segmentation"),
    ],
)
def test_mistakes_are_named(name, options, message, data):
    with pytest.raises(ParedownError, match=message):
        prune(name, data, **options)


def test_a_model_without_fitting_data_says_what_it_needs(data, source, tmp_path):
    folder = pictures.save("blip questions", tmp_path / "blip")
    with pytest.raises(ParedownError, match=r"cannot make its own data.*image, question"):
        paredown.compress(folder, keep="70%")
    with pytest.raises(ParedownError, match="no row with an image and a question"):
        paredown.compress(folder, keep="70%", data=data("vit"))
    (classes := tmp_path / "classes.txt").write_text("cat\ndog\n")
    with pytest.raises(ParedownError, match=r"lists 2 classes.*has 6"):
        prune("vit", data, keep="70%", classes=classes)
    with pytest.raises(ParedownError, match=r"--batch-size does not apply.*reads no images"):
        paredown.compress(source, keep="70%", batch_size=4)


def test_a_student_that_matches_no_features_is_still_taught_each_image_anew(data):
    teacher = paredown.finetune(
        pictures.make("vit"), data=data("vit"), steps=40, learning_rate=3e-3, **pictures.readers("vit"), **QUICK
    )
    student = type(teacher.model.config)(**pictures.MODELS["vit"][2] | {"patch_size": 8})
    result = paredown.distill(student, teacher=teacher, data=data("vit"), steps=60, **QUICK)
    assert result.record["training"]["cached_tokens"] == 0 and result.record["training"]["loss"] == "forward_kl"
    assert paredown.evaluate(result, data=data("vit"), **QUICK)["models"][0]["accuracy"] > 0.8


def test_a_recipe_runs_on_images_with_adapters(data, tmp_path):
    steps = [{"prune": {"keep": "70%", "effort": "fast"}}, *[{"distill": {"steps": 2, "lora": 2}}] * 2]
    steps.append({"eval": {"data": str(data("blip questions"))}})
    (recipe := tmp_path / "recipe.yaml").write_text(json.dumps({"version": 1, "steps": steps}))
    model = pictures.save("blip questions", tmp_path / "blip")
    result = paredown.run(recipe, model=model, data=data("blip questions"), output=tmp_path / "small", **QUICK)
    assert len(result.record["steps"]) >= 2 and result.record["training"]["setup"]["lora"] == 2
