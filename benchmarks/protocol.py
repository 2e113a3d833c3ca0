"""How every side is measured: from its saved folder, on evenly spaced windows of a text and on fixed questions."""

import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from paredown.hardware import choose_hardware

WINDOW = 512
CHUNK = 32


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def read_text(source: str, split: str) -> str:
    """A text file as it is; or the text of JSON Lines, or of a hub data set named owner/name[:config[:split]]."""
    path = Path(source)
    if path.suffix == ".jsonl":
        rows = read_rows(path)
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


def load_model(source: str | Path, device: torch.device, dtype: torch.dtype):
    """With plain transformers, unless the layers differ in size, which no stock config can hold."""
    config = Path(source, "config.json")
    if config.exists() and "paredown_uneven" in json.loads(config.read_text(encoding="utf-8")):
        import paredown

        return paredown.load(source, dtype=dtype).to(device).eval()
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(device)


def get_layers(model) -> nn.ModuleList:
    return next(child for child in model.base_model.children() if isinstance(child, nn.ModuleList))


def describe_shape(model) -> str:
    """Layers x hidden x MLP, and heads; a range where the layers differ."""
    config, layers = model.config, get_layers(model)
    heads, widths = [], []
    for layer in layers:
        attention = getattr(layer, "self_attn", None) or layer.attn
        output = getattr(attention, "o_proj", None) or attention.c_proj
        heads.append(output.weight.numel() // config.hidden_size // attention.head_dim)
        output = getattr(layer.mlp, "down_proj", None) or layer.mlp.c_proj
        widths.append(output.weight.numel() // config.hidden_size)
    width, heads = ("-".join(map(str, sorted({min(sizes), max(sizes)}))) for sizes in (widths, heads))
    return f"{len(layers)} x {config.hidden_size} x {width}, {heads} heads"


@torch.no_grad()
def centre_logits(model):
    """Subtract the head's mean row, which changes no probability: GPT-2's logits lie near -100, where bf16 is coarse.

    This unties the head, so count the parameters first.
    """
    if not getattr(model.config, "final_logit_softcapping", None):
        head = model.get_output_embeddings()
        head.weight = nn.Parameter((head.weight - head.weight.mean(0, dtype=torch.float32)).to(head.weight.dtype))
    return model


@torch.no_grad()
def predict(model, row: torch.Tensor) -> torch.Tensor:
    """[tokens - 1, vocabulary]: the logits of what follows each token."""
    return model(row[None].to(model.device), use_cache=False).logits[0, :-1]


def normalise(logits: torch.Tensor) -> Iterator[torch.Tensor]:
    """Log-probabilities in fp32, a few rows at a time: a whole window's would take 100 MB."""
    return (chunk.log_softmax(-1, dtype=torch.float32) for chunk in logits.split(CHUNK))


def score_tokens(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The log-probability of each target."""
    pairs = zip(normalise(logits), targets.split(CHUNK), strict=True)
    return torch.cat([chunk.gather(1, ids[:, None])[:, 0] for chunk, ids in pairs])


def loss_and_kl(model, samples: torch.Tensor, original: list[torch.Tensor] | None = None) -> tuple[float, float]:
    """Nats per token: the loss, and KL(original || model) given the original's `predict` for each row."""
    total = kl = 0.0
    for number, row in enumerate(samples.to(model.device)):
        logits = predict(model, row)
        total -= score_tokens(logits, row[1:]).sum().item()
        if original:
            pairs = zip(normalise(original[number].to(model.device)), normalise(logits), strict=True)
            kl += sum((theirs.exp() * (theirs - ours)).sum().item() for theirs, ours in pairs)
    count = samples[:, 1:].numel()
    return total / count, kl / count


class Judge:
    """Holds the original's predictions on some texts."""

    def __init__(self, original: str, texts: list[str], count: int) -> None:
        disable_progress_bar()
        tokenizer, self.hardware = AutoTokenizer.from_pretrained(original), choose_hardware()
        self.tests, model = [windows(read_text(name, "test"), tokenizer, count) for name in texts], self.load(original)
        self.predictions = [[predict(model, row).cpu() for row in test] for test in self.tests]

    def load(self, source: str | Path):
        return centre_logits(load_model(source, self.hardware.device, self.hardware.dtype))

    def divergences(self, source: str | Path) -> list[float]:
        """KL(original || model) on each text."""
        model = self.load(source)
        return [loss_and_kl(model, *pair)[1] for pair in zip(self.tests, self.predictions, strict=True)]


def loss(model, samples: torch.Tensor) -> float:
    return loss_and_kl(model, samples)[0]


def decode_speeds(models: list, prompt: torch.Tensor, tokens: int = 24, repeats: int = 5) -> list[float]:
    """Median tokens per second of greedy decoding at batch 1. The models take turns, so that drift hits all alike."""
    settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, "use_cache": True}

    def decode(model) -> float:
        ids, start = prompt[None].to(model.device), time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **settings).cpu()
        return tokens / (time.perf_counter() - start)

    _warm_up, *rounds = ([decode(model) for model in models] for _ in range(1 + repeats))
    return [statistics.median(speeds) for speeds in zip(*rounds, strict=True)]


def peak_memory() -> int:
    """Bytes: of the GPU where there is one, else this process's peak resident size, mapped files included."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved()
    status = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
