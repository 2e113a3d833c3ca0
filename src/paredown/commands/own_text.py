"""The stage in which a job's original model writes."""

import itertools
import math
import random
from collections.abc import Sequence
from functools import partial
from typing import Any

from paredown.commands.budget import Budget
from paredown.data.corpus import HELD_OUT_SHARE, OWN_SHARE, OWN_TEXT, Corpus
from paredown.data.samples import Document, Encoder, Sample, count_tokens
from paredown.data.writing import answer, write
from paredown.options import JobOptions
from paredown.progress import Advance

ANSWERS = "the teacher's answers to held-out prompts"
_MOST_ANSWERS = 4  # to one prompt

Written = dict[str, list[Any]]  # samples as JSON, by their use


def write_own(
    model: Any,
    encoder: Encoder,
    reader: Encoder | None,
    prompts: Sequence[Document],
    options: JobOptions,
    budget: Budget,
    advance: Advance,
) -> Written:
    """Answers to the user's prompts, and free text for the rest of the budget, of which it gets at least a sixth."""
    answered = partial(answer, model, encoder, rows=budget.writing_rows, advance=advance, reader=reader)
    part = max(1, int(len(prompts) * HELD_OUT_SHARE)) if len(prompts) >= 10 else 0
    every, learnt = bool(getattr(options, "epochs", None)) and options.own_tokens is None, prompts[2 * part :]
    shuffled = random.Random(options.seed).sample(learnt, len(learnt))
    cycles = itertools.chain.from_iterable([shuffled] * (1 if every else _MOST_ANSWERS))
    written = {
        "held_out": answered(prompts[:part], budget.own_held_out, seed=0),
        "validation": answered(prompts[part : 2 * part], budget.own_validation, seed=0),
        "answers": answered(cycles, math.inf if every else (1 - OWN_SHARE) * budget.own, seed=options.seed),
    }
    answers = count_tokens(written["answers"])
    free = round(answers * OWN_SHARE if every and answers else max(OWN_SHARE * budget.own, budget.own - answers))
    tokens = free + budget.own_held_out + budget.own_validation
    written["free"] = write(model, encoder, tokens, budget.writing_rows, options.seed, advance, reader)
    return {use: [(s.ids, s.scored, s.own_chat) for s in samples] for use, samples in written.items()}


def add_own(corpus: Corpus, written: Written, budget: Budget, seed: int) -> None:
    samples = {use: [Sample(tuple(a), tuple(b), chat) for a, b, chat in rows] for use, rows in written.items()}
    if samples["held_out"]:
        corpus.held_out[ANSWERS] = samples["held_out"]
    corpus.validation += samples["validation"]
    free = corpus.hold_out(OWN_TEXT, samples["free"], budget.own_held_out, budget.own_validation)
    corpus.own = free + samples["answers"] if budget.own else []
    if samples["answers"]:
        random.Random(seed).shuffle(corpus.own)
