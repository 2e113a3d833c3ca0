from contextlib import closing
from dataclasses import replace

import pytest
import torch
import toys
from toys import CPU, QUICK, TASK
from transformers import AutoModelForCausalLM

import paredown
import paredown.pruning.speed
from paredown.calibration import Calibration, Gram
from paredown.checkpoint.source import Source
from paredown.pruning.repair import Care, Patient, Repair
from paredown.pruning.survey import Survey
from paredown.shelf import Shelf
from paredown.solvers import Surgeon, removal_prices
from paredown.tasks import Batch
from paredown.tuning import strip_attention


def run_method(model, batches, surveyed=None, room=10**9):
    """The survey's costs, and the indices and tensors for three layers with half of their neurons and heads."""
    source, working = Source(model), CPU.place(model)
    structure = source.structure
    shape = structure.shape | {"intermediate_size": 64, "num_attention_heads": 2}
    with closing(Shelf(room)) as shelf, torch.no_grad():
        survey = Survey(
            structure.part(), Calibration(TASK, structure.tower, surveyed or batches, shelf), "obs", widths=False
        )
        patient = Patient(working, structure.part(), source.read, CPU, survey.gather(working, seed=0), seed=0)
        streams = Calibration(TASK, structure.tower, batches, shelf)
        for stream in ("original", "pruned"):
            streams.enter(working, stream)
        repair = Repair(patient, streams, None, Care.MLP)
        tensors = list(repair.blocks(dict.fromkeys([0, 1, 3], shape)))
    return vars(survey.costs), repair.indices, tensors


def remove_columns(weight, gram, keep, ridge, width=1):
    surgeon = Surgeon(weight, gram.clone(), ridge)
    return surgeon.thin(torch.arange(len(gram)).view(1, -1, width), keep)[0].tolist(), surgeon.weight


def kl(result):
    return result.record["models"][-1]["quality"]["animals.txt"]["kl"]


def test_the_solver_gives_the_ridge_solution_on_the_kept_columns():
    torch.manual_seed(0)
    inputs = torch.randn(500, 40) @ torch.randn(40, 40) * torch.logspace(-2, 2, 40)
    weight, gram = torch.randn(6, 40), inputs.T @ inputs
    kept, refitted = remove_columns(weight, gram, keep=25, ridge=0.01)
    damped = (gram + 0.01 * gram.diag().diag()).double()
    expected = torch.linalg.solve(damped[kept][:, kept], damped[kept] @ weight.double().T).T
    assert len(kept) == refitted.any(0).sum() == 25
    torch.testing.assert_close(refitted[:, kept], expected.float(), rtol=2e-3, atol=2e-3)


