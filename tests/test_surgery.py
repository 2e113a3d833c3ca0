"""One battery over every family. The fused and two-tower descriptions here hold the structure to its generality."""

import copy

import pytest
import torch
import toys
from transformers import (
    AutoModelForCausalLM,
    CLIPConfig,
    CLIPModel,
    Phi3Config,
    Phi3ForCausalLM,
    Qwen3Config,
    Qwen3ForCausalLM,
)

from paredown.errors import ParedownError
from paredown.families.llama import LLAMA, linear
from paredown.plan import Plan, block_key
from paredown.structure import Dim, Family, Structure, Tower
from paredown.surgery import cut, cut_model
from paredown.taps import Site, tap

SMALL = {
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 128,
    "vocab_size": toys.VOCAB,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "eos_token_id": 0,
}
NEURONS = list(range(1, 97, 2))


def variant(weights, **tower_changes):
    (tower,) = LLAMA.towers
    changed = Tower(**vars(tower) | {"weights": {**tower.weights, **weights}} | tower_changes)
    return Family(**vars(LLAMA) | {"towers": (changed,)})


FUSED = variant(
    {
        "self_attn.qkv_proj.weight": "heads*head_dim + kv_heads*head_dim + kv_heads*head_dim, hidden",
        "mlp.gate_up_proj.weight": "mlp+mlp, hidden",
    }
)
MODELS = {
    "llama": lambda: (LLAMA, toys.make_llama()),
    "llama, untied, with biases": lambda: (
        LLAMA,
        toys.make_llama(tie_word_embeddings=False, mlp_bias=True, attention_bias=True),
    ),
    "fused": lambda: (FUSED, Phi3ForCausalLM(Phi3Config(**SMALL)).eval()),
}


@pytest.fixture(params=MODELS)
def described(request):
    family, model = MODELS[request.param]()
    return Structure(family, model), model


def each_block(structure, **kept):
    (tower,) = structure.family.towers
    return {block_key(tower, block, dim): indices for block in range(4) for dim, indices in kept.items()}


def test_the_count_matches_the_model_and_predicts_the_cut(described):
    structure, model = described
    plan = Plan({"text": [0, 3]}, each_block(structure, mlp=NEURONS))
    assert structure.count() == model.num_parameters()
    assert structure.count(plan.shape(structure)) == cut_model(structure, plan, model).num_parameters()


def test_keeping_everything_changes_nothing(described):
    structure, model = described
    assert toys.same_weights(cut_model(structure, Plan(), model), model)


@torch.no_grad()
def test_cut_equals_masked(described):
    structure, model = described
    indices = each_block(structure, mlp=NEURONS, heads=[2, 3], kv_heads=[1])
    indices["text.2.mlp"] = list(range(48))
    masks = {Site("model.layers.1.mlp", "output"): torch.zeros_like}
    masks[Site("model.layers.1.self_attn", "output")] = torch.zeros_like
    for block in (0, 2, 3):
        neurons = torch.isin(torch.arange(128), torch.tensor(indices[f"text.{block}.mlp"]))
        masks[Site(f"model.layers.{block}.mlp.down_proj", "input")] = neurons.mul
        masks[Site(f"model.layers.{block}.self_attn.o_proj", "input")] = (torch.arange(32) >= 16).mul
    ids = toys.random_ids()
    with tap(model, masks):
        masked = model(ids).logits
    torch.testing.assert_close(cut_model(structure, Plan({"text": [0, 2, 3]}, indices), model)(ids).logits, masked)
    assert not torch.allclose(model(ids).logits, masked, atol=0.01)


def test_cached_generation_equals_uncached_after_layers_go(described, tmp_path):
    structure, model = described
    smaller = cut_model(structure, Plan({"text": [0, 3]}), model)
    smaller.save_pretrained(tmp_path)
    ids, settings = toys.random_ids(1), {"min_new_tokens": 8, "max_new_tokens": 8}
    uncached = smaller.generate(ids, use_cache=False, **settings)
    assert torch.equal(smaller.generate(ids, **settings), uncached)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path).generate(ids, **settings), uncached)


