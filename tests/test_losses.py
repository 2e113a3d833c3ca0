import math

import pytest
import torch

import paredown
from paredown.losses import cross_entropy, divergence, draw

TEACHER, STUDENT = [0.7, 0.2, 0.1], [0.2, 0.3, 0.5]


def by_hand(name, temperature, beta):
    p, q = ([x ** (1 / temperature) / sum(y ** (1 / temperature) for y in d) for x in d] for d in (TEACHER, STUDENT))
    mixture = [beta * a + (1 - beta) * b for a, b in zip(p, q, strict=True)]

    def kl(one, other):
        return sum(a * math.log(a / b) for a, b in zip(one, other, strict=True))

    values = {
        "forward_kl": kl(p, q),
        "reverse_kl": kl(q, p),
        "jsd": beta * kl(p, mixture) + (1 - beta) * kl(q, mixture),
    }
    return values[name] * temperature**2


@pytest.mark.parametrize("temperature", [1, 2])
@pytest.mark.parametrize(("name", "beta"), [("forward_kl", 0.5), ("reverse_kl", 0.5), ("jsd", 0.5), ("jsd", 0.1)])
def test_divergences_match_their_formulas(name, beta, temperature):
    student, teacher = torch.tensor([STUDENT]).log() + 3, torch.tensor([TEACHER]).log() - 1
    found = divergence(student, teacher, name, temperature, beta)[0].item()
    assert found == pytest.approx(by_hand(name, temperature, beta), rel=1e-5)


@pytest.mark.parametrize("beta", [0, 1, 0.0, 1.0])
def test_a_mixture_that_would_give_no_loss_is_refused(beta):
    with pytest.raises(paredown.ParedownError, match="forward_kl or reverse_kl"):
        paredown.distill("student", teacher="teacher", loss="jsd", jsd_beta=beta)


@pytest.mark.parametrize("name", ["forward_kl", "reverse_kl", "jsd", "cross_entropy"])
def test_closed_form_gradients_equal_finite_differences(name):
    torch.manual_seed(0)
    student, teacher, direction = 3 * torch.randn(3, 4, 50, dtype=torch.float64)

    def loss(logits):
        if name == "cross_entropy":
            return cross_entropy(logits, torch.tensor([3, -1, 49, 50]))
        return divergence(logits, teacher, name, temperature=1.7, beta=0.3)

    slope = (loss(student + 1e-6 * direction)[0] - loss(student - 1e-6 * direction)[0]) / 2e-6
    torch.testing.assert_close((loss(student)[1] * direction).sum(1), slope)


def test_nearly_equal_half_precision_logits_give_a_small_true_divergence():
    torch.manual_seed(0)
    teacher = (5 * torch.randn(64, 5000)).bfloat16()
    student = (teacher.float() + 0.05 * torch.randn(64, 5000)).bfloat16()
    exact = divergence(student.double(), teacher.double())[0]
    torch.testing.assert_close(divergence(student, teacher)[0].double(), exact, atol=1e-5, rtol=0.01)


def test_draws_follow_their_weights():
    drawn = draw(torch.tensor([[0.0, 3.0, 0.0, 1.0]]).expand(4000, 4), torch.Generator().manual_seed(0))
    assert (drawn.bincount() / 4000).tolist() == pytest.approx([0, 0.75, 0, 0.25], abs=0.03)
