"""Perplexity and bits per byte or else accuracy, and closeness to a reference model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from paredown.data.samples import Encoder, Sample, count_tokens, describe, scored_text
from paredown.errors import ParedownError
from paredown.evaluation.intervals import Intervals, of_ratio, of_share
from paredown.hardware import Hardware
from paredown.losses import cached_rows, chunks, forward_kl, log_probabilities
from paredown.progress import Advance
from paredown.tasks import Batch, Task

OTHER_TOKENIZER = "The tokenizers differ, so compare bits per byte. Perplexities are not comparable."


class Exam:
    """Scores models on the same samples. The first model is the reference, and must stay in memory."""

    def __init__(
        self, held_out: Mapping[str, Sequence[Sample]], task: Task, tokenizer: Any, hardware: Hardware, rolling: int = 0
    ):
        """`rolling` is the length of the windows, if they are lm-eval's."""
        self.held_out, self.task, self.tokenizer = held_out, task, tokenizer
        hardware = replace(hardware, pass_tokens=hardware.pass_tokens * 17 // 16) if rolling else hardware
        self.batches = {
            name: [_without_last(batch, rolling) if rolling else batch for batch in task.batches(samples, hardware)]
            for name, samples in held_out.items()
        }
        self.tokens = sum(map(count_tokens, held_out.values()))
        self.reference: Any = None
        self.reference_features: dict[tuple[str, int], Tensor] = {}

    def describe(self) -> dict[str, dict[str, Any]]:
        return {name: describe(samples) for name, samples in self.held_out.items()}

    @torch.no_grad()
    def score(self, model: Any, advance: Advance) -> dict[str, Any]:
        """`quality` and its `intervals` by source, and the first source's `perplexity`. The reference has no `kl`."""
        self.reference = self.reference or model
        figures, intervals = {}, {}
        for name, batches in self.batches.items():
            parts = []
            for number, batch in enumerate(batches):
                parts.append(self._by_sample(model, batch, (name, number)))
                advance(batch.tokens)
            sums = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
            figures[name], intervals[name] = self._figures(sums, [s for batch in batches for s in batch.samples], name)
        headline = next(iter(figures.values()), {})
        found = {key: headline[key] for key in ("perplexity", "accuracy") if key in headline}
        return found | {"quality": figures, "intervals": intervals}

    def _by_sample(self, model: Any, batch: Batch, place: tuple[str, int]) -> dict[str, Tensor]:
        features, parts = self.task.features(model, batch), []
        theirs = self.reference_features.setdefault(place, features)
        for rows in chunks(features):
            reference = None if theirs is features else self.task.head(self.reference)(theirs[rows])
            logits, labels = self.task.head(model)(features[rows]), batch.labels[rows]
            for at in chunks(logits, cached_rows(logits)):
                compared = None if reference is None else reference[at]
                parts.append(scores_of(logits[at], compared, labels[at], not self.task.generates))
        owners, empty = batch.scored.nonzero()[:, 0].cpu(), torch.zeros(len(batch.samples), dtype=torch.float64)
        return {key: empty.index_add(0, owners, torch.cat([p[key] for p in parts]).cpu().double()) for key in parts[0]}

    def _figures(self, sums: dict[str, Tensor], samples: list[Sample], name: str) -> tuple[dict[str, float], Intervals]:
        targets = torch.tensor([sample.targets for sample in samples])
        figures = means_of({key: each.sum().item() for key, each in sums.items()}, int(targets.sum()), name)
        if not self.task.generates:
            return figures, share_intervals(figures, len(samples), int(sums["labelled"].sum()))
        sizes = torch.tensor(
            [len(scored_text(s, self.tokenizer, 1).encode()) if s.size is None else s.size for s in samples]
        )
        bits = sums["loss"] / math.log(2)
        found = {key: of_ratio(sums[key], targets) for key in figures} | {"bits_per_byte": of_ratio(bits, sizes)}
        intervals = {key: bounds for key, bounds in found.items() if bounds}
        if intervals:
            intervals["perplexity"] = list(map(_perplexity, intervals["loss"]))
        if "top1_agreement" in intervals:
            intervals["top1_agreement"][1] = min(1.0, intervals["top1_agreement"][1])
        per_byte = bits.sum().item() / max(int(sizes.sum()), 1)
        return {"perplexity": _perplexity(figures["loss"]), "bits_per_byte": per_byte, **figures}, intervals


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def _without_last(batch: Batch, width: int) -> Batch:
    """A rolling window's last token is predicted and never read, and may lie beyond the model's context."""
    if batch.scored[:, width:].any():
        return batch
    inputs = {key: value[:, :width] for key, value in batch.inputs.items()}
    return replace(batch, inputs=inputs, scored=batch.scored[:, :width])


def scores_of(logits: Tensor, reference: Tensor | None, labels: Tensor, classifies: bool) -> dict[str, Tensor]:
    """For each prediction."""
    predicted, known = log_probabilities(logits), labels >= 0
    scores = {"loss": -predicted.gather(1, labels.clamp(min=0)[:, None])[:, 0].where(known, 0), "labelled": known}
    if classifies:
        scores["accuracy"] = predicted.argmax(1) == labels
    if classifies and logits.shape[1] > 5:
        scores["top5"] = (predicted.topk(5).indices == labels[:, None]).any(1)
    if reference is not None:
        if (classes := min(logits.shape[1], reference.shape[1])) < logits.shape[1]:  # heads padded differently
            predicted = log_probabilities(logits[:, :classes])
        expected = log_probabilities(reference[:, :classes])
        scores["kl"] = forward_kl(predicted, expected)
        scores["top1_agreement"] = predicted.max(1).indices == expected.max(1).indices
    return scores


def share_intervals(figures: Mapping[str, float], samples: int, labelled: int) -> Intervals:
    """Of a classifier's figures."""
    counts = {"accuracy": labelled, "top5": labelled, "top1_agreement": samples}
    return {key: of_share(figures[key], count) for key, count in counts.items() if key in figures}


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
