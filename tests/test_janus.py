import base64
import io
import json
import random
import re

import chats
import pictures
import pytest
import torch
from PIL import Image

import paredown
from paredown import ParedownError, recipes
from paredown.checkpoint.source import Source
from paredown.cli import main
from paredown.commands.pictures import encoder_for
from paredown.commands.run import _job
from paredown.data.pictures import picture_of
from paredown.data.scenes import Scene, to_draw
from paredown.evaluation.drawings import clip_score, diversity, frechet_distance
from paredown.hardware import Hardware, choose_hardware
from paredown.options import DistillOptions
from paredown.tasks.talks import DRAWING

CPU = choose_hardware("cpu", "float32")
QUICK = chats.QUICK | {"feature_model": "none"}
SMALLER = {"num_hidden_layers": 2, "intermediate_size": 64}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chats.save("janus", tmp_path_factory.mktemp("janus"))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return pictures.table(tmp_path_factory.mktemp("data") / "squares.parquet", chats.rows(80))


def quality(record, model=-1):
    return next(iter(record["models"][model]["quality"].values()))


def published_config(width, vision, codes, **text):
    def part(kind, **params):
        return {"cls": kind, "params": params}

    aligner = {"depth": 2, "n_embed": width, "projector_type": "mlp_gelu"}
    return {
        "model_type": "multi_modality",
        "torch_dtype": "bfloat16",
        "vision_config": part("CLIPVisionTower", model_name="siglip_large_patch16_384", select_layer=-1, **vision),
        "aligner_config": part("MlpProjector", **aligner),
        "gen_vision_config": part("VQ-16", **codes),
        "gen_aligner_config": part("MlpProjector", **aligner),
        "gen_head_config": part("vision_head", image_token_embed=width, n_embed=width),
        "language_config": {"model_type": "llama", "hidden_size": width, **text},
    }


