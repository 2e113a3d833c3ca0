"""Checkpoints as strangers bring them: saved in every way, broken, or hostile."""

import codecs
import json
import os
import re
import shutil

import chats
import families
import layouts
import pictures
import pytest
import torch
import toys
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import paredown
from paredown import ParedownError
from paredown.checkpoint.saving import Writer, in_stock_layout
from paredown.checkpoint.source import Source

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "a" * 64 + "\nsize 1234\n"
SECRET = "hf_" + "s3cret" * 6


@pytest.fixture
def model():
    return toys.make_llama()


@pytest.fixture
def folder(model, tokenizer, tmp_path):
    return toys.save(model, tokenizer, tmp_path / "我的 model v1.5 [a]*?")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))


def store(folder, tensors, kind, shards=1):
    """In place of the folder's weights. Returns the files."""
    (folder / "model.safetensors").unlink()
    stem, suffix = ("model", "safetensors") if kind == "safetensors" else ("pytorch_model", "bin")
    files = (
        [f"{stem}-{n + 1:05}-of-{shards:05}.{suffix}" for n in range(shards)] if shards > 1 else [f"{stem}.{suffix}"]
    )
    places = {name: files[number % shards] for number, name in enumerate(tensors)}
    for file in files:
        own = {name: tensor.detach() for name, tensor in tensors.items() if places[name] == file}
        if kind == "safetensors":
            save_file(own, folder / file)
        else:
            torch.save(own, folder / file, _use_new_zipfile_serialization=kind == "bin")
    if shards > 1:
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return [folder / file for file in files]


def resaved(location, output):
    """As the last stage of every job does."""
    source = Source(location)
    writer = Writer(output, stored_name=source.structure.family.stored_name)
    for group in source.structure.groups():
        writer.add(source.read(group))
    return writer.finish(source.structure.config, source)


def refusal(location, tmp_path):
    """It comes from what a job does before any work, and tells nothing of this machine."""
    with pytest.raises(ParedownError) as raised:
        source = Source(location)
        source.tokenizer, source.processor, source.read([])
    assert str(tmp_path.parent) not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("kind", ["safetensors", "bin", "old bin"])
def test_every_format_gives_the_same_model(kind, shards, model, folder, tmp_path):
    store(folder, dict(model.named_parameters()) if kind == "safetensors" else model.state_dict(), kind, shards)
    assert toys.same_weights(resaved(folder, tmp_path / "out").model, model)


def test_an_old_pickle_is_not_read_again_for_each_block(model, folder, monkeypatch):
    store(folder, model.state_dict(), "old bin")
    (source := Source(folder)).read([])
    monkeypatch.setattr(torch, "load", None)
    assert all(source.read(group) for group in source.structure.groups())


