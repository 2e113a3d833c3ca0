"""Skipped without a GPU."""

import pytest
import torch
import toys
from transformers import AutoModelForCausalLM

import paredown
from paredown.calibration import Gram

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_bf16_statistics_are_summed_in_fp32():
    rows, gram = (300 * torch.randn(4096, 900, device="cuda")).bfloat16(), Gram(900, torch.device("cuda"))
    gram.add(rows)
    exact = rows.double().T @ rows.double()
    assert (gram.matrix() - exact).abs().max() < 1e-4 * exact.max()


def test_the_gpu_is_the_default_and_does_as_well_as_the_cpu(source, data):
    options = {
        "keep": "50%",
        "data": data,
        "steps": 20,
        "calibration_tokens": "8k",
        "own_tokens": 0,
        "eval_tokens": "2k",
    }
    gpu, cpu = (paredown.compress(source, device=device, **options).record for device in (None, "cpu"))
    assert torch.cuda.get_device_name() in gpu["protocol"]["hardware"]
    for on_gpu, on_cpu in zip(gpu["models"], cpu["models"], strict=True):
        assert on_gpu["perplexity"] == pytest.approx(on_cpu["perplexity"], rel=0.03)


def test_a_model_that_is_already_on_the_gpu_is_left_unchanged(source):
    model, before = (AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).cuda() for _ in range(2))
    result = paredown.compress(model, keep="50%", steps=6, eval_tokens=500)
    assert result.model.num_parameters() <= 0.5 * model.num_parameters()
    assert toys.same_weights(model, before)
