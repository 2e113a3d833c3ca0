"""Multiple choice, with lm-eval's prompt and its two accuracies.

A question and all its choices are one row: a tree of tokens, each of which sees only its ancestors. So whatever the
choices share is read once, and the head runs only where a choice's token is predicted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from paredown.data.choices import Question
from paredown.data.samples import Encoder
from paredown.evaluation.intervals import Intervals, means
from paredown.evaluation.quality import finite
from paredown.hardware import Hardware
from paredown.losses import cached_rows, chunks, log_probabilities
from paredown.progress import Advance
from paredown.tasks import TASKS

_ALIGN = 4  # few distinct shapes, and little padding


@dataclass
class _Tree:
    nodes: dict[tuple[int, int], int] = field(default_factory=dict)  # (its parent, its token) -> its place
    paths: list[list[int]] = field(default_factory=list)  # the places that each choice reads
    targets: list[Sequence[int]] = field(default_factory=list)  # and the tokens that the last of those predict

    def add(self, ids: Sequence[int], scored: int) -> None:
        path = [-1]
        for token in ids[:-1]:
            path.append(self.nodes.setdefault((path[-1], token), len(self.nodes)))
        self.paths.append(path[1:])
        self.targets.append(ids[len(ids) - min(scored, len(ids) - 1) :])


def choice_scores(
    model: Any, encoder: Encoder, questions: Sequence[Question], hardware: Hardware, advance: Advance
) -> tuple[dict[str, float], Intervals]:
    right: dict[str, list[float]] = {"accuracy": [], "accuracy_norm": []}
    for question, scores in zip(questions, log_likelihoods(model, encoder, questions, hardware, advance), strict=True):
        finite(scores, "the questions")
        by_character = [score / len(choice) for score, choice in zip(scores, question.choices, strict=True)]
        for listed, values in zip(right.values(), (scores, by_character), strict=True):
            listed.append(values.index(max(values)) == question.label)
    return means(right)


@torch.no_grad()
def log_likelihoods(
    model: Any, encoder: Encoder, questions: Sequence[Question], hardware: Hardware, advance: Advance
) -> list[list[float]]:
    """Of each choice. A question loses its start where it exceeds the context, or a window that the mask would lift."""
    longest = min(encoder.length, getattr(model.config, "sliding_window", None) or encoder.length)
    prompts = [f"Question: {question.text}\nAnswer:" for question in questions]
    texts = [p + end for p, q in zip(prompts, questions, strict=True) for end in ("", *(f" {c}" for c in q.choices))]
    encoded, trees = iter(encoder.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]), []
    for question in questions:
        trees.append(tree := _Tree())
        context = next(encoded)
        for whole in (next(encoded) for _ in question.choices):
            ending = whole[min(len(context), len(whole) - 1) :]
            tree.add((encoder.start + context + ending)[-longest - 1 :], len(ending))
    waiting = sorted(range(len(trees)), key=lambda number: -len(trees[number].nodes))
    found: dict[int, list[float]] = {}
    while len(found) < len(trees):
        width = -(-len(trees[waiting[len(found)]].nodes) // _ALIGN) * _ALIGN
        group = waiting[len(found) : len(found) + max(1, hardware.pass_tokens // width)]
        scores = iter(_scores(model, [trees[number] for number in group], width).tolist())
        found |= {number: [next(scores) for _ in trees[number].paths] for number in group}
        advance(len(group))
    return [found[number] for number in range(len(trees))]


def _scores(model: Any, trees: Sequence[_Tree], width: int) -> Tensor:
    ids, positions = numpy.zeros((2, len(trees), width), dtype=numpy.int64)
    visible, wanted, choices = numpy.tile(numpy.eye(width, dtype=bool), (len(trees), 1, 1)), [], 0
    for row, tree in enumerate(trees):
        ids[row, : len(tree.nodes)] = [token for _, token in tree.nodes]
        for path, targets in zip(tree.paths, tree.targets, strict=True):
            positions[row, path] = range(len(path))
            visible[row][numpy.ix_(path, path)] = numpy.tri(len(path), dtype=bool)
            wanted += [
                (row * width + at, token, choices) for at, token in zip(path[-len(targets) :], targets, strict=True)
            ]
            choices += 1
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": visible[:, None]}
    given = {key: torch.from_numpy(value).to(model.device) for key, value in inputs.items()}
    given["attention_mask"] = torch.where(given["attention_mask"], 0.0, -torch.inf).to(model.dtype)
    places, tokens, owners = torch.tensor(sorted(wanted), device=model.device).T
    places, rows = places.unique_consecutive(return_inverse=True)
    features = model.base_model(**given, use_cache=False).last_hidden_state.flatten(0, 1)[places]
    found = torch.zeros(len(rows), device=model.device)
    for part in chunks(features):
        logits = TASKS["language"].head(model)(features[part])
        for at in chunks(logits, cached_rows(logits)):
            first, predicted = part.start + at.start, log_probabilities(logits[at])
            here = (rows >= first) & (rows < first + len(predicted))
            found[here] = predicted[rows[here] - first, tokens[here]].float()
    return found.new_zeros(choices).index_add_(0, owners, found)