def test_a_duplicate_and_a_dead_input_go_first_and_cost_nothing():
    torch.manual_seed(0)
    inputs, weight = torch.randn(300, 8), torch.randn(4, 8)
    inputs[:, 5], inputs[:, 7] = 3 * inputs[:, 2], 0
    kept, refitted = remove_columns(weight, inputs.T @ inputs, keep=6, ridge=1e-4)
    assert set(range(8)) - set(kept) in ({2, 7}, {5, 7})
    torch.testing.assert_close(inputs @ refitted.T, inputs @ weight.T, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_statistics_are_accurate_for_large_half_precision_activations(dtype):
    rows, gram = (300 * torch.randn(256, 900)).to(dtype), Gram(900, torch.device("cpu"))
    for part in rows.split(100):
        gram.add(part)
    exact = rows.double().T @ rows.double()
    assert (gram.matrix() - exact).abs().max() < 1e-5 * exact.max()


def test_a_group_of_columns_costs_the_error_that_its_removal_leaves():
    torch.manual_seed(0)
    inputs, weight = torch.randn(300, 12) @ torch.randn(12, 12), torch.randn(5, 12)
    costs = Surgeon(weight, inputs.T @ inputs, ridge=0).costs(torch.arange(12).view(3, 4))
    for group, cost in enumerate(costs.tolist()):
        rest, wanted = inputs[:, torch.arange(12) // 4 != group], inputs @ weight.T
        assert cost == pytest.approx(
            (rest @ torch.linalg.lstsq(rest, wanted).solution - wanted).square().sum().item(), rel=0.02
        )


@pytest.mark.parametrize("layers", ["0-3", "0,2,3", "0,1", "1-3"])
def test_repair_lowers_the_error_on_unseen_text(source, data, layers):
    options = {"keep_layers": layers, "intermediate_size": 64, "data": data, "effort": "fast", **QUICK}
    assert kl(paredown.prune(source, **options)) < 0.5 * kl(paredown.prune(source, no_repair=True, **options))


def test_gradient_steps_add_to_what_least_squares_repairs(source, data):
    options = {"intermediate_size": 16, "data": data, "calibration_tokens": "20k", **QUICK}
    assert kl(paredown.prune(source, **options)) < 0.9 * kl(paredown.prune(source, effort="fast", **options))


@pytest.mark.parametrize("method", ["obs", "magnitude", "gradient", "activation"])
@pytest.mark.parametrize("repair", [True, False])
def test_every_method_removes_the_units_that_do_nothing(method, repair, tokenizer, data):
    model = toys.make_llama()
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.data[1::2] = layer.mlp.down_proj.weight.data[:, 1::2] = 0
        layer.self_attn.q_proj.weight.data[:16] = layer.self_attn.v_proj.weight.data[:8] = 0
    for parameter in model.model.layers[2].parameters():
        parameter.data.zero_()
    shape = {"intermediate_size": 64, "num_key_value_heads": 1, "num_hidden_layers": 3}
    result = paredown.prune(
        model, tokenizer=tokenizer, **shape, method=method, no_repair=not repair, data=data, **QUICK
    )
    ids = toys.random_ids()
    torch.testing.assert_close(result.model(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-3)


def test_the_methods_differ_and_magnitude_follows_the_weights_alone(source, data):
    options = {"intermediate_size": 64, "data": data, "no_repair": True, **QUICK}
    methods = "magnitude", "gradient", "activation"
    kept = [paredown.prune(source, method=m, **options).record["plan"]["indices"]["text.1.mlp"] for m in methods]
    mlp = AutoModelForCausalLM.from_pretrained(source).model.layers[1].mlp
    sizes = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight.T], 1).norm(dim=1)
    assert kept[0] == sorted(sizes.topk(64).indices.tolist())
    assert len(set(map(tuple, kept))) == 3


def test_the_trial_with_the_least_kl_gives_the_shape(source, data, monkeypatch):
    monkeypatch.setattr("paredown.pruning.search._DOUBT", 10)  # a toy has few shapes, and they are far apart
    result = paredown.prune(source, keep="55%", data=data, **QUICK)
    trials = result.record["trials"]
    assert len({tuple(trial["shape"].values()) for trial in trials}) > 1
    assert min(trials, key=lambda trial: trial["kl"])["shape"] == result.record["models"][-1]["shape"]


def test_preferring_speed_takes_the_shape_that_was_timed_fastest(source, data, monkeypatch):
    timed, measure = [], paredown.pruning.speed.seconds

    def seconds(structure, task, shapes, *others):
        timed.extend(zip(measure(structure, task, shapes, *others), map(dict.values, shapes), strict=True))
        return [time for time, _ in timed]

    monkeypatch.setattr("paredown.pruning.speed.seconds", seconds)
    monkeypatch.setattr("paredown.pruning.method._SPEED_ALLOWANCE", 1e9)
    record = paredown.prune(source, keep="55%", prefer="speed", data=data, **QUICK).record
    assert len(timed) > 1
    assert [*min(timed, key=lambda pair: pair[0])[1]] == [*record["models"][-1]["shape"].values()]
    assert "--prefer" not in record["repeat"]
    assert "--num-hidden-layers" in record["repeat"]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_neither_scores_nor_plan(side):
    model, samples = toys.make_llama(), toys.random_samples([16] * 24)
    (plain,) = TASK.batches(samples, CPU)

    def pad(tensor, value):
        return torch.nn.functional.pad(tensor, (112, 0) if side == "left" else (0, 112), value=value)

    inputs = {"input_ids": pad(plain.inputs["input_ids"], 7), "attention_mask": pad(plain.real, False)}
    padded = Batch(inputs, pad(plain.real, False), pad(plain.scored, False), plain.labels)
    (scores, plan, weights), (padded_scores, padded_plan, padded_weights) = (
        run_method(model, [batch]) for batch in (plain, padded)
    )
    assert plan == padded_plan
    torch.testing.assert_close(scores, padded_scores, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(weights, padded_weights, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("idle", [0, 2, 3])
def test_the_layer_that_does_nothing_is_the_one_dropped(idle, tokenizer, data, capsys):
    model = toys.make_llama()
    layer = model.model.layers[idle]
    layer.self_attn.o_proj.weight.data.zero_()
    layer.mlp.down_proj.weight.data.zero_()
    result = paredown.prune(model, tokenizer=tokenizer, num_hidden_layers=3, data=data, **QUICK | {"quiet": False})
    assert result.record["plan"]["layers"]["text"] == [number for number in range(4) if number != idle]
    assert f"(dropping {idle})" in capsys.readouterr().err
    ids = toys.random_ids()
    torch.testing.assert_close(result.model(ids).logits, model(ids).logits)


def test_the_search_narrows_when_neurons_are_idle_and_drops_when_a_layer_is(tokenizer, data):
    wide, deep = (toys.make_llama(intermediate_size=1024) for _ in range(2))
    for layer in wide.model.layers:
        layer.mlp.down_proj.weight.data[:, 700:] = 0
    for parameter in deep.model.layers[1].parameters():
        parameter.data.zero_()
    results = [paredown.prune(model, tokenizer=tokenizer, keep="76%", data=data, **QUICK) for model in (wide, deep)]
    assert [result.model.config.num_hidden_layers for result in results] == [4, 3]


def test_layers_can_be_chosen_by_hand(source, data):
    result = paredown.prune(source, keep_layers="0,2-3", intermediate_size=48, data=data, effort="fast", **QUICK)
    kept = result.record["plan"]["indices"]["text.2.mlp"]
    original = AutoModelForCausalLM.from_pretrained(source).model.layers[2].mlp
    assert torch.equal(result.model.model.layers[1].mlp.up_proj.weight, original.up_proj.weight[kept])


def test_a_long_declared_context_does_not_lengthen_calibration(tokenizer, data, monkeypatch):
    model, shapes = toys.make_llama(max_position_embeddings=131_072), []
    features = type(TASK).features
    monkeypatch.setattr(type(TASK), "features", lambda *args: shapes.append(args[2].real.shape) or features(*args))
    paredown.prune(model, tokenizer=tokenizer, keep="75%", data=data, calibration_tokens="8k", device="cpu", quiet=True)
    assert max(length for _, length in shapes) == 512
    assert max(shape.numel() for shape in shapes) <= 1024


def test_a_job_too_large_for_memory_is_refused_from_the_config_alone(tokenizer, tmp_path):
    config = toys.make_llama().config
    config.update({"hidden_size": 65536, "intermediate_size": 262144, "num_hidden_layers": 64})
    toys.save(config, tokenizer, tmp_path / "huge")
    with pytest.raises(paredown.ParedownError, match="GB of memory"):
        paredown.prune(tmp_path / "huge", keep="50%")


@pytest.mark.parametrize("length", [16, 200])
def test_strip_attention_matches_the_stock_kernel(length):
    model, ids = toys.make_llama(), toys.random_ids(2, length)

    def loss_and_gradients():
        loss = model(ids, labels=ids).loss
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    stock = loss_and_gradients()
    with strip_attention(model):
        assert model.config._attn_implementation != "sdpa"
        torch.testing.assert_close(loss_and_gradients(), stock)
    assert model.config._attn_implementation == "sdpa"


def test_calibration_depends_neither_on_the_size_of_a_pass_nor_on_where_activations_wait():
    model, samples = toys.make_llama(), toys.random_samples([40, 9, 33, 64, 20, 64, 50, 17])
    batches = TASK.batches(samples, CPU)
    _, indices, tensors = run_method(model, batches)
    _, others, spilled = run_method(model, TASK.batches(samples, replace(CPU, pass_tokens=64)), batches, room=20_000)
    assert indices == others != {}
    torch.testing.assert_close(tensors, spilled, rtol=1e-3, atol=1e-4)


def test_the_stream_is_narrowed_without_a_trial_when_no_sample_can_be_held_out(source, tmp_path):
    (tmp_path / "a.txt").write_text("The cat sleeps in the garden.")
    result = paredown.prune(source, hidden_size=16, data=tmp_path / "a.txt", **QUICK | {"own_tokens": 0})
    assert (result.model.config.hidden_size, result.record["trials"]) == (16, [])


def test_a_units_price_is_what_its_removal_adds_to_the_error_after_a_refit():
    torch.manual_seed(0)
    inputs = torch.nn.functional.pad(torch.randn(200, 6) @ torch.randn(6, 6) + 1, (0, 1), value=1).double()
    weight = torch.randn(4, 7).double() * torch.tensor([0.01, 0.01, 1, 1, 0.1, 0.1, 1])
    prices, wanted = removal_prices(weight, inputs.T @ inputs, 0, units=3), inputs @ weight.T
    for gone, kept in (([0], [2, 3, 4, 5, 6]), ([0, 2], [2, 3, 6]), ([0, 1, 2], [6])):
        error = inputs[:, kept] @ torch.linalg.lstsq(inputs[:, kept], wanted).solution - wanted
        assert prices[gone].sum().item() == pytest.approx(error.square().sum().item(), rel=1e-2)
