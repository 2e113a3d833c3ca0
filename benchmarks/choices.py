"""Multiple-choice accuracy as lm-evaluation-harness's acc_norm: the likeliest choice per character of its text.

A question and all its choices share one row, in which a choice sees only the question and itself. So the question is
read once, and the head runs only where a choice's token is predicted.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from protocol import read_rows, score_tokens
from torch.nn.utils.rnn import pad_sequence

PASS_TOKENS = 1024


class Question(NamedTuple):
    tokens: torch.Tensor  # [length, 3]: id, position, and the choice that it belongs to, or -1
    targets: torch.Tensor  # [count, 3]: the index in `tokens` that predicts it, id, choice
    characters: torch.Tensor  # of each choice
    label: int


def read_questions(path: str, tokenizer, count: int) -> list[Question]:
    """`count` evenly spaced rows of `question`, `choices` and `label`, longest first."""
    rows, first = read_rows(Path(path)), tokenizer("")["input_ids"][:1]
    questions = []
    for index in torch.linspace(0, len(rows) - 1, min(count, len(rows)), dtype=torch.float64).round().long():
        row = rows[index]
        prompt = f"Question: {row['question']}\nAnswer:"
        texts = [prompt, *(f"{prompt} {choice}" for choice in row["choices"])]
        context, *wholes = (first + ids for ids in tokenizer(texts, add_special_tokens=False)["input_ids"])
        tokens, targets = [(token, position, -1) for position, token in enumerate(context)], []
        for choice, whole in enumerate(wholes):
            ids = whole[len(context) :]
            sources = [len(context) - 1, *range(len(tokens), len(tokens) + len(ids) - 1)]
            targets += [(source, token, choice) for source, token in zip(sources, ids, strict=True)]
            tokens += [(token, position, choice) for position, token in enumerate(ids[:-1], len(context))]
        characters = torch.tensor([len(choice) for choice in row["choices"]])
        questions.append(Question(torch.tensor(tokens), torch.tensor(targets), characters, row["label"]))
    return sorted(questions, key=lambda question: -len(question.tokens))


def accuracy(model, questions: list[Question]) -> float:
    right = done = 0
    while done < len(questions):
        batch = questions[done : done + max(1, PASS_TOKENS // len(questions[done].tokens))]
        for question, scores in zip(batch, log_likelihoods(model, batch), strict=True):
            right += (scores / question.characters).argmax().item() == question.label
        done += len(batch)
    return right / done


@torch.no_grad()
def log_likelihoods(model, batch: list[Question]) -> list[torch.Tensor]:
    """Of each choice of each question."""
    ids, positions, owners = pad_sequence([q.tokens for q in batch], batch_first=True).to(model.device).unbind(-1)
    sources, targets, _ = torch.cat([question.targets for question in batch]).to(model.device).unbind(-1)
    counts = [len(question.targets) for question in batch]
    rows = torch.repeat_interleave(torch.tensor(counts)).to(model.device)
    visible = ((owners[:, None] == -1) | (owners[:, None] == owners[:, :, None])).tril()  # padding comes last
    mask = torch.where(visible, 0.0, -torch.inf)[:, None].to(model.dtype)
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][rows, sources]):
        logits = model(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits
    scores = score_tokens(logits, targets).cpu().split(counts)
    pairs = zip(batch, scores, strict=True)
    return [torch.zeros(len(q.characters)).index_add(0, q.targets[:, 2], each) for q, each in pairs]
