"""Next-token prediction."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from more_itertools import sliced
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from paredown.data.samples import Encoder, Sample, count_tokens
from paredown.hardware import Hardware
from paredown.tasks.base import Batch

_ALIGN = 16  # few distinct shapes: the CPU's matrix kernels are compiled for each one


class LanguageModelling:
    loader, classes, generates = AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING, True
    sees = talks = draws = False

    def encoder(self, model: Any, length: int) -> Encoder:
        return Encoder(model.tokenizer, length, model.ends)

    def batches(self, samples: Sequence[Sample], hardware: Hardware) -> list[Batch]:
        return [collate([[sample] for sample in group], hardware) for group in group_by_length(samples, hardware)]

    def packed(self, rows: Sequence[Sequence[Sample]], width: int, hardware: Hardware) -> list[Batch]:
        count = max(1, hardware.pass_tokens // padded(width))
        return [collate(some, hardware, width) for some in sliced(rows, count)]

    def features(self, model: Any, batch: Batch) -> Tensor:
        return model.base_model(**batch.inputs, use_cache=False).last_hidden_state[batch.scored]

    def head(self, model: Any, kind: str = "") -> nn.Module:
        linear, cap = model.get_output_embeddings(), getattr(model.config, "final_logit_softcapping", None)
        return _Capped(linear, cap) if cap else linear


class _Capped(nn.Module):
    def __init__(self, linear: nn.Module, cap: float) -> None:
        super().__init__()
        self.linear, self.cap = linear, cap

    def forward(self, features: Tensor) -> Tensor:
        return torch.tanh(self.linear(features) / self.cap) * self.cap


def group_by_length(samples: Sequence[Sample], hardware: Hardware) -> list[list[Sample]]:
    """Samples of like length go together, so that little is spent on padding."""
    groups: list[list[Sample]] = []
    for sample in sorted(samples, key=len, reverse=True):
        width = len(groups[-1][0]) if groups else 0
        fits = groups and padded(width) * (len(groups[-1]) + 1) <= hardware.pass_tokens
        # On a GPU, a further pass costs more than any padding.
        if fits and not (hardware.is_cpu and width - len(sample) > 64):
            groups[-1].append(sample)
        else:
            groups.append([sample])
    return groups


def collate(rows: Sequence[Sequence[Sample]], hardware: Hardware, width: int = 0) -> Batch:
    """Each row holds its samples end to end. Their positions restart, which tells the model to keep them apart.

    Padding goes on the right, where causal attention never sees it, so the model needs no mask for it.
    """
    width = max(width, *map(count_tokens, rows))
    width = max(width, min(padded(width), hardware.context))
    ids, labels, real, scored = table = numpy.zeros((4, len(rows), width), dtype=numpy.int64)
    positions = numpy.tile(numpy.arange(width), (len(rows), 1))
    for number, row in enumerate(rows):
        start = 0
        for sample in row:
            end = start + len(sample)
            ids[number, start:end], real[number, start:end] = sample.ids, True
            scored[number, start : end - 1] = sample.scored[1:]
            labels[number, start : end - 1] = -1 if sample.attempt else sample.ids[1:]
            positions[number, start:] = numpy.arange(width - start)
            start = end
    tensors = torch.from_numpy(table).to(hardware.device)
    inputs, counted = {"input_ids": tensors[0].clone()}, tensors[3].bool()
    if any(len(row) > 1 for row in rows):
        inputs["position_ids"] = torch.from_numpy(positions).to(hardware.device)
    return Batch(inputs, tensors[2].bool(), counted, tensors[1][counted], [sample for row in rows for sample in row])


def padded(length: int) -> int:
    return -(-length // _ALIGN) * _ALIGN