def publish_reader(folder, side):
    folder.mkdir()
    chats.make_tokenizer().backend_tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    pixels = {"image_size": side, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "image_processor_type": "VLM"}
    files = {"tokenizer_config": {}, "special_tokens_map": special, "preprocessor_config": pixels}
    for name, content in (files | {"processor_config": {"processor_class": "VLChatProcessor"}}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def in_published_names(model):
    """The way back, written apart from the reader's table."""
    tower, inner = "vision_model.vision_tower", model.model
    parts = {
        "language_model.model": inner.language_model,
        "language_model.lm_head": model.lm_head,
        "gen_embed": inner.generation_embeddings,
        "gen_head.output_mlp_projector": inner.generation_head.proj_out,
        "gen_head.vision_head": inner.generation_head.vision_head,
        f"{tower}.patch_embed.proj": inner.vision_model.embeddings.patch_embedding,
        f"{tower}.norm": inner.vision_model.post_layernorm,
    }
    for name, aligner in (("aligner", inner.aligner), ("gen_aligner", inner.generation_aligner)):
        parts |= {f"{name}.layers.0": aligner.fc1, f"{name}.layers.2": aligner.hidden_layers[0]}
    tensors = {f"{tower}.pos_embed": inner.vision_model.embeddings.position_embedding.weight[None]}
    tensors |= {f"{tower}.attn_pool.latent": torch.ones(1), "gen_vision_model.quantize.codebook_used": torch.ones(4)}
    for number, block in enumerate(inner.vision_model.encoder.layers):
        attention, at = block.self_attn, f"{tower}.blocks.{number}"
        parts |= {f"{at}.norm1": block.layer_norm1, f"{at}.norm2": block.layer_norm2, f"{at}.mlp": block.mlp}
        parts[f"{at}.attn.proj"] = attention.projection_layer
        for kind in ("weight", "bias"):
            tensors[f"{at}.attn.qkv.{kind}"] = torch.cat([attention.get_parameter(f"{x}_proj.{kind}") for x in "qkv"])
    words = {"up": "conv_blocks", "down": "conv_blocks", "block": "res", "block_1": "0", "attn_1": "1", "block_2": "2"}
    for name, tensor in inner.vqmodel.state_dict().items():
        tensors["gen_vision_model." + ".".join(words.get(word, word) for word in name.split("."))] = tensor
    return tensors | {f"{at}.{name}": t for at, part in parts.items() for name, t in part.state_dict().items()}


def test_teacher_forced_logits_and_our_own_drawing_give_the_greedy_codes_of_transformers(folder):
    source, prompts = Source(folder), ["a red square on the left", "blue"]
    model, eye = source.model, encoder_for(source, 64, DistillOptions(draw_share=1))
    expected = torch.stack([chats.stock_codes(model, source.processor, prompt) for prompt in prompts])
    assert len(expected.unique()) > 3
    assert torch.equal(source.task.draw(model, eye, prompts, CPU, guidance=5, temperature=0), expected)
    talks = eye.encode(map(to_draw, prompts))
    eye.written = {talk.key(): {"codes": codes} for talk, codes in zip(talks, expected.tolist(), strict=True)}
    (batch,) = source.task.batches(talks, CPU)
    logits = source.task.head(model, DRAWING)(source.task.features(model, batch))
    guided, free = logits.view(2, 2, 16, -1).unbind(1)
    assert torch.equal((free + 5 * (guided - free)).argmax(-1), expected)
    assert not torch.equal(guided.argmax(-1), expected)


def test_an_image_gets_the_codes_that_are_nearest_by_angle(folder):
    source, image = Source(folder), pictures.draw(random.Random(0))[0].resize((16, 16))
    model, eye = chats.stock(folder)[0], source.encoder(64)
    found = source.task.encode(model, eye, [picture_of(image)], CPU)
    codebook = model.model.vqmodel.quantize.embedding.weight
    codebook.data = torch.nn.functional.normalize(codebook.data)
    assert found[0].tolist() == model.model.vqmodel.encode(eye.tiles(image)).image_tokens.tolist()


def test_with_no_data_it_draws_its_own_and_both_abilities_survive_a_reload(folder, tmp_path):
    judge = pictures.save("clip", tmp_path / "judge")
    settings = {"steps": 25, "eval_samples": 12, "calibration_tokens": 8000, "output": tmp_path / "out", **SMALLER}
    result = paredown.compress(folder, hidden_size=48, feature_model=judge, **settings, **chats.QUICK)
    before, after = quality(result.record, 1), quality(result.record)
    assert after["image_kl"] < before["image_kl"]
    assert after["kl"] < before["kl"]
    assert after.keys() >= {"fid_to_first", "clip_score", "diversity"}
    model, processor = chats.stock(result.output)
    original = chats.stock(folder)[0].model.vqmodel.state_dict()
    assert all(torch.equal(tensor, original[name]) for name, tensor in model.model.vqmodel.state_dict().items())
    assert isinstance(chats.stock_answer(model, processor, Image.new("RGB", (9, 9)), "what?"), str)
    codes, file = chats.stock_codes(model, processor, "a red square"), tmp_path / "new/drawn.png"
    main(["generate", str(result.output), "a red square", "-o", str(file), "--temperature", "0", "--dtype", "float32"])
    pixels = (model.decode_image_tokens(codes[None])[0] * 127.5 + 127.5).round().clamp(0, 255)
    assert torch.equal(torch.frombuffer(bytearray(Image.open(file).tobytes()), dtype=torch.uint8), pixels.flatten())
    with pytest.raises(ParedownError, match="already exists"):
        paredown.generate(result, "a red square", output=file)
    page = (result.output / "report.html").read_text()
    assert "6 drawings, scored by judge" in page
    shown = re.findall(r'base64,([^"]+)"', page)
    assert len(shown) == 3 + 3 * 4
    assert Image.open(io.BytesIO(base64.b64decode(shown[-1]))).size == (192, 192)


@pytest.mark.parametrize(
    ("share", "terms"), [(0, {"forward_kl"}), (0.25, {"forward_kl", "image forward_kl"}), (1, {"image forward_kl"})]
)
def test_abilities_mix_in_their_share_or_one_is_kept_alone(share, terms, folder, table, tmp_path):
    settings = {"steps": 6, "draw_share": share, "cache": tmp_path / "cache", **SMALLER}
    history = paredown.compress(folder, data=table, **settings, **QUICK).record["training"]["history"]
    assert {term for step in history["losses"] for term in step} == terms
    assert history["counts"].get("image forward_kl", 0) / (2 * 16) == share * 6 * 8
    assert any((tmp_path / "cache").rglob("*.safetensors"))


def test_a_caption_is_the_answer_in_seeing_and_the_prompt_in_drawing(folder):
    eye = encoder_for(Source(folder), 64, DistillOptions())
    drawing, seeing = eye.encode([Scene((picture_of(Image.new("RGB", (8, 8))),), captions=("a secret",))])
    assert drawing.chats == ((("user", "a secret"),),)
    assert [role for chat in seeing.chats for role, text in chat if "secret" in text] == ["assistant"]


def test_a_few_prompts_are_enough_and_a_second_run_is_taught_from_the_cache(folder, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a red square\na blue square\n")
    bare = chats.make_config("janus", {"hidden_size": 32, "num_hidden_layers": 1}, tie_word_embeddings=True)
    settings = {"prompts": prompts, "steps": 8, "cache": tmp_path / "cache", "eval_samples": 4}
    first, second = (paredown.distill(bare, teacher=folder, **settings, **QUICK) for _ in range(2))
    assert list(first.record["protocol"]["held_out"]) == ["prompts.txt"]
    assert quality(first.record)["image_kl"] < quality(first.record, 1)["image_kl"]
    assert second.record["training"]["cached_tokens"] >= second.record["training"]["tokens"]
    assert second.record["training"]["history"]["losses"] == first.record["training"]["history"]["losses"]
    assert first.model.lm_head.weight is not first.model.get_input_embeddings().weight
    codebooks = (model.model.vqmodel.quantize.embedding.weight for model in (first.model, chats.stock(folder)[0]))
    assert torch.equal(*codebooks)


def test_a_student_may_have_its_special_tokens_at_other_ids_but_no_other_image_tokenizer(folder, table, tmp_path):
    order = [0, 1, 2, 9, 8, 7, 3, 4, 5, 6, *range(10, 448)]
    model = chats.make("janus", image_token_id=5)
    for matrix in (model.lm_head.weight, model.get_input_embeddings().weight):
        matrix.data = matrix.data[order]
    processor = chats.make_processor("janus", [chats.SPECIAL[old] for old in order[:10]])
    student = chats.save("janus", tmp_path / "a", model, processor)
    same = quality(paredown.distill(student, teacher=folder, data=table, steps=1, **QUICK).record, 1)
    assert max(same["kl"], same["image_kl"]) < 1e-6
    with pytest.raises(ParedownError, match="different image tokenizers"):
        paredown.distill(chats.save("janus", tmp_path / "b", chats.make("janus", seed=1)), teacher=folder, **QUICK)


def test_an_untied_checkpoint_without_the_flag_stays_untied_and_a_tied_one_tied(tmp_path):
    untied = chats.save("janus", tmp_path / "a")
    config = json.loads((untied / "config.json").read_text())
    del config["tie_word_embeddings"]
    (untied / "config.json").write_text(json.dumps(config))
    tied = chats.save("janus", tmp_path / "b", chats.make("janus", tie_word_embeddings=True))
    assert paredown.load(untied).num_parameters() - paredown.load(tied).num_parameters() == 448 * 64


def test_the_authors_layout_is_read_into_the_native_class(table, tmp_path):
    publish_reader(folder := tmp_path / "published", side=32)
    vision = {"image_size": 32, "width": 32, "layers": 2, "heads": 4}
    codes = {"n_embed": 4, "image_token_size": 24, "z_channels": 8, "base_channels": 32, "num_res_blocks": 1}
    text = {"num_hidden_layers": 2, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 448}
    (folder / "config.json").write_text(
        json.dumps(published_config(64, vision, codes, **text) | {"torch_dtype": "float32"})
    )
    (folder / "modeling_vlm.py").write_text("raise SystemExit")
    source = Source(folder)
    native = source.structure.kind(source.structure.config)
    for parameter in native.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    torch.save(in_published_names(native), folder / "pytorch_model.bin")
    torch.testing.assert_close(paredown.load(folder).state_dict(), native.state_dict(), rtol=0, atol=0)
    quick = QUICK | {"keep": "99%", "effort": "fast", "steps": 2}
    result = paredown.run("janus-pro-7b-half", model=folder, data=table, output=tmp_path / "out", **quick)
    model, processor = chats.stock(result.output)
    asked = processor.decode(chats.stock_inputs(processor, Image.new("RGB", (8, 8)), "a?", "b", "c?")["input_ids"][0])
    image = f"<begin_of_image>{'<image_placeholder>' * 4}<end_of_image>"
    assert asked.startswith("<s>You are a helpful")
    assert asked.endswith(f".\n\n<|User|>: {image}\na?\n\n<|Assistant|>: b</s><|User|>: c?\n\n<|Assistant|>:")
    assert isinstance(chats.stock_answer(model, processor, Image.new("RGB", (8, 8)), "what?"), str)
    assert len(chats.stock_codes(model, processor, "a square")) == 4


@pytest.mark.parametrize(("gigabytes", "adapters"), [(85, False), (42, True)])
def test_the_bundled_recipe_has_a_plan_that_fits_at_the_real_shape(gigabytes, adapters, tmp_path, monkeypatch):
    publish_reader(folder := tmp_path / "7b", side=384)
    codes, text = {"n_embed": 8, "image_token_size": 16384}, {"num_hidden_layers": 30, "vocab_size": 102400}
    config = published_config(4096, {"image_size": 384}, codes, max_position_embeddings=16384, **text)
    (folder / "config.json").write_text(json.dumps(config))
    gpu = Hardware(torch.device("meta"), torch.bfloat16, pass_tokens=8192)
    monkeypatch.setattr("paredown.commands.work.choose_hardware", lambda *_: gpu)
    monkeypatch.setattr(Hardware, "memory", lambda _: gigabytes * 10**9)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Ram", (), {"total": 6e10, "available": 5e10}))
    pruning, distilling = recipes.read_recipe(
        "janus-pro-7b-half", folder, None, tmp_path / "out", {"feature_model": "none"}
    ).steps
    original = Source(folder)
    assert round(original.structure.count() / 1e7) == 741
    job = _job(pruning, original, original)
    assert job.room.memory < gigabytes * 1e9
    for candidate in job.target.candidates:
        assert 0.42 <= candidate.parameters / original.structure.count() <= 0.45
        assert candidate.shape["text_config.hidden_size"] % 256 == 0
    largest = max(job.target.candidates, key=lambda candidate: candidate.parameters)
    student = original.foreseen(largest.shape)
    assert student.structure.count() == largest.parameters
    setup = _job(distilling, student, original).setup
    assert bool(setup.lora) == adapters
    assert 2 * (original.structure.count() + largest.parameters) < setup.memory < gigabytes * 1e9


def test_the_figures_of_drawings_follow_their_formulas():
    torch.manual_seed(0)
    cloud, axes = torch.randn(500, 6), torch.eye(4)
    assert frechet_distance(cloud + 2, cloud) == pytest.approx(6 * 2**2, rel=1e-3)
    assert clip_score(axes[:2], torch.stack([3 * axes[0], -axes[1]])) == pytest.approx(50)
    assert (diversity(axes), diversity(axes[[0, 0, 0]])) == pytest.approx((1, 0))


def test_real_images_are_the_reference_of_fid_and_a_wrong_feature_model_is_refused(folder, table, tmp_path):
    judge, other = (
        pictures.save("siglip", tmp_path / "judge"),
        chats.save("janus", tmp_path / "b", chats.make("janus", 1)),
    )
    record = paredown.evaluate(folder, folder, other, data=table, eval_samples=16, feature_model=judge, **chats.QUICK)
    assert quality(record, 0)["fid"] == quality(record, 1)["fid"] > 0
    assert quality(record, 1)["fid_to_first"] < 0.01 * quality(record, 2)["fid_to_first"]
    with pytest.raises(ParedownError, match="does not embed images and texts"):
        paredown.evaluate(folder, feature_model=pictures.save("vit", tmp_path / "vit"))


def test_inspect_lists_parts_that_are_empty_or_unlike_each_other(folder, capsys):
    main(["inspect", str(folder), "--keep", "80%"])
    assert "vqmodel" in capsys.readouterr().out
