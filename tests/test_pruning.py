from dataclasses import replace

import pytest
import torch
import toys
from toys import CPU, QUICK, TASK
from transformers import AutoModelForCausalLM

import paredown
from paredown.calibration import Gram
from paredown.data.samples import Encoder
from paredown.losses import divergence
from paredown.plan import Plan
from paredown.pruning.repair import narrow
from paredown.pruning.survey import survey
from paredown.solvers import remove_columns
from paredown.surgery import cut_model
from paredown.tasks import Batch
from paredown.tuning import strip_attention


def run_method(model, batches, layers=(0, 1, 2, 3), width=64):
    structure = toys.structure_of(model)
    (tower,) = structure.family.towers
    working = CPU.place(model)
    scores = survey(working, structure, tower, TASK, batches, seed=0)
    return scores, *narrow(working, structure, tower, TASK, batches, list(layers), width, scores)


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


@pytest.mark.parametrize("layers", [(0, 1, 2, 3), (0, 2, 3), (0, 1)])
@torch.no_grad()
def test_repair_lowers_the_error_on_unseen_text(source, tokenizer, layers):
    model, encoder = AutoModelForCausalLM.from_pretrained(source), Encoder(tokenizer, 64)
    _, plan, refitted = run_method(model, TASK.batches(encoder.encode(["\n".join(toys.sentences(300))]), CPU), layers)
    ids = tokenizer("\n".join(toys.sentences(12, seed=9)), return_tensors="pt")["input_ids"][:, :64]
    repaired, sliced = (
        divergence(cut_model(toys.structure_of(model), plan, model, weights)(ids).logits, model(ids).logits).mean()
        for weights in (refitted, None)
    )
    assert repaired < 0.5 * sliced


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
    torch.testing.assert_close(vars(scores), vars(padded_scores), rtol=1e-3, atol=1e-5)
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
    result = paredown.prune(source, keep_layers="0,2-3", intermediate_size=48, data=data, **QUICK)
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


def test_calibration_does_not_depend_on_the_size_of_a_pass():
    model, samples = toys.make_llama(), toys.random_samples([40, 9, 33, 64, 20, 64, 50, 17])
    structure = toys.structure_of(model)
    (tower,), working = structure.family.towers, CPU.place(model)
    scores = survey(working, structure, tower, TASK, TASK.batches(samples, CPU), seed=0)
    one, other = (
        narrow(working, structure, tower, TASK, TASK.batches(samples, hardware), [0, 1, 3], 64, scores)
        for hardware in (CPU, replace(CPU, pass_tokens=64))
    )
    assert one[0] == other[0] != Plan()
    torch.testing.assert_close(one[1], other[1], rtol=1e-3, atol=1e-4)
