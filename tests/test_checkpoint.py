import json
import shutil
import subprocess
import sys

import families
import pytest
import torch
import toys
from safetensors.torch import load_file, save_file
from toys import QUICK
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import paredown
from paredown import ParedownError
from paredown.checkpoint.saving import Writer, copy_companions
from paredown.checkpoint.source import Source
from paredown.taps import Site, tap

LOAD_ALONE = """
import sys, torch
sys.modules["paredown"] = None  # importing it now fails
from transformers import AutoModelForCausalLM
model, found = AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
assert not any(found.values()), found
torch.save(model(torch.arange(12)[None]).logits, sys.argv[2])
"""


def save(model, source, folder):
    writer = Writer(folder)
    writer.add(dict(model.named_parameters()))
    return writer.finish(model.config, source).model


def test_a_moved_folder_loads_in_a_process_without_paredown(source, data, tmp_path):
    shape = {"intermediate_size": 48, "num_hidden_layers": 2}
    result = paredown.compress(source, **shape, steps=3, data=data, output=tmp_path / "out", **QUICK)
    moved = (tmp_path / "out").rename(tmp_path / "moved.v2")
    subprocess.run([sys.executable, "-c", LOAD_ALONE, moved, tmp_path / "logits"], check=True)
    torch.testing.assert_close(torch.load(tmp_path / "logits"), result.model(torch.arange(12)[None]).logits)
    assert shape.items() <= json.loads((moved / "config.json").read_text()).items()
    assert {file.suffix for file in moved.iterdir()} == {".json", ".safetensors", ".jinja", ".md", ".html"}
    for file in moved.iterdir():
        assert str(tmp_path.parent).encode() not in file.read_bytes()
        assert file.stat().st_mode == (moved / "config.json").stat().st_mode


@pytest.mark.parametrize("tied", [True, False])
def test_embeddings_stay_tied_or_untied_through_training(tied, tokenizer, data, tmp_path):
    model = toys.make_llama(tie_word_embeddings=tied)
    result = paredown.compress(model, tokenizer=tokenizer, keep="75%", steps=1, data=data, output=tmp_path, **QUICK)
    tensors = load_file(tmp_path / "model.safetensors")
    assert ("lm_head.weight" not in tensors) == tied == result.model.config.tie_word_embeddings
    assert (result.model.lm_head.weight is result.model.model.embed_tokens.weight) == tied
    assert result.record["models"][-1]["parameters"] == sum(tensor.numel() for tensor in tensors.values())


def test_template_stop_tokens_processor_and_licence_pass_through_every_stage(source, data, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    extras = {
        "generation_config.json": '{"eos_token_id": [0, 1], "temperature": 0.6}',  # transformers refuses to save this
        "preprocessor_config.json": '{"size": 3}',
        "LICENSE.txt": "Terms.",
    }
    for name, content in (extras | {"README.md": "---\nlicense: mit\n---\n", "train.py": ""}).items():
        (folder / name).write_text(content)
    paredown.prune(folder, keep="75%", data=data, output=tmp_path / "pruned", **QUICK)
    paredown.distill(tmp_path / "pruned", teacher=folder, steps=1, data=data, output=tmp_path / "out", **QUICK)
    assert {name: (tmp_path / "out" / name).read_text() for name in extras} == extras
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [0, 1]
    assert "license: mit" in (tmp_path / "out" / "README.md").read_text()
    assert not (tmp_path / "out" / "train.py").exists()
    chat = [{"role": "user", "content": "Grüße"}]
    before, after = (AutoTokenizer.from_pretrained(f).apply_chat_template(chat) for f in (folder, tmp_path / "out"))
    assert before == after


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("computed", ["float32", "bfloat16"])
def test_weights_keep_their_precision_whatever_the_work_is_done_in(stored, computed, source, tokenizer, data, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=stored)
    model.model.layers[0].mlp.up_proj.weight.data *= 300  # activations whose squares overflow fp16
    folder = toys.save(model, tokenizer, tmp_path / "source")
    result = paredown.compress(folder, keep="75%", steps=2, data=data, **QUICK | {"dtype": computed})
    assert all(weight.dtype == stored and weight.isfinite().all() for weight in result.model.parameters())
    assert torch.equal(result.model.lm_head.weight, model.lm_head.weight)
    assert all(model["quality"]["animals.txt"]["kl"] > 0 for model in result.record["models"][1:])


def test_a_model_that_was_cast_after_loading_is_saved(source, data):
    model = AutoModelForCausalLM.from_pretrained(source).half()  # its rotary frequencies are now rounded too
    assert paredown.prune(model, keep="75%", data=data, **QUICK).model.dtype == torch.float16


def test_rope_settings_are_written_for_older_readers_too(tokenizer, tmp_path):
    model = toys.make_llama(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5})
    reloaded = save(model, Source(model, tokenizer), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]) == (5e5, {"rope_type": "linear", "factor": 2.0})
    torch.testing.assert_close(reloaded(toys.random_ids()).logits, model(toys.random_ids()).logits)


