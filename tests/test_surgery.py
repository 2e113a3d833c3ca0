"""One battery of the cut over every family. The two-tower description here holds the structure to its generality."""

import copy

import families
import pytest
import torch
import toys
from transformers import CLIPConfig, CLIPModel

from paredown.assembly import assemble, skeleton
from paredown.errors import ParedownError
from paredown.families import FAMILIES
from paredown.families.common import linear
from paredown.family import Dim, Family, Tower
from paredown.plan import Plan, block_key
from paredown.structure import Structure
from paredown.surgery import cut
from paredown.taps import Site, tap

NEURONS = list(range(1, 97, 2))


@pytest.fixture(params=families.SETTINGS)
def described(request):
    model = families.make(request.param)
    return toys.structure_of(model), model


def cut_model(structure, plan, model):
    tensors = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return assemble(structure.kind, plan.config(structure), cut(structure, plan, tensors))


def each_block(structure, **kept):
    return {block_key(structure.tower, block, dim): indices for block in range(4) for dim, indices in kept.items()}


def test_every_family_is_in_the_battery():
    assert FAMILIES.keys() <= families.SETTINGS.keys()


def test_the_count_matches_the_model_and_predicts_the_cut(described):
    structure, model = described
    smaller = cut_model(structure, Plan({"text": [0, 3]}, each_block(structure, mlp=NEURONS)), model)
    assert structure.count() == model.num_parameters()
    assert structure.count({"num_hidden_layers": 2, "intermediate_size": 48}) == smaller.num_parameters()


def test_keeping_everything_changes_nothing(described):
    structure, model = described
    same = cut_model(structure, Plan(), model)
    assert toys.same_weights(same, model)
    assert torch.equal(same(toys.random_ids()).logits, model(toys.random_ids()).logits)


def test_a_skeleton_has_the_buffers_of_a_stock_model(described):
    _, model = described
    torch.testing.assert_close(dict(skeleton(type(model), model.config).named_buffers()), dict(model.named_buffers()))


@pytest.mark.parametrize(("heads", "kv_heads"), [([4, 5, 6, 7], [1]), ([0, 3, 5, 6], [0, 1])])
@torch.no_grad()
def test_cut_equals_masked(described, heads, kv_heads):
    structure, model = described
    tower, (attention, mlp) = structure.tower, structure.tower.branches
    grouped = "kv_heads" in structure.family.dims  # the others lose heads only together with channels
    indices = each_block(structure, mlp=NEURONS, **({"heads": heads, "kv_heads": kv_heads} if grouped else {}))
    indices["text.2.mlp"] = list(range(48))
    entering = []
    masks = {
        Site(f"{tower.blocks}.1", "input"): entering.append,
        Site(f"{tower.blocks}.1", "output"): lambda _: entering[0],
    }
    for block in (0, 2, 3):
        neurons = torch.isin(torch.arange(128), torch.tensor(indices[f"text.{block}.mlp"]))
        masks[Site(tower.prefix(block) + mlp.output, "input")] = neurons.mul
        if grouped:
            masks[Site(tower.prefix(block) + attention.output, "input")] = torch.isin(
                torch.arange(64) // 8, torch.tensor(heads)
            ).mul
    ids = toys.random_ids()
    with tap(model, masks):
        masked = model(ids).logits
    torch.testing.assert_close(cut_model(structure, Plan({"text": [0, 2, 3]}, indices), model)(ids).logits, masked)
    assert not torch.allclose(model(ids).logits, masked, atol=0.01)


def test_one_block_can_be_cut_without_the_others(described):
    structure, model = described
    plan = Plan({"text": [0, 3]}, each_block(structure, mlp=NEURONS))
    block = cut(structure, plan, {name: model.get_parameter(name) for name in structure.names(structure.tower, 3)})
    whole = cut_model(structure, plan, model).state_dict()
    assert block.keys() == {name for name in whole if name.startswith(structure.tower.prefix(1))}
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
    model = families.make("qwen3")
    smaller = cut_model(toys.structure_of(model), Plan({"text": [0, 2, 3]}), model)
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
    shape = {"vision_config.num_hidden_layers": 1, "text_config.intermediate_size": 2}
    assert structure.count(shape) == smaller.num_parameters()