@pytest.mark.parametrize("stated", [None, "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
def test_the_files_decide_the_precision(stored, stated, model, folder):
    tensors = {name: p if name == "model.norm.weight" else p.to(stored) for name, p in model.named_parameters()}
    store(folder, tensors, "safetensors")
    edit(folder / "config.json", dtype=stated)
    source = Source(folder)
    assert source.dtype == stored and source.size == model.num_parameters() * stored.itemsize
    assert toys.same_weights(source.model, model.to(stored)) and source.model.config.dtype == stored


def test_a_trainers_checkpoint_with_boms_in_an_odd_path_is_pruned(model, folder, data, tmp_path):
    step = folder.rename(tmp_path / "checkpoint-20")
    folder.mkdir()
    step = step.rename(folder / step.name)
    (folder / "checkpoint-3").mkdir()
    assert "such as checkpoint-20" in refusal(folder, tmp_path)
    store(step, {f"_orig_mod.{name}": p for name, p in model.named_parameters()}, "safetensors")
    for name in ("training_args.bin", "optimizer.pt", "rng_state.pth"):
        (step / name).write_text("private")
    for file in (*step.glob("*.json"), *step.glob("*.jinja")):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    result = paredown.prune(step / "config.json", keep="75%", data=data, output=tmp_path / "out", **toys.QUICK)
    assert result.record["source"]["name"] == "checkpoint-20"
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == toys.TEMPLATE
    assert not {file.suffix for file in (tmp_path / "out").iterdir()} & {".bin", ".pt", ".pth"}


def test_a_chat_models_config_may_have_a_bom(tmp_path):
    file = chats.save("smolvlm", tmp_path / "in") / "config.json"
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    assert resaved(file.parent, tmp_path / "out").source.processor.tokenizer


def test_a_file_stands_for_its_folder_only_if_it_is_the_models_own(model, folder, tmp_path):
    assert toys.same_weights(paredown.load(folder / "model.safetensors"), model)
    assert "is not a folder" in refusal(shutil.copy(folder / "model.safetensors", folder / "ema.safetensors"), tmp_path)


@pytest.mark.parametrize("kept", [0.0001, 0.01, 0.9])
@pytest.mark.parametrize("kind", ["safetensors", "bin", "old bin"])
def test_a_truncated_shard_is_named(kind, kept, model, folder, tmp_path):
    file = store(folder, dict(model.named_parameters()), kind, 3)[1]
    os.truncate(file, int(file.stat().st_size * kept))
    assert f"{file.name} of {folder.name} cannot be read: it is truncated" in refusal(folder, tmp_path)


def test_a_missing_shard_is_named(model, folder, tmp_path):
    (file := store(folder, dict(model.named_parameters()), "safetensors", 3)[1]).unlink()
    assert f"lacks 1 of its 3 shards, such as {file.name}" in refusal(folder, tmp_path)
    (folder / "model.safetensors.index.json").unlink()
    assert "there is no model.safetensors.index.json" in refusal(folder, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensor: None, "1 missing tensors, such as"),
        (lambda tensor: tensor[1:], "has the shape"),
        (lambda tensor: tensor.index_fill(0, torch.tensor(3), torch.nan), "NaN or infinite"),
        (lambda tensor: tensor.index_fill(0, torch.tensor(3), -torch.inf), "NaN or infinite"),
    ],
)
@pytest.mark.parametrize("opaque", [False, True])
def test_a_bad_tensor_is_named_before_any_is_used(change, message, opaque, folder, tmp_path):
    name = "classifier.1.weight" if opaque else "model.layers.3.mlp.up_proj.weight"
    if opaque:
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=5)
        folder = pictures.save("vit", tmp_path / "resnet", transformers.ResNetForImageClassification(config))
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensors[name] = change(tensors[name])
    store(folder, {key: tensor for key, tensor in tensors.items() if tensor is not None}, "safetensors")
    found = refusal(folder, tmp_path)
    assert message in found and name in found


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "tokenizer_config.json", "config.json"])
def test_an_lfs_pointer_is_recognised(name, folder, tmp_path):
    (folder / name).write_text(POINTER)
    assert f"The {name} of {folder.name} is a Git LFS pointer" in refusal(folder, tmp_path)


def test_an_lfs_pointer_is_recognised_in_a_published_layout(tmp_path):
    (layouts.make_chatglm(tmp_path / "glm") / "tokenizer.model").write_text(POINTER)
    assert "tokenizer.model of glm is a Git LFS pointer" in refusal(tmp_path / "glm", tmp_path)


def test_an_error_page_in_place_of_the_weights_is_not_taken_for_a_truncation(folder, tmp_path):
    (folder / "model.safetensors").write_text("<!DOCTYPE html><title>Sign in</title>")
    assert "damaged, or holds no weights" in refusal(folder, tmp_path)


def test_gguf_is_recognised(folder, tmp_path):
    file = (folder / "model.safetensors").rename(folder / "Q4_K_M.gguf")
    assert all("GGUF format" in refusal(each, tmp_path) for each in (file, folder))


@pytest.mark.parametrize("settings", [{"quant_method": "awq"}, {"bits": 4, "group_size": 64}, None])
def test_a_quantized_source_is_recognised(settings, model, folder, tmp_path):
    store(folder, {name: p.to(torch.int8) for name, p in model.named_parameters()}, "safetensors")
    edit(folder / "config.json", **{"quantization_config": settings} if settings else {})
    assert "is already quantized" in refusal(folder, tmp_path)


