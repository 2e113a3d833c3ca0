import itertools
import math
import time

import pytest
import torch
import toys
from toys import CPU, QUICK, TASK
from transformers import AutoModelForCausalLM

import paredown
from paredown.data.samples import Sample
from paredown.distillation.objective import Distillation
from paredown.distillation.steering import shifts
from paredown.options import DistillOptions
from paredown.tasks import Batch
from paredown.tasks.language import collate
from paredown.training.fit import fit, learning_share
from paredown.training.objective import Objective, Phase


class PlainDescent(Distillation):
    """Adam would hide a gradient's scale."""

    keeps = "last"

    def phases(self):
        return [Phase("student", self.trained, 1.0, torch.optim.SGD)]


def one_step(batches):
    student = toys.make_llama(seed=1, initializer_range=0.02)
    working = CPU.place(student, [name for name, _ in student.named_parameters() if "layers" in name])
    teacher = CPU.place(toys.make_llama(initializer_range=0.02))
    history = fit(PlainDescent(working, teacher, TASK, toys.VOCAB, DistillOptions()), iter([batches]), [], 1, CPU.dtype)
    moves = [after - before for after, before in zip(working.parameters(), student.parameters(), strict=True)]
    move = torch.cat([move.flatten() for move in moves]).detach()
    assert 0 < move.norm() < 0.99 * learning_share(1, 1), "a clipped gradient would hide its scale too"
    return torch.tensor(history.losses[0]["forward_kl"]), move


def test_splitting_a_batch_changes_neither_loss_nor_gradient():
    samples = toys.random_samples([4, 31])
    whole = one_step([collate(samples, CPU)])
    torch.testing.assert_close(one_step([collate([sample], CPU) for sample in samples]), whole, atol=1e-6, rtol=1e-3)


def test_padding_changes_neither_loss_nor_gradient():
    batch = collate(toys.random_samples([4, 31]), CPU)
    ids, real, scored = (
        torch.nn.functional.pad(x, (0, 50)) for x in (batch.inputs["input_ids"], batch.real, batch.scored)
    )
    padded = Batch({"input_ids": ids}, real, scored, batch.labels)
    torch.testing.assert_close(one_step([padded]), one_step([batch]), atol=1e-6, rtol=1e-3)


def test_steering_shifts_repeats_and_the_end_in_the_models_own_answers_only():
    ids, scored = (5, 6, 7, 5, 6, 7, 5, 6, 9, 0), (False,) * 3 + (True,) * 7
    found = shifts([Sample(ids, scored), Sample(ids, scored, own_chat=True)], ends={0}, strength=0.5)
    logits = torch.cat([found.apply(torch.zeros(7, 10), slice(start, start + 7)) for start in (0, 7)])
    expected = torch.zeros(14, 10)
    expected[8:, 0] = 1.25  # an answer may not end before it has begun
    expected[12, 7] = -2  # after the answer's second "5 6"; the prompt's does not count
    assert torch.equal(logits, expected)


def test_steering_makes_a_damaged_student_end_its_answers_sooner(tokenizer):
    teacher, student = toys.make_llama(initializer_range=0.2), toys.make_llama(seed=1, initializer_range=0.2)
    options = QUICK | {"teacher": teacher, "tokenizer": tokenizer, "steps": 30, "own_tokens": "6k", "seq_len": 128}
    plain, steered = (paredown.distill(student, anti_loop=x, learning_rate=3e-3, **options) for x in (0, 2))
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "The cat sleeps in the garden."}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    before, after = (result.model(ids).logits[0, -9:].softmax(-1)[:, 0].mean() for result in (plain, steered))
    assert after > 2 * before


def test_a_student_that_equals_its_teacher_is_not_steered(source):
    assert paredown.distill(source, teacher=source, steps=1, **QUICK).record["training"]["anti_loop"] == 0


class Quadratic(Objective):
    """Each phase pulls its own number towards the batch."""

    def __init__(self, learning_rate=0.1):
        super().__init__()
        self.numbers = torch.nn.ParameterDict({name: torch.nn.Parameter(torch.ones(())) for name in ("a", "b")})
        self.learning_rate, self.finished = learning_rate, []

    def phases(self):
        return [Phase(name, [number], self.learning_rate) for name, number in self.numbers.items()]

    def counts(self, batch):
        return {"a": 1, "b": 1}

    def forward(self, batch, phase):
        return {name: (number.float() - batch) ** 2 for name, number in self.numbers.items() if phase in (name, None)}

    def after_step(self, step, steps):
        self.finished.append(step)