def test_one_block_can_be_cut_without_the_others(described):
    structure, model = described
    plan = Plan({"text": [0, 3]}, each_block(structure, mlp=NEURONS))
    block = cut(structure, plan, dict(model.model.layers[3].named_parameters("model.layers.3")))
    whole = cut_model(structure, plan, model).state_dict()
    assert block.keys() == {name for name in whole if name.startswith("model.layers.1.")}
    assert all(torch.equal(tensor, whole[name]) for name, tensor in block.items())


def test_a_parameter_that_the_family_does_not_describe_is_refused_by_name():
    model = toys.make_llama()
    model.model.layers[2].mlp.extra = torch.nn.Parameter(torch.ones(3))
    with pytest.raises(ParedownError, match=r"model\.layers\.2\.mlp\.extra"):
        toys.structure_of(model)


def test_a_bias_that_the_config_does_not_declare_never_vanishes_silently():
    model = toys.make_llama()
    for layer in model.model.layers:
        layer.mlp.down_proj.bias = torch.nn.Parameter(torch.ones(32))
    with pytest.raises(ParedownError, match=r"down_proj\.bias"):
        cut_model(toys.structure_of(model), Plan(), model)


def test_per_layer_lists_follow_the_kept_layers():
    norms = {"self_attn.q_norm.weight": "head_dim", "self_attn.k_norm.weight": "head_dim"}
    kinds = ["sliding_attention", "full_attention"] * 2
    model = Qwen3ForCausalLM(Qwen3Config(**SMALL, layer_types=kinds, use_sliding_window=True, sliding_window=4))
    smaller = cut_model(Structure(variant(norms, per_layer=("layer_types",)), model), Plan({"text": [0, 2, 3]}), model)
    assert smaller.config.layer_types == ["sliding_attention", "sliding_attention", "full_attention"]


@torch.no_grad()
def test_two_towers_are_cut_by_one_plan():
    def tower(name):
        hidden, mlp = f"{name}_hidden", f"{name}_mlp"
        weights = linear("mlp.fc1", mlp, hidden) | linear("mlp.fc2", hidden, mlp)
        for projection in ("q", "k", "v", "out"):
            weights |= linear(f"self_attn.{projection}_proj", hidden, hidden)
        weights |= {f"layer_norm{number}.{kind}": hidden for number in (1, 2) for kind in ("weight", "bias")}
        return Tower(name, f"{name}_model.encoder.layers", f"{name}_config.num_hidden_layers", weights)

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text, vision = sizes | {"vocab_size": toys.VOCAB}, sizes | {"image_size": 8, "patch_size": 4}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)).eval()
    dims = {f"{name}_hidden": Dim(f"{name}_config.hidden_size", "") for name in ("text", "vision")}
    dims |= {f"{name}_mlp": Dim(f"{name}_config.intermediate_size", "", True) for name in ("text", "vision")}
    outer = {name: ",".join(map(str, p.shape)) for name, p in model.named_parameters() if ".layers." not in name}
    structure = Structure(Family("retrieval", dims, (tower("text"), tower("vision")), outer), model)
    plan = Plan({"vision": [1]}, {"text.0.text_mlp": [0, 5], "text.1.text_mlp": [3, 4]})

    masked = copy.deepcopy(model)
    del masked.vision_model.encoder.layers[0]
    for layer, kept in zip(masked.text_model.encoder.layers, plan.indices.values(), strict=True):
        layer.mlp.fc2.weight *= torch.isin(torch.arange(32), torch.tensor(kept))
    inputs = {"input_ids": toys.random_ids(), "pixel_values": torch.randn(2, 3, 8, 8)}
    smaller = cut_model(structure, plan, model)
    torch.testing.assert_close(smaller(**inputs).logits_per_text, masked(**inputs).logits_per_text)
    assert structure.count(plan.shape(structure)) == smaller.num_parameters()
