import itertools
import json
import math
import time

import pytest
import torch
import toys

from paredown import ParedownError
from paredown.training.checkpoints import Checkpoints
from paredown.training.fit import fit
from paredown.training.objective import Objective, Phase
from paredown.training.optimizers import adamw
from paredown.training.placement import Placement
from paredown.training.schedule import Schedule


class Quadratic(Objective):
    """Each phase pulls its own number towards the batch."""

    def __init__(self, learning_rate=0.1, optimizer=adamw):
        super().__init__()
        self.numbers = torch.nn.ParameterDict({name: torch.nn.Parameter(torch.ones(())) for name in ("a", "b")})
        self.learning_rate, self.optimizer, self.finished = learning_rate, optimizer, []

    def phases(self):
        return [Phase(name, [number], self.learning_rate, self.optimizer) for name, number in self.numbers.items()]

    def counts(self, batch):
        return {"a": 1, "b": 1}

    def forward(self, batch, phase):
        return {name: (number.float() - batch) ** 2 for name, number in self.numbers.items() if phase in (name, None)}

    def after_step(self, step, steps):
        self.finished.append(step)


def train(objective, targets, schedule, dtype=torch.float32, checkpoints=None):
    """Validation pulls towards 2."""

    def updates(done):
        return ([target] for target in itertools.islice(targets, done, None))

    return fit(objective, updates, [2.0], schedule, Placement(torch.device("cpu"), dtype), checkpoints)


def test_every_phase_is_trained():
    objective = Quadratic()
    history = train(objective, itertools.repeat(2.0), Schedule(60))
    assert [number.item() for number in objective.numbers.values()] == pytest.approx([2, 2], abs=0.1)
    assert objective.finished == list(range(1, 61))
    assert history.losses[0] == {"a": 1, "b": 1}


def test_the_rate_warms_up_holds_and_decays():
    shares = [Schedule(100, warm_up=4).learning_share(step, 100) for step in range(1, 101)]
    assert shares[:25] == [0.25, 0.5, 0.75] + [1] * 22
    assert shares[62] == pytest.approx(0.5) and 0 < shares[-1] < 0.001


def test_a_large_gradient_is_clipped():
    objective = Quadratic(1.0, torch.optim.SGD)
    train(objective, [100.0], Schedule(1, warm_up=1, clip=0.5))
    assert objective.numbers["a"].item() == pytest.approx(1.5)


def test_only_matrices_decay():
    tensors = [torch.ones(2, 2), torch.ones(2)]
    for tensor in tensors:
        tensor.grad = torch.zeros_like(tensor)
    adamw(tensors, 0.5, decay=0.2).step()
    assert [tensor.mean().item() for tensor in tensors] == pytest.approx([0.9, 1])


def test_updates_too_small_for_bf16_still_add_up():
    objective = Quadratic(learning_rate=1e-3)  # bf16 steps by 0.008 above 1
    train(objective, itertools.repeat(2.0), Schedule(100), torch.bfloat16)
    assert objective.numbers["a"].dtype == torch.float32
    assert objective.numbers["a"].item() == pytest.approx(1.05, abs=0.01)


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_best_step_is_kept_when_training_overshoots(on_disk, tmp_path):
    objective = Quadratic()
    history = train(
        objective, itertools.repeat(9.0), Schedule(40), checkpoints=(on_disk and Checkpoints(tmp_path, 7)) or None
    )
    assert 0 < history.kept_step < 40
    assert sum(objective(2.0, None).values()).item() == pytest.approx(min(loss for _, loss in history.validation))


@pytest.mark.parametrize("keeps", ["best", "last"])
def test_a_loss_that_is_not_finite_stops_training_and_reaches_neither_weights_nor_files(keeps, tmp_path):
    objective = Quadratic()
    objective.keeps = keeps
    history = train(objective, [2.0] * 12 + [math.nan], Schedule(40), checkpoints=Checkpoints(tmp_path, 1))
    assert "step 13" in history.stopped
    assert 1 < objective.numbers["a"].item() < 2.5
    assert sorted(folder.name for folder in tmp_path.glob("step-*")) == ["step-11", "step-12"]


def test_a_resumed_run_remembers_its_best_step_from_before(tmp_path):
    whole, broken = Quadratic(), Quadratic()
    expected = train(whole, [9.0] * 40, Schedule(40))
    with pytest.raises(StopIteration):
        train(Quadratic(), [9.0] * 33, Schedule(40), checkpoints=Checkpoints(tmp_path, 5))
    found = train(broken, [9.0] * 40, Schedule(40), checkpoints=Checkpoints(tmp_path, 5))
    assert broken.finished == list(range(31, 41)) and found.kept_step < 30
    assert toys.same_weights(whole, broken)
    assert (found.losses, found.validation) == (expected.losses, expected.validation)


def test_a_checkpoint_that_is_damaged_or_of_a_later_version_is_named(tmp_path):
    train(Quadratic(), [2.0] * 8, Schedule(8), checkpoints=Checkpoints(tmp_path, 5))
    next((tmp_path / "step-5").glob("*.distcp")).write_bytes(b"")
    with pytest.raises(ParedownError, match="step-5 cannot be read"):
        train(Quadratic(), [2.0] * 8, Schedule(8), checkpoints=Checkpoints(tmp_path, 5))
    (tmp_path / "step-5" / "state.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(ParedownError, match="format version 2"):
        train(Quadratic(), [2.0] * 8, Schedule(8), checkpoints=Checkpoints(tmp_path, 5))


@pytest.mark.parametrize("first_step", [1, 30])  # seconds; it may compile
def test_a_time_becomes_a_step_count_that_repeats_the_run(monkeypatch, first_step):
    now = [first_step - 1.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0] if timed.started else 0.0)

    def a_second_each():
        timed.started = True
        while True:
            now[0] += 1
            yield 2.0

    timed, counted = Quadratic(), Quadratic()
    timed.started = False
    history = train(timed, a_second_each(), Schedule(10_000, seconds=100))
    assert history.steps == len(history.losses) and 90 <= now[0] <= 100
    train(counted, a_second_each(), Schedule(history.steps))
    assert toys.same_weights(timed, counted)
