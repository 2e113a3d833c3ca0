"""Distillation without data, beside DAFL as published and other baselines, each for the same time.

python benchmarks/data_free.py STUDENT --teacher TEACHER --test test.parquet --max-time 5m [--runs replay dafl ...]

Every figure is the last checkpoint's, after a reload. The run `data` needs --train.
"""

import argparse
import itertools
import time
import warnings

import torch

import paredown

_LOSSES = "one_hot", "balance", "activation"
# dafl-101 has the one-hot and the activation loss, and no balance loss.
_ABLATION = {
    f"dafl-{''.join(switches)}": {"method": "dafl"}
    | {f"{loss}_weight": 0 for loss, switch in zip(_LOSSES, switches, strict=True) if switch == "0"}
    for switches in itertools.product("01", repeat=3)
}
RUNS = {
    "replay": {},
    "dafl": {"method": "dafl"},
    "untrained": _ABLATION["dafl-000"],
    "noise": {"method": "noise"},
    "data": {},
    **_ABLATION,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student")
    parser.add_argument("--teacher", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--train")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=["replay", "dafl"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--max-time")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--output", help="keep each run in this folder")
    parser.add_argument("--one-core", action="store_true", help="use one thread, and count only its own time")
    args = parser.parse_args()
    if args.one_core:
        torch.set_num_threads(1)
        time.monotonic = time.process_time
    warnings.filterwarnings("ignore", "The generator collapsed")
    print("| run | seed | teacher | student | steps | seconds | class coverage |\n|" + "---|" * 7)
    for name, seed in itertools.product(args.runs, args.seeds):
        options = {key: getattr(args, key) for key in ("teacher", "max_time", "steps", "batch_size")} | RUNS[name]
        options |= {
            "data": args.train if name == "data" else None,
            "output": args.output and f"{args.output}/{name}-{seed}",
        }
        record = paredown.distill(
            args.student, seed=seed, quiet=True, eval_data=args.test, eval_samples=10**6, **options
        ).record
        teacher, *_, student = (f"{model['accuracy']:.2%}" for model in record["models"])
        coverage = record.get("generated", {}).get("coverage", "-")
        cells = (
            name,
            seed,
            teacher,
            student,
            record["training"]["history"]["kept_step"],
            round(record["seconds"]["total"]),
        )
        print("| " + " | ".join(map(str, (*cells, coverage))) + " |", flush=True)


if __name__ == "__main__":
    main()
