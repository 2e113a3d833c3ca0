"""Next-token prediction."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from paredown.data.samples import Sample
from paredown.hardware import Hardware
from paredown.losses import Head
from paredown.tasks.base import Batch

_ALIGN = 16  # few distinct shapes: the CPU's matrix kernels are compiled for each one


class LanguageModelling:
    loader = AutoModelForCausalLM

    def batches(self, samples: Sequence[Sample], hardware: Hardware) -> list[Batch]:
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
        return [collate(group, hardware.device) for group in groups]

    def features(self, model: Any, batch: Batch) -> Tensor:
        return model.base_model(**batch.inputs, use_cache=False).last_hidden_state[batch.scored]

    def head(self, model: Any) -> Head:
        return model.get_output_embeddings()


def collate(samples: Sequence[Sample], device: torch.device) -> Batch:
    """Padding goes on the right, where causal attention never sees it, so the model needs no mask."""
    width = _padded(max(map(len, samples)))
    ids = torch.tensor([sample.ids + (0,) * (width - len(sample)) for sample in samples], device=device)
    scored = torch.tensor([s.scored[1:] + (False,) * (width + 1 - len(s)) for s in samples], device=device)
    real = torch.arange(width, device=device) < torch.tensor([len(s) for s in samples], device=device)[:, None]
    return Batch({"input_ids": ids}, real, scored, labels=ids.roll(-1, dims=1)[scored], samples=samples)


def _padded(length: int) -> int:
    return -(-length // _ALIGN) * _ALIGN
