"""Seeded property tests: the losses and gradients of training equal plain formulas, however samples are batched."""

import copy
import random
from contextlib import ExitStack
from dataclasses import replace

import families
import pytest
import torch
import toys
from torch.multiprocessing.reductions import StorageWeakRef
from toys import CPU

from paredown.checkpoint.source import Source
from paredown.data.packing import pack
from paredown.data.samples import Sample
from paredown.distillation.features import Matching, pair
from paredown.distillation.objective import Distillation
from paredown.distillation.setup import Setup
from paredown.distillation.steering import shifts
from paredown.distillation.student import save_memory, working_copy
from paredown.distillation.teacher import Teacher
from paredown.kernels import lean_backward
from paredown.options import DistillOptions
from paredown.plan import Plan
from paredown.training.fit import fit
from paredown.training.objective import Phase
from paredown.training.placement import Placement
from paredown.training.schedule import Schedule
from paredown.tuning import attention, fuse_norms, strip_attention

EVERY_LOSS = {"hard_weight": 0.3, "hidden_weight": 0.7, "attention_weight": 0.5, "temperature": 2.0}


class PlainDescent(Distillation):
    """Adam would hide a gradient's scale."""

    keeps = "last"

    def phases(self):
        return [Phase("student", [p for p in self.parameters() if p.requires_grad], 1.0, torch.optim.SGD)]


def some_samples(seed, count=5, longest=30):
    """Chats and texts of unequal length."""
    rng = random.Random(seed)
    samples = toys.random_samples([rng.randint(3, longest) for _ in range(count)], seed)
    prompts = [rng.choice([0, rng.randrange(len(sample))]) for sample in samples]
    return [replace(s, scored=(False,) * n + s.scored[n:]) for s, n in zip(samples, prompts, strict=True)]


def objective_for(student, teacher, tokenizer, setup=Setup(10**6, embeddings=True), **options):  # noqa: B008
    options, ours, theirs = (
        DistillOptions(anti_loop=0, **options),
        Source(student, tokenizer),
        Source(teacher, tokenizer),
    )
    structures = ours.structure, theirs.structure
    matchings = [Matching(*structures, pair(*structures, None, 0), options)] if options.matches_features else []
    model, frozen = working_copy(ours, setup, 0), copy.deepcopy(teacher).requires_grad_(False)
    for each in (model, frozen) if options.attention_weight else ():
        each.set_attn_implementation("eager")
    return PlainDescent(model, ours, options, 1.0, Teacher(frozen, theirs), *matchings)


def one_step(objective, batches):
    """Its losses, and its gradient."""
    before = torch.cat([p.detach().flatten() for p in objective.parameters()])
    schedule = Schedule(1, warm_up=1, clip=1e9)
    history = fit(objective, lambda _: iter([batches]), [], schedule, Placement(CPU.device, CPU.dtype))
    gradient = before - torch.cat([p.detach().flatten() for p in objective.parameters()])
    assert gradient.norm() > 1e-3
    return history.losses[0], gradient


def plain_losses(student, teacher, samples, options, classes):
    """From each model's real logits, one sample at a time."""
    name, temperature, beta = options["loss"], options["temperature"], options["jsd_beta"]
    soft = hard = 0
    for sample in samples:
        ids, scored = torch.tensor([sample.ids]), torch.tensor(sample.scored[1:])
        ours, theirs = (model(ids).logits[0, :-1][scored][:, :classes] for model in (student, teacher))
        q, p = (ours / temperature).softmax(-1), (theirs.detach() / temperature).softmax(-1)
        m = beta * p + (1 - beta) * q
        terms = {"forward_kl": p * (p / q).log(), "reverse_kl": q * (q / p).log()}
        terms["jsd"] = beta * p * (p / m).log() + (1 - beta) * q * (q / m).log()
        soft += temperature**2 * terms[name].sum()
        hard += torch.nn.functional.cross_entropy(ours, ids[0, 1:][scored], reduction="sum")
    return {name: options["soft_weight"] * soft, "cross_entropy": options["hard_weight"] * hard}


