"""A LoRA adapter on a base, against what peft itself computes."""

import copy
import json

import chats
import families
import layouts
import peft
import pictures
import pytest
import torch
import toys
import transformers
from safetensors.torch import load_file, save_file
from test_sources import edit, refusal, resaved
from transformers import AutoModelForCausalLM, AutoTokenizer

import paredown
from paredown import ParedownError
from paredown.checkpoint.saving import in_stock_layout
from paredown.checkpoint.source import Source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
LINEAR = ["q_proj", "v_proj", "down_proj"]
IDS = toys.random_ids()


def trained(model, folder, **settings):
    """A PeftModel whose trained parameters have all moved, saved in the folder."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": LINEAR} | settings)
    adapted = peft.get_peft_model(model, config).eval()
    for parameter in adapted.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained(folder)
    return adapted


def on_disk(model, tokenizer, tmp_path):
    return type(model).from_pretrained(toys.save(model, tokenizer, tmp_path / "base"))


@pytest.fixture
def adapter(tokenizer, tmp_path):
    trained(on_disk(toys.make_llama(), tokenizer, tmp_path), tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*proj": 40}}),
        ("llama", {"use_dora": True, "layers_to_transform": [1, 2]}),
        ("llama, with biases", {"bias": "all", "lora_bias": True}),
        ("qwen2", {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
        ("qwen2", {"target_modules": ["embed_tokens"], "use_dora": True}),
        ("qwen2", {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
        ("bert", {"target_modules": ["query"], "task_type": "SEQ_CLS"}),
    ],
    ids=str,
)
def test_it_equals_pefts_merge(family, settings, tokenizer, tmp_path):
    adapted = trained(on_disk(families.make(family), tokenizer, tmp_path), tmp_path / "adapter", **settings)
    before = copy.deepcopy(adapted)
    found = [Source(each).model.state_dict() for each in (tmp_path / "adapter", adapted)]
    assert toys.same_weights(adapted, before), "the user's own is left alone"
    expected = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(found, [expected] * 2)


@pytest.mark.parametrize(
    ("settings", "tied"),
    [
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
    ids=str,
)
def test_tied_embeddings_compute_what_was_trained(settings, tied, tokenizer, tmp_path):
    adapted = trained(on_disk(toys.make_llama(), tokenizer, tmp_path), tmp_path / "adapter", **settings)
    for number, each in enumerate((tmp_path / "adapter", adapted)):
        model = resaved(each, tmp_path / f"out{number}").model
        torch.testing.assert_close(model(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=1e-4)
        assert model.config.tie_word_embeddings == tied


def test_a_half_precision_base_keeps_its_precision(tokenizer, tmp_path):
    adapted = trained(on_disk(toys.make_llama().bfloat16(), tokenizer, tmp_path), tmp_path / "adapter")
    expected = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(paredown.load(tmp_path / "adapter").state_dict(), expected)


def test_an_adapter_that_transformers_loaded_is_merged_too(adapter):
    loaded = AutoModelForCausalLM.from_pretrained(adapter)
    torch.testing.assert_close(Source(loaded).model.state_dict(), paredown.load(adapter).state_dict())


def test_it_is_pruned_with_its_own_tokens_template_and_licence(data, tmp_path):
    tokenizer = toys.make_tokenizer()
    model = on_disk(toys.make_llama(), tokenizer, tmp_path)
    tokenizer.add_tokens(["<|tool|>"], special_tokens=True)
    tokenizer.chat_template = "<|tool|>" + toys.TEMPLATE
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = trained(model, folder := tmp_path / "adapter")
    tokenizer.save_pretrained(folder)
    (tmp_path / "base" / "README.md").write_text("---\nlicense: mit\n---\n")
    for each in (tmp_path / "base", folder):
        (each / "LICENSE").write_text(each.name)
    with Source(folder).placed(toys.CPU, whole=False) as paged:
        torch.testing.assert_close(paged(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=1e-4)
    result = paredown.prune(folder, keep="75%", data=data, output=(output := tmp_path / "out"), **toys.QUICK)
    assert result.model.config.vocab_size == toys.VOCAB + 1 and result.model.config.tie_word_embeddings
    assert (
        AutoTokenizer.from_pretrained(output).apply_chat_template([{"role": "user", "content": ""}])["input_ids"][0]
        == toys.VOCAB
    )
    assert [(output / name).read_text() for name in ("LICENSE", "LICENSE-adapter")] == ["base", "adapter"]
    assert "license: mit" in (output / "README.md").read_text() and not list(output.glob("adapter*"))
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in output.iterdir())


def test_a_template_alone_replaces_that_of_the_base(adapter):
    (adapter / "chat_template.jinja").write_text("own")
    assert Source(adapter).tokenizer.chat_template == "own"


def test_a_token_without_an_embedding_is_refused(adapter, tmp_path):
    (tokenizer := toys.make_tokenizer()).add_special_tokens({"eos_token": "<|stop|>"})
    tokenizer.save_pretrained(adapter)
    assert "adds <|stop|>" in refusal(adapter, tmp_path)


def test_it_is_not_taken_for_its_base(adapter, tmp_path):

    source, base = Source(adapter / "adapter_model.safetensors"), Source(tmp_path / "base")
    assert source.fingerprint != base.fingerprint and source.paths == [str(adapter), str(tmp_path / "base")]
    stock = in_stock_layout(source, tmp_path / "stock")  # which the converters and quantizers read
    assert toys.same_weights(AutoModelForCausalLM.from_pretrained(stock.weight_files()[0].parent), source.model)


@pytest.mark.parametrize("kind", ["bert", "vit"])
def test_its_head_makes_a_classifier_of_a_pretrained_encoder(kind, tmp_path):
    if kind == "bert":
        transformers.BertForPreTraining(families.make("bert").config).save_pretrained(tmp_path / "base")
        model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    else:
        transformers.ViTModel(pictures.make("vit").config).save_pretrained(tmp_path / "base")
        model = transformers.ViTForImageClassification.from_pretrained(tmp_path / "base", num_labels=3)
    adapted = trained(model, tmp_path / "adapter", target_modules=["query", "q_proj"], modules_to_save=["classifier"])
    (tmp_path / "adapter" / "config.json").write_text(json.dumps({"id2label": {0: "a", 1: "b", 2: "c"}}))
    found = paredown.load(tmp_path / "adapter")
    torch.testing.assert_close(found.state_dict(), adapted.merge_and_unload().state_dict())
    assert found.config.label2id == {"a": 0, "b": 1, "c": 2}


def test_an_opaque_classifier_takes_one_on_its_convolutions(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=5)
    (kind := transformers.ResNetForImageClassification)(config).save_pretrained(tmp_path / "base")
    model = kind.from_pretrained(tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True)
    adapted = trained(model, tmp_path / "adapter", target_modules=["convolution"], modules_to_save=["classifier"])
    torch.testing.assert_close(
        paredown.load(tmp_path / "adapter").state_dict(), adapted.merge_and_unload().state_dict()
    )


@pytest.mark.parametrize("name", ["smolvlm", "llava"])
def test_a_chat_model_that_sees_takes_one_in_both_towers(name, tmp_path):
    model = type(chats.make(name)).from_pretrained(chats.save(name, tmp_path / "base"))
    adapted = trained(model, tmp_path / "adapter", target_modules=["q_proj"])
    found = resaved(tmp_path / "adapter", tmp_path / "out").model.state_dict()
    torch.testing.assert_close(found, Source(adapted.merge_and_unload()).model.state_dict())


@pytest.mark.parametrize(
    ("make", "logits", "layer"),
    [
        (layouts.make_chatglm, layouts.chatglm_logits, "transformer.encoder.layers.1.self_attention.query_key_value"),
        (layouts.make_internlm2, layouts.internlm2_logits, "model.layers.1.attention.wqkv"),
    ],
    ids=["chatglm", "internlm2"],
)
def test_one_for_a_published_layout_has_the_published_names(make, logits, layer, tmp_path):
    base, merged = (make(tmp_path / name, torch_dtype="float32") for name in ("base", "merged"))
    weights = layouts.read_weights(base)
    down, up = torch.randn(2, weights[f"{layer}.weight"].shape[1]), torch.randn(len(weights[f"{layer}.weight"]), 2) / 50
    peft.LoraConfig(r=2, lora_alpha=6, base_model_name_or_path="../base").save_pretrained(tmp_path / "adapter")
    tensors = {f"base_model.model.{layer}.lora_A.weight": down, f"base_model.model.{layer}.lora_B.weight": up}
    torch.save(tensors, tmp_path / "adapter" / "adapter_model.bin")
    for file in merged.glob("*.safetensors"):
        file.unlink()
    save_file(weights | {f"{layer}.weight": weights[f"{layer}.weight"] + 3 * up @ down}, merged / "model.safetensors")
    found = resaved(tmp_path / "adapter", tmp_path / "out").model
    torch.testing.assert_close(found(IDS).logits, logits(merged, IDS), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": "./C:\\Users\\me\\llama"}, "its base llama cannot be found"),
        ({"peft_type": "IA3"}, "of the type IA3"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights"),
        ({"layer_replication": [[0, 2], [1, 4]]}, "sets layer_replication"),
        ({"trainable_token_indices": [1]}, "sets trainable_token_indices"),
        ({"alora_invocation_tokens": [1]}, "sets alora_invocation_tokens"),
        ({"use_dora": True}, "lacks some of its tensors"),
        ({"r": 8}, "the rank 8, and its tensors have 4"),
        ({"lora_alpha": "big"}, "adapter_config.json of adapter is not valid"),
        ({"base_model_name_or_path": None}, "names no base"),
        (
            {"base_model_name_or_path": "/mnt/me/llama"},
            "base llama cannot be found. In its adapter_config.json, set base",
        ),
        ({"base_model_name_or_path": "../adapter"}, "is an adapter too"),
    ],
    ids=str,
)
def test_what_cannot_be_merged_is_refused_by_name(changes, message, adapter, tmp_path):
    edit(adapter / "adapter_config.json", **changes)
    assert message in refusal(adapter, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {"base_model.model.score.weight": torch.ones(2, 32)}, "changes score.weight"),
        (lambda t: {key.replace("layers.3", "layers.7"): each for key, each in t.items()}, "changes model.layers.7"),
        (lambda t: dict(list(t.items())[1:]), "lacks some of its tensors"),
        (lambda t: {key: each[:1] if "lora_B" in key else each for key, each in t.items()}, "does not fit"),
        (lambda t: {key: each * torch.nan for key, each in t.items()}, "NaN"),
        (lambda t: {}, "holds no tensors"),
    ],
)
def test_no_tensor_is_ignored(change, message, adapter, tmp_path):
    file = adapter / "adapter_model.safetensors"
    save_file(change({key: tensor.clone() for key, tensor in load_file(file).items()}), file)
    assert message in refusal(adapter, tmp_path)


def test_a_quantized_base_is_refused_with_the_key_to_edit(adapter, tmp_path):
    edit(tmp_path / "base" / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert "already quantized. In its adapter_config.json, set base_model_name_or_path" in refusal(adapter, tmp_path)


def test_a_folder_with_a_model_and_an_adapter_is_ambiguous(adapter, tmp_path):
    toys.make_llama().save_pretrained(adapter)
    assert "both a whole model and an adapter" in refusal(adapter, tmp_path)
    (adapter / "adapter_model.safetensors").unlink()
    toys.make_tokenizer().save_pretrained(adapter)
    stock = in_stock_layout(Source(adapter), tmp_path / "stock")
    assert toys.same_weights(AutoModelForCausalLM.from_pretrained(stock.folder), toys.make_llama())


def test_it_is_quantized_with_its_changes(adapter, data):
    pytest.importorskip("torchao")
    result = paredown.prune(adapter, keep="100%", quantize="int8", data=data, **toys.QUICK)
    logits = result.model(IDS).logits
    merged, base = ((paredown.load(f)(IDS).logits - logits).norm() for f in (adapter, adapter.with_name("base")))
    assert merged < base / 10


def test_a_loaded_prompt_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ParedownError, match="PROMPT_TUNING"):
        Source(peft.get_peft_model(toys.make_llama(), config))


def test_its_base_cannot_be_the_output(adapter, data, tmp_path):
    (recipe := tmp_path / "r.yaml").write_text("version: 1\nsteps: [prune: {keep: 50%}]")
    given = {"output": tmp_path / "base" / "out", "overwrite": True}
    for command in (
        lambda: paredown.prune(adapter, keep="50%", data=data, **given),
        lambda: paredown.evaluate(adapter, data=data, **given),
        lambda: paredown.export(adapter, to="pt2", **given),
        lambda: paredown.run(recipe, model=adapter, data=data, **given),
    ):
        with pytest.raises(ParedownError, match="overlaps"):
            command()