class Touch:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_no_code(zipped, folder, tmp_path):
    (folder / "model.safetensors").unlink()
    torch.save({"a": Touch(tmp_path / "ran")}, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert "could run code" in refusal(folder, tmp_path) and not (tmp_path / "ran").exists()


def test_bundled_code_and_kernels_are_neither_used_nor_passed_on(model, folder, tmp_path):
    (folder / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    active = {"attn_implementation": "own/kernel", "transformers_weights": "other.safetensors"}
    edit(folder / "config.json", auto_map={"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"}, **active)
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.C", "own.C"]})
    edit(folder / "generation_config.json", custom_generate="own/generate")
    assert toys.same_weights(resaved(folder, tmp_path / "out").model, model)
    stock = in_stock_layout(Source(folder), tmp_path / "stock").folder  # which other programs are given
    for file in (*stock.iterdir(), *(tmp_path / "out").iterdir()):
        assert not any(word in file.read_bytes() for word in (b"own/", b"own.", b"other.safetensors"))
    assert not (tmp_path / "ran").exists()


def test_a_chat_template_runs_no_code(folder, tmp_path):
    code = f"cycler.__init__.__globals__.__builtins__.open({str(tmp_path / 'ran')!r}, 'w')"
    (folder / "chat_template.jinja").write_text("{{ " + code + " }}")
    with pytest.raises(ParedownError, match="template"):
        paredown.generate(folder, "The owl", device="cpu")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("shard", ["../other.safetensors", "{}/other.safetensors", "..\\other.safetensors", "LICENSE"])
def test_an_index_names_only_shards_in_its_own_folder(shard, model, folder, tmp_path):
    (folder / "model.safetensors").rename(tmp_path / "other.safetensors")
    places = dict.fromkeys(model.state_dict(), shard.format(tmp_path))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert "no weight file in its own folder" in refusal(folder, tmp_path)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("LICENSE", "../diary.txt"),
        ("vocab.txt", "../diary.txt"),
        ("NOTICE", ".git/config"),
        ("license.key", "../license.key"),
    ],
)
def test_a_link_to_a_private_file_is_refused(name, target, folder, tmp_path):
    (folder / target).parent.mkdir(exist_ok=True)
    (folder / target).write_text(SECRET)
    (folder / name).symlink_to(target)
    assert f"The {name} of {folder.name} is a link to an unrelated file" in refusal(folder, tmp_path)


def test_a_folder_of_links_to_another_model_is_read(model, folder, tmp_path):
    (folder / "LICENSE").write_text("Terms.")
    (links := tmp_path / "links").mkdir()
    for file in folder.iterdir():
        (links / file.name).symlink_to(file)
    assert toys.same_weights(resaved(links, tmp_path / "out").model, model)
    assert (tmp_path / "out" / "LICENSE").read_text() == "Terms."


@pytest.mark.parametrize("loaded", [False, True])
def test_no_path_or_token_reaches_the_output(loaded, model, folder, tmp_path):
    private = {"_name_or_path": str(folder), "tower": {"path": str(tmp_path / "a b")}, "token": "t0ken", "key": SECRET}
    edit(folder / "config.json", **private)
    edit(folder / "generation_config.json", **private)
    edit(
        folder / "tokenizer_config.json",
        name_or_path=str(folder),
        special_tokens_map_file=str(folder / "x"),
        key=SECRET,
    )
    source = Source(*((paredown.load(folder), AutoTokenizer.from_pretrained(folder)) if loaded else [folder]))
    (writer := Writer(tmp_path / "out")).add(dict(model.named_parameters()))
    writer.finish(source.structure.config, source)
    for file in (tmp_path / "out").iterdir():
        assert not any(word.encode() in file.read_bytes() for word in (str(tmp_path), SECRET, "t0ken")), file.name