@pytest.mark.parametrize("seed", range(12))
def test_chunked_losses_and_gradients_equal_the_plain_formula_in_float64(seed, tokenizer, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("paredown.losses.chunk_rows", lambda _: 17)
    monkeypatch.setattr("paredown.losses.cached_rows", lambda _: 5)
    family, padded = ["llama", "gemma3_text", "gpt2", "qwen2"][seed % 4], seed >= 6  # Gemma caps its logits
    student = families.make(family, num_attention_heads=4, vocab_size=toys.VOCAB + 32 * padded).double()
    teacher = families.make(family, vocab_size=toys.VOCAB + 64 * padded, initializer_range=0.2).double()
    options = {"loss": ["forward_kl", "reverse_kl", "jsd"][seed % 3], "temperature": rng.choice([1, 0.7, 3])}
    options |= {name: rng.uniform(0.1, 0.9) for name in ("jsd_beta", "soft_weight", "hard_weight")}
    objective, samples = objective_for(student, teacher, tokenizer, **options), some_samples(seed)
    (batch,) = toys.TASK.packed(pack(samples, 48), 48, CPU)
    found, expected = objective(batch, "student"), plain_losses(student, teacher, samples, options, toys.VOCAB)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)  # the models' own norms round to fp32
    gradients = [
        torch.autograd.grad(sum(losses.values()), list(model.parameters()))
        for losses, model in ((found, objective), (expected, student))
    ]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(families.SETTINGS)))
def test_no_loss_or_gradient_depends_on_padding_packing_or_splitting(seed, name, tokenizer):
    teacher = families.make(name)
    student = families.make(name, hidden_size=48, num_attention_heads=6, initializer_range=0.05)
    task, samples = Source(teacher, tokenizer).task, some_samples(seed)
    if not task.generates:
        labels = [-1, *range(len(samples) - 1)]
        samples = [
            Sample(s.ids, tuple(at == 1 for at in range(len(s))), label=label)
            for s, label in zip(samples, labels, strict=True)
        ]
    options = EVERY_LOSS | {"hidden_loss": ["mse", "cosine", "hint"][seed % 3]}
    ways = [
        [task.batches([sample], replace(CPU, context=1))[0] for sample in samples],  # with no padding at all
        task.batches(samples, CPU),
        task.packed(pack(samples, 48), 96, CPU),
        task.packed(pack(samples, 32), 32, replace(CPU, pass_tokens=32)),
    ]
    first, *others = (one_step(objective_for(student, teacher, tokenizer, **options), batches) for batches in ways)
    assert len(first[0]) == 4 and all(loss > 0 for loss in first[0].values())
    for other in others:
        torch.testing.assert_close(other, first, rtol=1e-3, atol=2e-5)


def test_activation_checkpointing_computes_again_and_changes_no_gradient(tokenizer):
    student, teacher = toys.make_llama(seed=1), toys.make_llama()
    batches, results, calls = toys.TASK.batches(some_samples(0), CPU), [], []
    for setup in (Setup(10**6), Setup(10**6, checkpointing=True), Setup(pass_tokens=8)):
        objective = objective_for(student, teacher, tokenizer, setup, hidden_weight=1)
        save_memory(Source(student), objective.student, setup)
        objective.student.model.layers[1].mlp.register_forward_pre_hook(lambda *_: calls.append(len(results)))
        results.append(one_step(objective, batches))
    torch.testing.assert_close(results[1:], results[:1] * 2)
    assert calls == [0, 1, 1, 2, 2]


@pytest.mark.parametrize("hidden_loss", ["mse", "cosine", "hint"])
def test_feature_losses_equal_their_formulas(hidden_loss, tokenizer):
    teacher = toys.make_llama()
    student = toys.make_llama(seed=1, num_hidden_layers=2, hidden_size=16, num_attention_heads=2)
    objective = objective_for(student, teacher, tokenizer, hidden_weight=2, attention_weight=3, hidden_loss=hidden_loss)
    (batch,) = toys.TASK.batches(toys.random_samples([16]), CPU)
    streams, maps = [], []
    for model in (student, teacher):
        model.model.norm = torch.nn.Identity()  # the last of transformers' hidden states would have passed it
        with attention(model, "eager"):
            outputs = model(batch.inputs["input_ids"], output_hidden_states=True, output_attentions=True)
        streams.append(outputs.hidden_states[1:])
        maps.append(outputs.attentions)
    hidden = []
    for number, projection in enumerate(objective.matchings[0].projections):
        ours, theirs = streams[0][number] @ projection.T, streams[1][2 * number + 1]
        cosine = (ours * theirs).sum(-1) / ours.norm(dim=-1) / theirs.norm(dim=-1)
        error = (ours - theirs).square().mean(-1) / theirs.square().mean(-1)
        hidden.append((1 - cosine if hidden_loss == "cosine" else error).sum())
    assert len(hidden) == (1 if hidden_loss == "hint" else 2)
    targets = [maps[1][number].unflatten(1, (2, 2)).mean(2) for number in (1, 3)]
    kl = sum((p.xlogy(p) - p.xlogy(q)).sum() for p, q in zip(targets, maps[0], strict=True)) / 2 / 2
    found = objective(batch, "student")
    assert found[f"hidden_{hidden_loss}"].item() == pytest.approx(2 * sum(hidden).item() / len(hidden), rel=1e-4)
    assert found["attention"].item() == pytest.approx(3 * kl.item(), rel=1e-4)


