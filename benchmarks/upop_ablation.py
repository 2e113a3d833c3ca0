"""UPop's ablation and paredown's default, at 2x and 4x, on a small ViT that is first trained on MNIST.

    python benchmarks/upop_ablation.py --train train.parquet --test test.parquet -o results

All methods get the same compute in each stage, counted in forward passes of the original: a step on labels costs three
times the student's size, a teacher one more, and a calibration sample six. Runs take one core each, two at a time.
"""

import argparse
import itertools
import json
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import pyarrow.parquet
import torch
from transformers import ViTConfig, ViTForImageClassification
from transformers.models.vit.image_processing_pil_vit import ViTImageProcessorPil

import paredown

METHODS = {
    "equal ratios": {"method": "upop", "allocation": "equal", "shrink": "one-shot"},
    "unified only": {"method": "upop", "shrink": "one-shot"},
    "UPop": {"method": "upop"},
    "default": {},
    "default, uneven": {"uneven": True},
}
BATCH, STEPS, TOKENS = 64, 150, 17  # samples in a step; steps of the search, and of retraining on labels; of a sample
SHARED = {"quiet": True, "device": "cpu", "dtype": "float32", "batch_size": BATCH, "eval_samples": 5000}


def train(data: Path, test: Path, output: Path) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 256}
    model = ViTForImageClassification(ViTConfig(image_size=28, patch_size=7, num_channels=1, num_labels=10, **sizes))
    processor = ViTImageProcessorPil(size={"height": 28, "width": 28}, image_mean=[0.13], image_std=[0.31])
    settings = SHARED | {"steps": 1000, "learning_rate": 2e-3, "batch_size": 128, "warmup_steps": 100}
    paredown.finetune(model, processor=processor, data=data, eval_data=test, output=output, **settings)


def run(folder: Path, test: Path, method: str, keep: float, seed: int) -> dict:
    settings = {"search_steps": STEPS, "steps": STEPS, "search_rate": 1e-3, "learning_rate": 1e-3} | METHODS[method]
    if method.startswith("default"):
        steps = round(STEPS * 3 * keep / (1 + 3 * keep))
        settings = {"calibration_tokens": STEPS * BATCH * TOKENS * 3 // 6, "steps": steps} | METHODS[method]
    data = {"data": folder / "some.parquet", "eval_data": test, "keep": keep, "seed": seed}
    record = paredown.compress(folder / "original", **data, **settings, **SHARED).record
    seconds = sum(time for stage, time in record["seconds"].items() if stage not in ("Evaluating", "total"))
    original, *others = (100 * model["accuracy"] for model in record["models"])
    size = record["models"][-1]["parameters"] / record["models"][0]["parameters"]
    found = {"method": method, "keep": keep, "size": size, "original": original, "scores": others, "seconds": seconds}
    print(json.dumps(found), flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--train", "--test"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    arguments = parser.parse_args()
    folder = arguments.output
    if not (folder / "original").exists():
        train(arguments.train, arguments.test, folder / "original")
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(arguments.train)[:12_000], folder / "some.parquet")
    cases = list(itertools.product(arguments.methods, (0.5, 0.25), range(arguments.seeds)))
    with ProcessPoolExecutor(2, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        results = list(pool.map(partial(run, folder, arguments.test), *zip(*cases, strict=True)))
    print(
        f"Original: {results[0]['original']:.2f}\n\n| | Size | Cut | Retrained | Seconds |\n|---|---:|---:|---:|---:|"
    )
    for (method, _), group in itertools.groupby(results, lambda result: (result["method"], result["keep"])):
        runs = list(group)
        stages = zip(*(each["scores"] for each in runs), strict=True)
        scores = " | ".join(f"{statistics.mean(s):.2f} ± {statistics.stdev(s) if s[1:] else 0:.2f}" for s in stages)
        size, seconds = (statistics.mean(each[key] for each in runs) for key in ("size", "seconds"))
        print(f"| {method} | {size:.1%} | {scores} | {seconds:.0f} |")


if __name__ == "__main__":
    main()
