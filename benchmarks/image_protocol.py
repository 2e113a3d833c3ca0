"""What the image benchmarks share: the data as tensors, and scores from plain transformers calls.

Nothing here uses paredown's own evaluation, so the same code judges it and its peers.
"""

import io
import json
import time
from pathlib import Path

import pyarrow.parquet
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoTokenizer


class Pictures:
    """Rows of a Parquet file with the column image, and label or captions."""

    def __init__(self, model: str, file: Path, rows: slice = slice(None), classes: Path | None = None) -> None:
        self.rows = pyarrow.parquet.read_table(file).to_pylist()[rows]
        processor = AutoImageProcessor.from_pretrained(model, backend="pil")
        images = (Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB") for row in self.rows)
        self.pixels = torch.cat([processor(image, return_tensors="pt").pixel_values.bfloat16() for image in images])
        self.labels = torch.tensor([row.get("label", -1) for row in self.rows])
        texts = [caption for row in self.rows for caption in row.get("captions", ())]
        self.owners = torch.tensor([number for number, row in enumerate(self.rows) for _ in row.get("captions", ())])
        if classes:
            texts = [f"a photo of a {each['name'].split(',')[0]}." for each in json.loads(classes.read_bytes())]
        if texts:
            tokenizer = AutoTokenizer.from_pretrained(model)
            self.ids = tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt").input_ids


def is_dual(model) -> bool:
    return hasattr(model, "text_model")


@torch.no_grad()
def score(model, pictures: Pictures) -> dict[str, float]:
    """In percent: top-1 and top-5 where there are labels, and else recall in both directions."""
    if not is_dual(model):
        scores = torch.cat([model(part).logits for part in pictures.pixels.split(10)]).float()
    else:
        images = torch.cat([model.get_image_features(part).pooler_output for part in pictures.pixels.split(10)])
        texts = torch.cat([model.get_text_features(part).pooler_output for part in pictures.ids.split(32)])
        scores = torch.nn.functional.normalize(images.float()) @ torch.nn.functional.normalize(texts.float()).T
    if not len(pictures.owners):
        right = pictures.labels[:, None] == torch.arange(scores.shape[1])
        return {f"top-{k}": _recall(scores, right, k) for k in (1, 5)}
    right = torch.arange(len(scores))[:, None] == pictures.owners
    ways = {"image to text": (scores, right), "text to image": (scores.T, right.T)}
    return {f"{way} R@{k}": _recall(*pair, k) for way, pair in ways.items() for k in (1, 5, 10)}


@torch.no_grad()
def milliseconds(models: dict, pictures: Pictures, rounds: int = 7) -> dict[str, float]:
    """For one image, with one text for a dual encoder: the median of rounds in which the models take turns."""
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(rounds):
        for name, model in models.items():
            texts = {"input_ids": pictures.ids[:8]} if is_dual(model) else {}
            start = time.perf_counter()
            model(pixel_values=pictures.pixels[:8], **texts)
            times[name].append((time.perf_counter() - start) * 1000 / 8)
    return {name: round(sorted(each)[rounds // 2], 1) for name, each in times.items()}


def _recall(scores: torch.Tensor, right: torch.Tensor, k: int) -> float:
    return round(100 * right.gather(1, scores.topk(k).indices).any(1).float().mean().item(), 1)