def test_labels_that_look_like_settings_or_paths_are_kept(tmp_path):
    labels = ["token", "/m/01g317", "vocab", "layers", "_name_or_path", "auto_map"]
    named = {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}
    folder = toys.save(families.make("bert", **named), toys.make_wordpiece(), tmp_path / "in")
    config = resaved(folder, tmp_path / "out").model.config
    assert {key: getattr(config, key) for key in named} == named


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**9}, "sets num_hidden_layers to 1,000,000,000. The limit is 1,000"),
        ({"text_config": {"depths": [2, 10**9]}}, "sets depths to"),
        ({"num_labels": 10**9}, "sets num_labels to"),
        ({"head_dim": 10**12}, "sets head_dim to"),
        ({"num_attention_heads": 0}, "config.json"),
        ({"intermediate_size": -1}, "config.json"),
        ({"hidden_act": "os.system"}, "config.json"),
        ({"model_type": ["llama"]}, "is not valid"),
        ({"model_type": "timm_wrapper", "architecture": "hf-hub:own/model"}, "none of timm's own"),
    ],
    ids=str,
)
def test_an_absurd_config_is_refused_before_a_model_is_built(changes, message, folder, tmp_path):
    edit(folder / "config.json", **changes)
    assert message in refusal(folder, tmp_path)


@pytest.mark.parametrize("depth", [100, 100_000])
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "generation_config.json"])
def test_deep_nesting_is_refused(name, depth, folder, tmp_path):
    (folder / name).write_text('{"a":' * depth + "1" + "}" * depth)
    assert f"The {name} of {folder.name} is not valid: it is nested more than 64 deep" in refusal(folder, tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("net_kwargs: !!python/object/apply:os.mkdir [{}]", "is not Segmenter's"),
        ("net_kwargs:\n  n_layers: 1000000000", "sets n_layers to"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30)), "aliases"),
        ("[" * 5000, "is not Segmenter's"),
    ],
    ids=["code", "layers", "aliases", "nesting"],
)
def test_segmenters_yaml_is_only_data(text, message, tmp_path):
    (tmp_path / "variant.yml").write_text(text.format(tmp_path / "ran"))
    (tmp_path / "checkpoint.pth").touch()
    assert message in refusal(tmp_path, tmp_path) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["su", "yarn", "longrope"])
def test_phi3s_older_rope_keys_keep_their_meaning(kind, tokenizer, tmp_path):
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 3.0, 4.0]}
    rope = {"rope_type": "longrope", "rope_theta": 5e4, "original_max_position_embeddings": 16, **factors}
    model = families.make("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    file = toys.save(model, tokenizer, tmp_path / "in") / "config.json"
    published = {key: value for key, value in json.loads(file.read_bytes()).items() if key != "rope_parameters"}
    file.write_text(json.dumps(published | {"rope_theta": 5e4, "rope_scaling": {"type": kind, **factors}}))
    saved = resaved(file.parent, tmp_path / "out").model
    for ids in (toys.random_ids(), toys.random_ids(length=40)):
        torch.testing.assert_close(saved(ids).logits, model(ids).logits)


def test_the_advice_for_a_gemma_3_that_sees_works(tokenizer, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=families.make("gemma3_text").config.to_dict(), vision_config=vision)
    whole = transformers.Gemma3ForConditionalGeneration(config).eval()
    advice = refusal(toys.save(whole, tokenizer, tmp_path / "in"), tmp_path).partition("what this gives: ")[2]
    names = {"Gemma3ForCausalLM": transformers.Gemma3ForCausalLM, "NAME": tmp_path / "in"}
    saved = resaved(eval(advice, names), tmp_path / "out")
    assert toys.same_weights(saved.model.model, whole.model.language_model)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.model_type == "gemma3_text"


def test_a_token_under_any_key_and_a_path_in_a_list_are_left_out(folder, tmp_path):
    edit(folder / "tokenizer_config.json", access_token="hf_" + "x" * 34, trained_on=["/home/someone/diary.txt"])
    resaved(folder, tmp_path / "out")
    assert not re.search("hf_x|diary", (tmp_path / "out" / "tokenizer_config.json").read_text())


def test_files_may_be_links_to_their_namesakes_in_a_hidden_cache(model, folder, tmp_path):
    (folder / "LICENSE-MODEL").write_text("terms")
    cached = folder.rename(tmp_path / ".cache")
    folder.mkdir()
    for file in cached.iterdir():
        (folder / file.name).symlink_to(file)
    assert toys.same_weights(resaved(folder, tmp_path / "out").model, model)
