"""Perplexity and bits per byte or else accuracy, and closeness to a reference model."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from paredown.data.samples import Encoder, Sample, count_tokens, describe, scored_text
from paredown.errors import ParedownError
from paredown.hardware import Hardware
from paredown.losses import cached_rows, chunks, forward_kl, log_probabilities
from paredown.progress import Advance
from paredown.tasks import Task

OTHER_TOKENIZER = "The tokenizers differ, so compare bits per byte. Perplexities are not comparable."


class Exam:
    """Scores models on the same samples. The first model is the reference, and must stay in memory."""

    def __init__(self, held_out: Mapping[str, Sequence[Sample]], task: Task, tokenizer: Any, hardware: Hardware):
        self.held_out, self.task, self.tokenizer = held_out, task, tokenizer
        self.batches = {name: task.batches(samples, hardware) for name, samples in held_out.items()}
        self.tokens = sum(map(count_tokens, held_out.values()))
        self.reference: Any = None
        self.reference_features: dict[str, list[Tensor]] = {}

    def describe(self) -> dict[str, dict[str, Any]]:
        return {name: describe(samples) for name, samples in self.held_out.items()}

    @torch.no_grad()
    def score(self, model: Any, advance: Advance) -> dict[str, Any]:
        """`quality` by source, and the first source's `perplexity`. The reference has no `kl` or `top1_agreement`."""
        self.reference = self.reference or model
        figures = {}
        for name, batches in self.batches.items():
            sums = Counter[str]()
            known = self.reference_features.setdefault(name, [])
            for number, batch in enumerate(batches):
                features = self.task.features(model, batch)
                if first := len(known) == number:
                    known.append(features)
                for rows in chunks(features):
                    reference = None if first else self.task.head(self.reference)(known[number][rows])
                    logits, labels = self.task.head(model)(features[rows]), batch.labels[rows]
                    for at in chunks(logits, cached_rows(logits)):
                        theirs = None if reference is None else reference[at]
                        sums.update(sums_of(logits[at], theirs, labels[at], not self.task.generates))
                advance(batch.tokens)
            figures[name] = self._figures(sums, name)
        headline = next(iter(figures.values()))
        return {key: headline[key] for key in ("perplexity", "accuracy") if key in headline} | {"quality": figures}

    def _figures(self, sums: Mapping[str, float], name: str) -> dict[str, float]:
        samples = self.held_out[name]
        means = means_of(sums, sum(sample.targets for sample in samples), name)
        if not self.task.generates:
            return means
        size = sum(len(scored_text(sample, self.tokenizer, start=1).encode()) for sample in samples)
        bits = sums["loss"] / math.log(2) / max(size, 1)
        return {"perplexity": math.exp(min(means["loss"], 700)), "bits_per_byte": bits, **means}


def sums_of(logits: Tensor, reference: Tensor | None, labels: Tensor, classifies: bool) -> dict[str, Any]:
    predicted = log_probabilities(logits)
    known = labels >= 0
    sums = {"loss": -predicted.gather(1, labels.clamp(min=0)[:, None])[known].sum(), "labelled": known.sum()}
    if classifies:
        sums["accuracy"] = (predicted.argmax(1) == labels).sum()
    if classifies and logits.shape[1] > 5:
        sums["top5"] = (predicted.topk(5).indices == labels[:, None]).sum()
    if reference is not None:
        if (classes := min(logits.shape[1], reference.shape[1])) < logits.shape[1]:  # heads padded differently
            predicted = log_probabilities(logits[:, :classes])
        expected = log_probabilities(reference[:, :classes])
        sums["kl"] = forward_kl(predicted, expected).sum()
        sums["top1_agreement"] = (predicted.max(1).indices == expected.max(1).indices).sum()
    return {name: value.item() for name, value in sums.items()}


def means_of(sums: Mapping[str, float], predictions: int, name: str) -> dict[str, float]:
    finite(sums.values(), name)
    means = {key: max(sums[key] / predictions, 0.0) for key in ("kl", "top1_agreement") if key in sums}
    if labelled := sums["labelled"]:
        means |= {key: max(sums[key] / labelled, 0.0) for key in ("loss", "accuracy", "top5") if key in sums}
    return means


def finite(values: Iterable[float], name: str) -> None:
    if not all(map(math.isfinite, values)):
        raise ParedownError(f"The model's predictions on {name} are not finite. Its weights may be damaged.")


def retokenized(held_out: Mapping[str, Sequence[Sample]], tokenizer: Any, encoder: Encoder) -> dict[str, list[Sample]]:
    """The same text for a model with another tokenizer. Chats become their answers: no template fits both models."""
    return {name: [new for s in samples for new in encoder.recode(s, tokenizer)] for name, samples in held_out.items()}