def test_layers_heads_and_channels_are_paired_by_the_plan():
    teacher = toys.structure_of(toys.make_llama(num_hidden_layers=6))
    student = toys.structure_of(toys.make_llama(num_hidden_layers=3, hidden_size=16, num_attention_heads=2))
    heads = {"text.0.heads": [1, 2], "text.1.heads": [0, 3], "text.4.heads": [1, 3]}
    pairing = pair(student, teacher, Plan({"text": [0, 1, 4]}, heads | {"hidden": list(range(0, 32, 2))}), 0)
    assert (pairing.blocks, pairing.streams) == ([0, 1, 4], [0, 3, 5])
    assert [each.argmax(1).tolist() for each in pairing.heads] == list(heads.values())
    assert (pairing.projection @ torch.ones(16)).tolist() == [1, 0] * 16


def test_without_a_plan_layers_and_heads_are_paired_evenly():
    teacher = toys.structure_of(toys.make_llama(num_hidden_layers=6, hidden_size=48, num_attention_heads=6))
    pairing = pair(toys.structure_of(toys.make_llama(num_hidden_layers=2)), teacher, None, 0)
    assert pairing.blocks == pairing.streams == [2, 5]
    expected = [[2, 1, 0, 0, 0, 0], [0, 1, 2, 0, 0, 0], [0, 0, 0, 2, 1, 0], [0, 0, 0, 0, 1, 2]]
    torch.testing.assert_close(pairing.heads[0], torch.tensor(expected) / 3)


def test_the_students_own_attempts_are_no_hard_labels(tokenizer):
    objective = objective_for(toys.make_llama(seed=1), toys.make_llama(), tokenizer, hard_weight=1)
    losses = objective(toys.TASK.batches([replace(s, attempt=True) for s in some_samples(0)], CPU)[0], "student")
    assert losses["cross_entropy"] == 0 < losses["forward_kl"]


def test_steering_shifts_repeats_and_the_end_in_the_models_own_answers_only():
    ids, scored = (5, 6, 7, 5, 6, 7, 5, 6, 9, 0), (False,) * 3 + (True,) * 7
    found = shifts([Sample(ids, scored), Sample(ids, scored, own_chat=True)], ends={0}, strength=0.5)
    logits = torch.cat([found.apply(torch.zeros(7, 10), slice(start, start + 7)) for start in (0, 7)])
    expected = torch.zeros(14, 10)
    expected[8:, 0] = 1.25  # an answer may not end before it has begun
    expected[12, 7] = -2  # after the answer's second "5 6"; the prompt's does not count
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("name", families.SETTINGS)
def test_the_fast_kernels_change_no_result(name, tokenizer):
    source = Source(families.make(name).double(), tokenizer)
    rows = [toys.random_samples([140, 31, 9]), toys.random_samples([180], seed=1)]
    results, setup = [], Setup(10**6, embeddings=True)
    for fast in (False, True):
        model = working_copy(source, setup, 0)
        with ExitStack() as stack:
            if fast:
                stack.enter_context(strip_attention(model))
                fuse_norms(model, source.structure.family.norm_offset)
                save_memory(source, model, setup)
            batches = [batch for row in rows for batch in source.task.packed([row], 192, CPU)]
            features = torch.cat([source.task.features(model, batch) for batch in batches])
        results.append((features, torch.autograd.grad(features.sin().sum(), [*model.base_model.parameters()])))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)  # transformers' norms round to fp32


def test_what_is_cheap_to_compute_again_is_not_kept():
    gate, up, weight = (torch.randn(2, 8, 8, requires_grad=True) for _ in range(3))
    with lean_backward():
        product = torch.nn.functional.silu(gate) * up
        output, memory = product @ weight[0], StorageWeakRef(product.untyped_storage())
    expected = torch.autograd.grad((torch.nn.functional.silu(gate) * up @ weight[0]).sum(), [gate, up, weight])
    del product
    assert memory.expired()
    torch.testing.assert_close(torch.autograd.grad(output.sum(), [gate, up, weight]), expected)
