"""Distils each student with each variant of the losses, on the same samples, and prints the KL to the teacher.

    python benchmarks/ablation.py pruned --data train.txt --test valid.txt python_train.jsonl

A variant is options of `paredown.distill`, as KEY=VALUE. Each saved model is reloaded with plain transformers.
"""

import argparse
import tempfile
from pathlib import Path

from protocol import Judge

import paredown
from paredown.recipes import read_settings

VARIANTS = [
    "loss=forward_kl",
    "temperature=2",
    "loss=reverse_kl",
    "loss=jsd",
    "hard_weight=0.2",
    "soft_weight=0 hard_weight=1",
    "hidden_weight=3",
    "hidden_weight=3 hidden_loss=cosine",
    "hidden_weight=3 hidden_loss=hint",
    "attention_weight=1",
    "on_policy=25%",
    "lora=16",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("students", nargs="+")
    add("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--data", required=True)
    add("--test", required=True, nargs="+")
    add("--variants", nargs="+", default=VARIANTS)
    add("--steps", type=int, default=20)
    add("--windows", type=int, default=8)
    options = parser.parse_args()
    judge = Judge(options.teacher, options.test, options.windows)
    # Another seed than pruning's, so that training does not start on the very samples of the calibration.
    common = {"teacher": options.teacher, "data": options.data, "steps": options.steps, "seed": 1, "quiet": True}
    common |= {"own_tokens": 0, "long_len": 0, "eval_tokens": 1}

    def show(name: str, seconds: str, model: str | Path) -> None:
        print(f"| {name} | {seconds} | {' | '.join(f'{kl:.3f}' for kl in judge.divergences(model))} |", flush=True)

    for student in options.students:
        names = " | ".join(Path(name).name for name in options.test)
        print(f"\n| {Path(student).name} | Seconds | {names} |\n|---|---:|{'---:|' * len(options.test)}")
        show("before", "", student)
        for variant in options.variants:
            with tempfile.TemporaryDirectory() as folder:
                record = paredown.distill(student, output=folder, **common | read_settings(variant.split())).record
                history = record["training"]["history"]
                kept = "" if history["kept_step"] == len(history["losses"]) else f" (kept step {history['kept_step']})"
                show(variant + kept, f"{history['clock'][-1]:.0f}", folder)


if __name__ == "__main__":
    main()