def test_every_phase_is_trained():
    objective = Quadratic()
    history = fit(objective, itertools.repeat([2.0]), [2.0], 60, torch.float32)
    assert [number.item() for number in objective.numbers.values()] == pytest.approx([2, 2], abs=0.1)
    assert objective.finished == list(range(1, 61))
    assert history.losses[0] == {"a": 1, "b": 1}


def test_updates_too_small_for_bf16_still_add_up():
    objective = Quadratic(learning_rate=1e-3)  # bf16 steps by 0.008 above 1
    fit(objective, itertools.repeat([2.0]), [2.0], 100, torch.bfloat16)
    assert objective.numbers["a"].dtype == torch.float32
    assert objective.numbers["a"].item() == pytest.approx(1.05, abs=0.01)


def test_the_best_step_is_kept_when_training_overshoots():
    objective = Quadratic()
    history = fit(objective, itertools.repeat([9.0]), [2.0], 40, torch.float32)
    assert 0 < history.kept_step < 40
    assert sum(objective(2.0, None).values()).item() == pytest.approx(min(loss for _, loss in history.validation))


@pytest.mark.parametrize("keeps", ["best", "last"])
def test_a_loss_that_is_not_finite_stops_training_and_never_reaches_the_weights(keeps):
    objective = Quadratic()
    objective.keeps = keeps
    history = fit(objective, iter([[2.0]] * 12 + [[math.nan]]), [2.0], 40, torch.float32)
    assert "step 13" in history.stopped
    assert 1 < objective.numbers["a"].item() < 2.5


def test_a_time_becomes_a_step_count_that_repeats_the_run(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def a_second_each():
        while True:
            now[0] += 1
            yield [2.0]

    timed, counted = Quadratic(), Quadratic()
    history = fit(timed, a_second_each(), [2.0], 10_000, torch.float32, deadline=100)
    assert 90 <= history.steps == len(history.losses) <= 100
    fit(counted, a_second_each(), [2.0], history.steps, torch.float32)
    assert toys.same_weights(timed, counted)


@pytest.fixture(scope="module")
def pruned(source, data, tmp_path_factory):
    return paredown.prune(
        source, keep="40%", data=data, effort="fast", output=tmp_path_factory.mktemp("pruned"), **QUICK
    )


@pytest.mark.parametrize("loss", ["forward_kl", "reverse_kl", "jsd"])
def test_distillation_brings_the_student_closer(pruned, source, data, loss):
    result = paredown.distill(pruned, teacher=source, data=data, steps=25, learning_rate=2e-3, loss=loss, **QUICK)
    _, before, after = (model["quality"]["animals.txt"] for model in result.record["models"])
    assert after["kl"] < 0.9 * before["kl"]


def test_training_that_harms_returns_the_model_it_was_given_and_says_so(pruned, source, data):
    result = paredown.distill(pruned, teacher=source, data=data, steps=8, learning_rate=5.0, **QUICK)
    assert toys.same_weights(result.model, pruned.model)
    assert any("did not help" in note for note in result.record["notes"])


def test_a_teacher_with_a_padded_head_teaches_the_real_tokens_only(source, tokenizer, data):
    student, teacher = (AutoModelForCausalLM.from_pretrained(source) for _ in range(2))
    teacher.resize_token_embeddings(toys.VOCAB + 64)
    result = paredown.distill(
        student, teacher=teacher, tokenizer=tokenizer, data=data, steps=1, **QUICK | {"own_tokens": 0}
    )
    assert result.record["training"]["history"]["validation"][0][1] == pytest.approx(0, abs=1e-6)


def test_a_teacher_with_another_tokenizer_is_refused(source, tmp_path):
    other = toys.save(toys.make_llama(), toys.make_tokenizer(seed=5), tmp_path)
    with pytest.raises(paredown.ParedownError, match="different tokenizers"):
        paredown.distill(other, teacher=source)
    with pytest.raises(paredown.ParedownError, match="different tokenizers"):
        paredown.distill(toys.make_llama(), tokenizer=toys.make_tokenizer(seed=5), teacher=source)


@pytest.mark.parametrize(("bound", "tokens"), [({"tokens": "10k"}, 10_240), ({"steps": 3, "batch_tokens": 512}, 1536)])
def test_training_has_the_length_asked_for(pruned, source, data, bound, tokens):
    training = paredown.distill(pruned, teacher=source, data=data, **bound, **QUICK).record["training"]
    assert training["tokens"] == pytest.approx(tokens, abs=bound.get("batch_tokens", 1024) / 2)


def test_an_epoch_is_one_pass(pruned, source, data):
    record = paredown.distill(pruned, teacher=source, data=data, epochs=1, **QUICK | {"own_tokens": 0}).record
    assert record["training"]["tokens"] == pytest.approx(record["data"]["user"]["tokens"], abs=1536)
