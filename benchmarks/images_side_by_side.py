"""Models of images against one judge: quality on held-out data, and time for one sample.

    python benchmarks/images_side_by_side.py ORIGINAL peer.pt pruned recovered --test test.parquet
    python benchmarks/images_side_by_side.py ... --zero-shot labelled.parquet --classes classes.json

A model is a hub name, a folder, or a pickle from image_peer.py. Each is loaded from its files, and runs in bf16.
"""

import argparse
import json
from pathlib import Path

import torch
from image_protocol import Pictures, milliseconds, score

import paredown


def load(name: str) -> torch.nn.Module:
    if name.endswith(".pt"):
        return torch.load(name, weights_only=False)  # one that this machine has made itself
    model = paredown.load(name, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # mapped tensors may be misaligned, which slows their products
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--zero-shot", type=Path, help="every fourth of its images is classified")
    parser.add_argument("--classes", type=Path)
    arguments = parser.parse_args()
    original, models = arguments.models[0], {name: load(name) for name in arguments.models}
    tests = [Pictures(original, arguments.test)]
    if arguments.zero_shot:
        tests.append(Pictures(original, arguments.zero_shot, slice(None, None, 4), arguments.classes))
    times = milliseconds(models, tests[0])
    for name, model in models.items():
        figures = {key: value for test in tests for key, value in score(model, test).items()}
        size = sum(parameter.numel() for parameter in model.parameters())
        print(json.dumps({"model": Path(name).name, "parameters": size, "ms": times[name], **figures}), flush=True)


if __name__ == "__main__":
    main()
