"""Sizes, layer ranges, recipes and plans, on inputs that Hypothesis draws from a fixed seed."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, fields
from fractions import Fraction

import families
import pytest
import torch
import toys
import yaml
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from paredown import ParedownError
from paredown.assembly import assemble, skeleton
from paredown.checkpoint.pairs import read_plan
from paredown.options import CompressOptions, ExportOptions, ShapeOptions, StudentOptions, build
from paredown.plan import Plan, block_key
from paredown.pruning.shapes import Shapes
from paredown.recipes import read_recipe, read_settings
from paredown.sizes import format_layers, parse_bytes, parse_count, parse_layers, parse_seconds, parse_share, parse_size
from paredown.structure import Structure
from paredown.surgery import cut

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
OPTIONS = sorted({each.name for kind in (CompressOptions, StudentOptions, ExportOptions) for each in fields(kind)})
COMMANDS = st.sampled_from(["compress", "prune", "distill", "finetune", "quantize", "export", "eval"])
NUMERALS = st.text("0123456789.,-+e%kmbgish \uff15\uff05\u0663", max_size=8) | st.text(max_size=6) | st.just("9" * 5000)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.dates() | NUMERALS | st.sampled_from(["auto", "a\0"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=2),
    max_leaves=4,
)
# Prints why each recipe is refused, with a tenth of a gigabyte and a few seconds of the CPU for all.
CAPPED = """
import resource, sys, paredown
resource.setrlimit(resource.RLIMIT_DATA, (10**8,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (10,) * 2)
for file in sys.argv[1:]:
    try:
        paredown.run(file, model="unused", output="out")
    except paredown.ParedownError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("recipe") / "r.yaml"


def recipe_of(file, content, **options):
    file.write_text(yaml.safe_dump({"version": 1, "model": "model", "output": "out"} | content))
    return read_recipe(file, None, None, None, options)


@seeded
@given(st.integers(1, 1000), st.integers(10**6, 10**12), st.sampled_from([2, 4]))
def test_every_way_to_write_a_size_means_the_same(thousandths, total, each):
    expected = total * thousandths // 1000
    share, percent = thousandths / 1000, thousandths / 10
    count, kilobytes = (f"{number // 1000}.{number % 1000:03}" for number in (expected, expected * each))
    for written in (share, str(share), f"{percent}%", f" {percent} \uff05", expected, f"{count}K", f"{kilobytes} kB"):
        assert parse_size(written).parameters(total, each) == expected


@settings(seeded, max_examples=500)
@given(NUMERALS | st.floats() | st.integers())
def test_any_amount_is_in_its_range_or_refused(text):
    with suppress(ParedownError):
        assert (size := parse_size(text)).amount > 0 and (size.unit != "share" or size.amount <= 1)
    for parse, least, most in [(parse_share, 0, 1), (parse_count, 1, 1e150), (parse_bytes, 1, 1e150)]:
        with suppress(ParedownError):
            assert least <= parse(text, "--flag") <= most
    with suppress(ParedownError):
        assert parse_seconds(text, "--flag") > 0


@seeded
@given(st.lists(st.tuples(st.integers(0, 45), st.integers(0, 45)), min_size=1, max_size=5), st.sampled_from(",\uff0c"))
def test_layer_ranges_are_their_union_in_any_order(ranges, comma):
    text = f"{comma} ".join(f"{first}-{last}" for first, last in ranges)
    if all(first <= last < 40 for first, last in ranges):
        layers = parse_layers(text, 40)
        assert layers == [n for n in range(40) if any(first <= n <= last for first, last in ranges)]
        assert parse_layers(format_layers(layers), 40) == layers
    else:
        with pytest.raises(ParedownError, match="layers 0-39"):
            parse_layers(text, 40)


@settings(seeded, max_examples=400)
@given(COMMANDS, st.dictionaries(st.sampled_from([*OPTIONS, "teacher"]), VALUES, max_size=2))
def test_any_step_is_refused_or_has_options_that_mean_the_same_again(file, command, options):
    steps = []
    with suppress(ParedownError):
        steps = recipe_of(file, {"steps": ["prune", {command: options}]}).steps
    for each in (step.options for step in steps):
        assert build(type(each), json.loads(json.dumps(asdict(each), allow_nan=False))) == each


@settings(seeded, max_examples=200)
@given(st.sampled_from(["version", "model", "data", "output", "options", "steps"]), VALUES)
def test_any_value_at_the_top_of_a_recipe_is_refused_or_makes_sense(file, key, value):
    with suppress(ParedownError):
        recipe = recipe_of(file, {"steps": ["prune"], key: value})
        assert all(isinstance(path, str) and "\0" not in path for path in (recipe.model, recipe.output))
        assert recipe.steps


@seeded
@given(st.lists(st.none() | st.integers(8, 4096), min_size=3, max_size=3))
def test_the_command_line_beats_a_step_and_a_step_the_shared_options(file, lengths):
    shared, own, chosen = ({"seq-len": length} if length else {} for length in lengths)
    overrides = read_settings([f"{key}={value}" for key, value in chosen.items()])
    first, second = recipe_of(file, {"options": shared, "steps": [{"prune": own}, "distill"]}, **overrides).steps
    assert first.options.seq_len == (lengths[2] or lengths[1] or lengths[0])
    assert second.options.seq_len == (lengths[2] or lengths[0])


@pytest.mark.parametrize("option", [{"cache": "x"}, {"tensorboard": "x"}, {"overwrite": True}, {"push-to-hub": "a/b"}])
def test_only_its_user_lets_a_recipe_reach_beyond_a_new_folder(file, option):
    for content in ({"options": option, "steps": ["distill"]}, {"steps": [{"distill": option}]}):
        with pytest.raises(ParedownError, match="add --set"):
            recipe_of(file, content)
    (step,), ((key, value),) = recipe_of(file, {"steps": ["distill"]}, **option).steps, option.items()
    assert getattr(step.options, key.replace("-", "_")) == value


@pytest.mark.parametrize("output", ["../out", "/out", "~/out", "a/../../out"])
def test_a_recipes_own_output_lies_below_the_current_folder(file, output):
    with pytest.raises(ParedownError, match="give it as -o"):
        recipe_of(file, {"steps": ["prune"], "output": output})
    assert read_recipe(file, None, None, output, {}).output == output


def test_a_recipe_past_its_limits_is_refused_with_little_memory_and_time(tmp_path):
    cases = {
        "100,000 bytes": "#" * 200_000_000,
        "20 levels": "steps: " + "[" * 90_000,
        "1 to 100 commands": "steps: [" + "prune," * 15_000 + "]",
        "alias": "a: &a [x, x]\nb: &b [*a, *a]",
        "given twice": "options: {" + ",".join(f"{n:x}" for n in range(18_000)) + ",z,z}",
        "tag": "steps: !!timestamp x",
    }
    for number, text in enumerate(cases.values()):
        (tmp_path / f"{number}.yaml").write_text(f"version: 1\n{text}")
    command = [sys.executable, "-c", CAPPED, *(f"{number}.yaml" for number in range(len(cases)))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    refusals = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True).stdout
    for expected, refusal in zip(cases, refusals.splitlines(), strict=True):
        assert expected in refusal


@settings(seeded, max_examples=40)
@given(st.integers(1, 12), st.sampled_from([1, 2, 4]), st.integers(1, 3), st.integers(1, 20), st.integers(5, 100))
def test_every_planned_shape_has_its_size_and_meets_the_one_asked(depth, groups, each, neurons, percent):
    sizes = {"num_hidden_layers": depth, "num_key_value_heads": groups, "num_attention_heads": groups * each}
    config = type(toys.make_llama(num_hidden_layers=1).config)(
        **sizes, hidden_size=32 * groups * each, intermediate_size=50 * neurons, vocab_size=toys.VOCAB
    )
    structure = toys.structure_of(skeleton(toys.LlamaForCausalLM, config))
    try:
        candidates = Shapes(structure, ShapeOptions(keep=f"{percent}%")).candidates(4)
    except ParedownError as error:  # the size that it suggests can be reached
        percent = Fraction(str(error).split("--keep ")[2].split("%")[0])
        candidates = Shapes(structure, ShapeOptions(keep=f"{float(percent)}%")).candidates(4)
    for candidate in candidates[:: len(candidates) // 3 + 1]:
        layers = {"text": range(candidate.shape["num_hidden_layers"])}
        built = skeleton(structure.kind, structure.resized(candidate.shape, layers))
        assert built.num_parameters() == candidate.parameters <= structure.count() * percent / 100


def subsets(count, size=None):
    return st.sets(st.integers(0, count - 1), min_size=size or 1, max_size=size).map(sorted)


@settings(seeded, max_examples=40)
@given(st.sampled_from(["llama", "glm", "gpt2", "phi3"]), st.data())
def test_any_plan_survives_its_file_and_cuts_as_masking_would(tmp_path, name, draws):
    model = families.make(name)
    structure, tower = (structure := toys.structure_of(model)), structure.tower
    layers, width = draws.draw(subsets(structure.depth(tower))), draws.draw(st.integers(1, structure.size("mlp")))
    assume(len(layers) * width < structure.depth(tower) * structure.size("mlp"))
    kept = {layer: draws.draw(st.permutations(range(structure.size("mlp"))))[:width] for layer in layers}
    plan = Plan({tower.name: layers}, {block_key(tower, layer, "mlp"): sorted(units) for layer, units in kept.items()})
    assert read_plan(json.loads(json.dumps(plan.to_json())), tmp_path) == plan
    tensors = cut(structure, plan, {name: weight.detach().clone() for name, weight in model.named_parameters()})
    small = assemble(structure.kind, plan.config(structure), tensors)
    assert Structure(structure.family, small).count() == small.num_parameters() < model.num_parameters()
    for number, block in enumerate(structure.blocks(model, tower)):
        if number in kept:
            mask = torch.zeros(structure.size("mlp")).index_fill(0, torch.tensor(kept[number]), 1)
            block.get_submodule(tower.branches[-1].output).register_forward_pre_hook(lambda _, x, m=mask: x[0] * m)
        else:
            block.register_forward_hook(lambda _, inputs, output: inputs[0])
    with torch.no_grad():
        torch.testing.assert_close(*(each(toys.random_ids(), use_cache=False).logits for each in (small, model)))
