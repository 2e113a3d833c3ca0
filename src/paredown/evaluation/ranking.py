"""Retrieval in both directions, and zero-shot classification, among all held-out images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from more_itertools import sliced
from torch import Tensor
from torch.nn.functional import cosine_similarity

from paredown.data.labels import Named
from paredown.hardware import Hardware
from paredown.losses import chunks, forward_kl, log_probabilities
from paredown.progress import Advance
from paredown.tasks.images import Eye, Shot
from paredown.tasks.retrieval import Matching, Retrieval

_RERANKED = {True: 16, False: 128}  # BLIP's matching head orders the best so many; by whether it is a CPU


@dataclass(frozen=True)
class Ranking:
    images: Tensor
    texts: Tensor
    logits: Tensor  # (images, texts)
    figures: dict[str, float]

    def against(self, reference: "Ranking") -> dict[str, float]:
        """In each image's choice among the texts; and, where the models share a space, in their embeddings."""
        found = {
            "kl": forward_kl(log_probabilities(self.logits), log_probabilities(reference.logits)).mean().clamp(min=0),
            "top1_agreement": (self.logits.argmax(1) == reference.logits.argmax(1)).float().mean(),
        }
        if self.images.shape == reference.images.shape:
            found["image_cosine"] = cosine_similarity(self.images, reference.images).mean()
            found["text_cosine"] = cosine_similarity(self.texts, reference.texts).mean()
        return {name: value.item() for name, value in found.items()}


def rank(model: Any, shots: Sequence[Shot], task: Retrieval, hardware: Hardware, advance: Advance) -> Ranking:
    eye = shots[0].eye
    captions = list(dict.fromkeys(caption for shot in shots for caption in shot.scene.captions))
    names = _class_names(shots, task, eye)
    texts = captions + [task.prompt(name, eye) for name in names] or [shot.texts[0][0] for shot in shots]
    seen, each = [], max(1, hardware.pass_tokens // max(eye.patches.values()))
    for some in sliced(shots, each):
        embeddings, states = task.see(model, eye.pixels(some, hardware))
        seen.append((embeddings.float(), states if states is None else states.cpu()))
        advance(len(some) * eye.length)
    images = torch.cat([embeddings for embeddings, _ in seen])
    parts = sliced(texts, 32)
    read = torch.cat([task.read(model, *eye.tokens(part, hardware.device)).float() for part in parts])
    logits, figures = task.similarities(model, images, read).cpu(), dict[str, float]()
    if captions:
        right = _table([shot.scene.captions for shot in shots], captions)
        ways = [logits[:, : len(captions)]] * 2
        if isinstance(task, Matching):
            tokens = [image for _, some in seen if some is not None for image in some]
            ways = _reranked(model, task, eye, tokens, captions, ways[0], hardware)
        for k in (1, 5, 10):
            figures[f"image_to_text_r{k}"] = recall(ways[0], right, k)
            figures[f"text_to_image_r{k}"] = recall(ways[1].T, right.T, k)
    if len(names) > 1:
        right = _table([[task.class_name(shot.scene, eye)] for shot in shots], names)
        figures |= {key: recall(logits[:, len(captions) :], right, k) for key, k in (("accuracy", 1), ("top5", 5))}
    return Ranking(images.cpu(), read.cpu(), logits, figures)


def recall(scores: Tensor, right: Tensor, k: int) -> float:
    """The share of rows with a right column among their best `k`, of those rows that have one at all."""
    found = right.gather(1, scores.topk(min(k, scores.shape[1])).indices).any(1)
    return (found.sum() / right.any(1).sum()).item()


def _table(rows: Sequence[Sequence[str | None]], columns: Sequence[str]) -> Tensor:
    """Whether each row has each column's text."""
    numbers = {text: number for number, text in enumerate(columns)}
    table = torch.zeros(len(rows), len(columns), dtype=torch.bool)
    for row, texts in zip(table, rows, strict=True):
        row[[numbers[text] for text in texts if text is not None]] = True
    return table


def _class_names(shots: Sequence[Shot], task: Retrieval, eye: Eye) -> list[str]:
    """All classes compete, and not only those that the held-out images happen to have."""
    present = [name for shot in shots if (name := task.class_name(shot.scene, eye))]
    listed = {shot.scene.label.names for shot in shots if isinstance(shot.scene.label, Named)}
    every = [each[0] for each in eye.classes] or [name for names in sorted(listed) for name in names]
    return list(dict.fromkeys([*every, *present])) if present else []


def _reranked(
    model: Any,
    task: Matching,
    eye: Eye,
    states: Sequence[Tensor],
    texts: Sequence[str],
    logits: Tensor,
    hardware: Hardware,
) -> list[Tensor]:
    """The scores for each image's choice of text, and for each text's choice of image."""
    best = [
        torch.zeros_like(logits, dtype=torch.bool).scatter_(
            axis, logits.topk(min(_RERANKED[hardware.is_cpu], size), axis).indices, True
        )
        for axis, size in ((1, logits.shape[1]), (0, logits.shape[0]))
    ]
    pairs, matched = (best[0] | best[1]).nonzero(), torch.zeros_like(logits)
    for rows in chunks(pairs, 16 if hardware.is_cpu else 256):
        images, numbers = pairs[rows].T
        tokens = eye.tokens([texts[number] for number in numbers], hardware.device)
        verdicts = (
            task.match(model, torch.stack([states[image] for image in images]).to(hardware.device), *tokens)
            .float()
            .cpu()
        )
        matched[images, numbers] = verdicts[:, 1] - verdicts[:, 0]
    above = matched - matched.min() + logits.max() - logits.min() + 1
    return [logits + above * chosen for chosen in best]
