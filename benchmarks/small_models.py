"""CLIP, BLIP and Segmenter, whose published weights were not at hand: a small one is trained, and then compressed.

    python benchmarks/small_models.py --data FOLDER -o results

FOLDER holds mnist/, daquar_vqa/ and camvid/, each with train.parquet and test.parquet. A few hundred photographs cannot
teach a model from nothing to relate words to images, so most rows use pictures of two MNIST digits with texts about
them. Runs take one core each, two at a time.
"""

import argparse
import io
import json
import random
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import pyarrow.parquet
import torch
import transformers
from PIL import Image
from transformers.models.vit.image_processing_pil_vit import ViTImageProcessorPil

import paredown

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TOWER = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 256}
SHARED = {"quiet": True, "device": "cpu", "dtype": "float32", "batch_size": 32}
# The class, the data, the steps of training, and the figure. The pair model starts from the retrieval model.
ROWS = {
    "BLIP retrieval": ("BlipForImageTextRetrieval", "captions", 600, "text_to_image_r1"),
    "CLIP": ("CLIPModel", "captions", 600, "text_to_image_r1"),
    "BLIP captions": ("BlipForConditionalGeneration", "captions", 600, "cider"),
    "BLIP questions": ("BlipForQuestionAnswering", "questions", 600, "vqa_accuracy"),
    "Segmenter": ("ViTForImageClassification", "camvid", 250, "miou"),
    "BLIP questions, DAQUAR": ("BlipForQuestionAnswering", "daquar_vqa", 200, "vqa_accuracy"),
    "BLIP pair": (None, "pairs", 500, "accuracy"),
}


def digit_rows(mnist: list[dict], kind: str, count: int, rng: random.Random):
    def picture() -> tuple[dict, str, str]:
        canvas, pair = Image.new("L", (56, 56)), rng.choices(mnist, k=2)
        for side, row in enumerate(pair):
            canvas.paste(Image.open(io.BytesIO(row["image"]["bytes"])), (28 * side, 14))
        canvas.save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue()}, *(DIGITS[row["label"]] for row in pair)

    for _ in range(count):
        image, left, right = picture()
        if kind == "captions":
            yield {"image": image, "captions": [f"a {left} to the left of a {right}"]}
        elif kind == "questions":
            yield {
                "image": image,
                "questions": ["what is on the left", "what is on the right"],
                "answers": [left, right],
            }
        else:
            other, *more = picture()
            shown = {left, right, *more}
            named = rng.choice(sorted(shown if (true := rng.random() < 0.5) else set(DIGITS) - shown))
            yield {"image0": image, "image1": other, "sentence": f"there is a {named}", "label": true}


def data_files(data: Path, kind: str, folder: Path) -> list[Path]:
    if (data / kind).is_dir():
        return [data / kind / f"{part}.parquet" for part in ("train", "test")]
    for part, count in (("train", 8000), ("test", 500)):
        mnist = pyarrow.parquet.read_table(data / "mnist" / f"{part}.parquet").to_pylist()
        rows = pyarrow.Table.from_pylist(list(digit_rows(mnist, kind, count, random.Random(0))))
        pyarrow.parquet.write_table(rows, folder / f"{part}.parquet")
    return [folder / "train.parquet", folder / "test.parquet"]


def random_model(kind: str, train: Path) -> tuple[torch.nn.Module, dict]:
    torch.manual_seed(0)
    if kind == "ViTForImageClassification":
        config = transformers.ViTConfig(image_size=96, patch_size=8, **TOWER)
        return transformers.ViTForImageClassification(config), {"processor": ViTImageProcessorPil()}
    texts = str(pyarrow.parquet.read_table(train).drop_columns("image").to_pydict().values()) + " there is"
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        ",",
        "?",
        *sorted(set(re.findall(r"\b[a-z]+\b|\b\d\b", texts))),
    ]
    ids = {"pad_token_id": 0, "bos_token_id": 4, "eos_token_id": 3, "sep_token_id": 3, "vocab_size": len(words)}
    towers = {
        "vision_config": TOWER | {"image_size": 56, "patch_size": 14, "initializer_range": 0.05},
        "text_config": TOWER | ids | {"max_position_embeddings": 32, "num_hidden_layers": 2, "initializer_range": 0.05},
    }
    model = getattr(transformers, kind)
    config = model.config_class(**towers, projection_dim=32, image_text_hidden_size=32, initializer_range=0.05)
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    return model(config), {"tokenizer": tokenizer, "processor": ViTImageProcessorPil(size={"height": 56, "width": 56})}


def run(data: Path, output: Path, name: str) -> str:
    (kind, source, steps, key), folder = ROWS[name], output / name
    folder.mkdir(parents=True, exist_ok=True)
    train, test = data_files(data, source, folder)
    shared = SHARED | {"data": train, "eval_data": test, "multi_scale": key == "miou"}
    model, settings = random_model(kind, train) if kind else (output / "BLIP retrieval/original", {"new_head": "pair"})
    if key == "miou":
        settings |= {"new_head": "segmenter", "classes": data / "camvid/classes.json", "batch_size": 8}
    settings |= {"steps": steps, "learning_rate": 1e-3 if kind else 4e-4, "train_embeddings": "on"}
    if not (folder / "original").exists():
        paredown.finetune(model, output=folder / "original", **shared | settings)
    shared |= {"batch_size": settings.get("batch_size", 32)}
    small = paredown.compress(
        folder / "original", keep="50%", steps=steps // 5, output=folder / "small", overwrite=True, **shared
    )
    untrained = json.loads((folder / "original/paredown.json").read_bytes())["models"][0]
    first, _, last = models = small.record["models"]
    figures = [next(iter(each["quality"].values())) for each in (untrained, *models)]
    cells = [
        f"{100 * each[key]:.1f}" + f" ({100 * each.get('miou_multi_scale', 0):.1f})" * (key == "miou")
        for each in figures
    ]
    size = f"{first['parameters']:,} | {last['parameters'] / first['parameters']:.0%}"
    row = f"| {name} | {key} | {' | '.join(cells)} | {size} |"
    print(row, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    arguments = parser.parse_args()
    print("| | Figure | Untrained | Trained | Pruned | Recovered | Parameters | Kept |\n|---|---|" + "---:|" * 6)
    with ProcessPoolExecutor(2, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        list(pool.map(partial(run, arguments.data, arguments.output), arguments.rows))


if __name__ == "__main__":
    main()
