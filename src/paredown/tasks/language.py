"""Next-token prediction."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from paredown.data.samples import Encoder, Sample
from paredown.hardware import Hardware
from paredown.losses import Head
from paredown.tasks.base import Batch

_ALIGN = 16  # few distinct shapes: the CPU's matrix kernels are compiled for each one


class LanguageModelling:
    loader, classes, generates = AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING, True

    def encoder(self, tokenizer: Any, length: int, config: Any, ends: Collection[int]) -> Encoder:
        return Encoder(tokenizer, length, ends)

    def batches(self, samples: Sequence[Sample], hardware: Hardware) -> list[Batch]:
        return [collate(group, hardware) for group in group_by_length(samples, hardware)]

    def features(self, model: Any, batch: Batch) -> Tensor:
        return model.base_model(**batch.inputs, use_cache=False).last_hidden_state[batch.scored]

    def head(self, model: Any) -> Head:
        linear, cap = model.get_output_embeddings(), getattr(model.config, "final_logit_softcapping", None)
        return (lambda features: torch.tanh(linear(features) / cap) * cap) if cap else linear


def group_by_length(samples: Sequence[Sample], hardware: Hardware) -> list[list[Sample]]:
    """Samples of like length go together, so that little is spent on padding."""
    groups: list[list[Sample]] = []
    for sample in sorted(samples, key=len, reverse=True):
        width = len(groups[-1][0]) if groups else 0
        fits = groups and _padded(width) * (len(groups[-1]) + 1) <= hardware.pass_tokens
        # On a GPU, a further pass costs more than any padding.
        if fits and not (hardware.is_cpu and width - len(sample) > 64):
            groups[-1].append(sample)
        else:
            groups.append([sample])
    return groups


def collate(samples: Sequence[Sample], hardware: Hardware) -> Batch:
    """Padding goes on the right, where causal attention never sees it, so the model needs no mask."""
    width, device = max(map(len, samples)), hardware.device
    width = max(width, min(_padded(width), hardware.context))
    ids = torch.tensor([sample.ids + (0,) * (width - len(sample)) for sample in samples], device=device)
    scored = torch.tensor([s.scored[1:] + (False,) * (width + 1 - len(s)) for s in samples], device=device)
    real = torch.arange(width, device=device) < torch.tensor([len(s) for s in samples], device=device)[:, None]
    return Batch({"input_ids": ids}, real, scored, labels=ids.roll(-1, dims=1)[scored], samples=samples)


def _padded(length: int) -> int:
    return -(-length // _ALIGN) * _ALIGN