@pytest.mark.parametrize(("layers", "kind"), [(3, "unexpected"), (5, "missing")])
def test_a_source_whose_config_miscounts_its_layers_is_refused(layers, kind, source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    with pytest.raises(ParedownError, match=f"{kind} tensors"):
        paredown.prune(folder, keep="75%", output=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_source_that_claims_a_tie_that_it_lacks_is_refused(tokenizer, tmp_path):
    folder = toys.save(toys.make_llama(tie_word_embeddings=False), tokenizer, tmp_path)
    toys.make_llama().config.save_pretrained(folder)
    with pytest.raises(ParedownError, match="tie_word_embeddings"):
        paredown.prune(folder, keep="75%")


def test_saving_refuses_a_tensor_that_a_reload_would_drop(source, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(source)
    model.model.layers[0].mlp.down_proj.bias = torch.nn.Parameter(torch.ones(32))
    with pytest.raises(ParedownError, match=r"down_proj\.bias"):
        save(model, Source(source), tmp_path)


def test_saving_notices_files_that_differ_from_the_model(source, tmp_path, monkeypatch):
    def damage(*arguments):
        copy_companions(*arguments)
        tensors = {name: 2 * t for name, t in load_file(tmp_path / "model.safetensors").items()}
        save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})

    monkeypatch.setattr("paredown.checkpoint.saving.copy_companions", damage)
    with pytest.raises(ParedownError, match="differs after a reload"):
        save(AutoModelForCausalLM.from_pretrained(source), Source(source), tmp_path)


def test_weights_that_are_not_finite_are_never_saved(source, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(source)
    model.model.norm.weight.data[3] = torch.nan
    with pytest.raises(ParedownError, match="not finite"):
        save(model, Source(source), tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["gpt2", "bert"])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_checkpoints_open_under_the_names_that_they_were_published_with(name, file, tmp_path):
    model = families.make(name)
    tensors = {key.removeprefix("transformer."): value.detach() for key, value in model.named_parameters()}
    tensors = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for key, t in tensors.items()
    }
    tensors["h.0.attn.bias" if name == "gpt2" else "bert.embeddings.position_ids"] = torch.ones(1, 4)
    (save_file if file.endswith("safetensors") else torch.save)(tensors, tmp_path / file)
    model.config.save_pretrained(tmp_path)
    assert toys.same_weights(paredown.load(tmp_path), model)


def test_a_truncated_shard_is_explained(source, tmp_path):
    file = shutil.copytree(source, tmp_path / "source") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ParedownError, match="cannot be read"):
        paredown.prune(file.parent, keep="75%")


def test_paging_holds_one_block_at_a_time(source):
    def present(model):
        return {name.split(".")[2] for name, p in model.named_parameters() if "layers" in name and not p.isnan().any()}

    seen = []
    taps = {Site(f"model.layers.{n}", "output"): lambda _: seen.append(present(model)) for n in range(4)}
    with Source(source).placed(toys.CPU, whole=False) as model, tap(model, taps):
        logits = model(toys.random_ids()).logits
    assert seen == [{"0"}, {"1"}, {"2"}, {"3"}]
    torch.testing.assert_close(logits, AutoModelForCausalLM.from_pretrained(source)(toys.random_ids()).logits)
