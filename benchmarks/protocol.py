"""How every side is measured: a saved folder, plain transformers, fp32, and evenly spaced windows of a text."""

import json
from pathlib import Path

import torch

WINDOW = 512


def read_text(source: str, split: str) -> str:
    """A text file as it is; or the text of JSON Lines, or of a hub data set named owner/name[:config[:split]]."""
    path = Path(source)
    if path.suffix == ".jsonl":
        rows = map(json.loads, path.read_text(encoding="utf-8").rstrip("\n").split("\n"))
    elif path.exists():
        return path.read_text(encoding="utf-8")
    else:
        from datasets import load_dataset

        name, config, chosen = [*source.split(":"), "", ""][:3]
        rows = load_dataset(name, config or None, split=chosen or split, streaming=True).take(50_000)
    texts = (row["text"] if "text" in row else f"{row['question']} {row['choices'][row['label']]}" for row in rows)
    return "".join(text if text.endswith("\n") else text + "\n" for text in texts)


def windows(text: str, tokenizer, count: int) -> torch.Tensor:
    ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    first = torch.tensor(tokenizer("")["input_ids"][:1], dtype=torch.long)  # the start token, if the model has one
    starts = torch.linspace(0, len(ids) - WINDOW, count, dtype=torch.float64).long()
    return torch.stack([torch.cat([first, ids[start : start + WINDOW - len(first)]]) for start in starts])


@torch.no_grad()
def loss(model, samples: torch.Tensor) -> float:
    samples = samples.to(model.device)
    return sum(model(row[None], labels=row[None]).loss.item() for row in samples) / len(samples)
