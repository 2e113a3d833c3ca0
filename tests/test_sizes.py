import inspect
import random
import re

import families
import pytest
import torch
import toys
from torch.utils.flop_counter import FlopCounterMode
from transformers import Cache, LlamaConfig, LlamaForCausalLM

import paredown
from paredown import ParedownError
from paredown.options import ShapeOptions
from paredown.pruning.shapes import Shapes
from paredown.sizes import format_layers, parse_layers, parse_size


@pytest.mark.parametrize(
    ("keep", "parameters"),
    [("75%", 75 * 10**8), (0.75, 75 * 10**8), ("4.5B", 45 * 10**8), ("100m", 10**8), ("8GB", 4 * 10**9), (5000, 5000)],
)
def test_sizes_are_read_in_every_unit(keep, parameters):
    assert parse_size(keep).parameters(10**10, bytes_each=2) == parameters


@pytest.mark.parametrize("keep", ["75", "0", "0%", "150%", "-5%", "half", "", "nan", "1,5B", True])
def test_what_is_not_a_size_is_refused(keep):
    with pytest.raises(ParedownError, match="75%"):
        parse_size(keep)


def test_layer_lists_round_trip():
    rng = random.Random(0)
    for _ in range(50):
        layers = sorted(rng.sample(range(24), rng.randint(1, 24)))
        assert parse_layers(format_layers(layers), 24) == layers


@pytest.mark.parametrize("text", ["0-4", "3-1", "a", "1,,2", "-1"])
def test_bad_layer_lists_name_the_range(text):
    with pytest.raises(ParedownError, match="layers 0-3"):
        parse_layers(text, 4)


@pytest.mark.parametrize(("hidden", "mlp", "depth", "step"), [(576, 1536, 30, 32), (4096, 14336, 32, 256)])
def test_shapes_are_aligned_and_within_three_points_below(hidden, mlp, depth, step):
    with torch.device("meta"):
        config = LlamaConfig(hidden_size=hidden, intermediate_size=mlp, num_hidden_layers=depth, num_attention_heads=8)
        structure = toys.structure_of(LlamaForCausalLM(config))
    for percent in range(40, 101, 5):
        for shape in Shapes(structure, ShapeOptions(keep=f"{percent}%")).candidates(2):
            assert percent - 3 <= 100 * shape.parameters / structure.count() <= percent
            assert shape.shape["intermediate_size"] % step == 0


def test_the_size_counts_embeddings_and_the_dry_run_predicts_the_saved_count(tokenizer, data):
    model = toys.make_llama(vocab_size=1920)
    listed = paredown.inspect(model, keep="65%")
    assert listed["parts"]["embeddings"] / listed["parameters"] == pytest.approx(0.5, abs=0.01)
    saved = paredown.prune(model, tokenizer=tokenizer, keep="65%", data=data, **toys.QUICK).model.num_parameters()
    assert saved in [shape["parameters"] for shape in listed["candidates"]]
    assert saved <= 0.65 * model.num_parameters()


def test_the_smallest_reachable_size_is_named_and_is_reachable(source):
    with pytest.raises(ParedownError, match="smallest reachable") as caught:
        paredown.inspect(source, keep="5%")
    least, share = re.search(r"is (\d+) parameters.*--keep ([\d.]+%)", str(caught.value)).groups()
    for keep in (least, share):
        assert [shape["parameters"] for shape in paredown.inspect(source, keep=keep)["candidates"]] == [int(least)]
    with pytest.raises(ParedownError, match="cannot be reached"):
        paredown.inspect(source, keep=int(least) - 1)


def test_a_fixed_axis_leaves_the_other_to_the_search(source):
    (shape,) = paredown.inspect(source, keep="75%", num_hidden_layers=4, num_attention_heads=4)["candidates"]
    assert (shape["num_hidden_layers"], shape["intermediate_size"]) == (4, 64)


@pytest.mark.parametrize("name", ["llama", "phi3", "gpt2"])
@torch.no_grad()
def test_flops_and_cache_bytes_are_those_of_a_real_decoding_step(name):
    model, ids = families.make(name), toys.random_ids(1, 20)
    model.set_attn_implementation("eager")  # whose products the counter sees
    found = paredown.inspect(model, context=20)
    cache = next(value for value in model(ids[:, :-1], use_cache=True).values() if isinstance(value, Cache))
    argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    with FlopCounterMode(display=False) as counter:
        model(ids[:, -1:], **{argument: cache})
    assert found["flops"] == pytest.approx(counter.get_total_flops(), rel=1e-3)
    assert found["kv_cache_bytes"] == sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def test_a_sliding_layer_caches_only_its_window():
    short, long = (paredown.inspect(families.make("gemma2"), context=n)["kv_cache_bytes"] for n in (5, 105))
    assert long == short / 2 * (1 + 21)
