"""paredown's figures and times beside lm-eval's, on the same model, files and precision.

python benchmarks/against_lm_eval.py MODEL --choices arc_easy_test.jsonl piqa_validation.jsonl --text test.txt

Each side's time is that of one call from Python, with loading, after the imports.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from protocol import read_rows

import paredown
from paredown.data.corpus import evenly

_CHOICES = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
_CHOICES |= {"doc_to_text": "Question: {{question}}\nAnswer:"}
_TEXT = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
_FIGURES = {"accuracy": "acc", "accuracy_norm": "acc_norm", "bits_per_byte": "bits_per_byte"}


def ours(args, file):
    settings = {"windows": "rolling", "seq_len": args.seq_len, "eval_tokens": "1B", "dtype": args.dtype}
    record = paredown.evaluate(args.model, data=file, speed="off", quiet=True, device=args.device, **settings)
    return {key: value for key, value in record["models"][0]["quality"][file.name].items() if key in _FIGURES}


def theirs(args, file, settings, batch):
    files = {"data_files": {"test": str(file)}, "cache_dir": str(file.parent / "cache")}
    task = {"task": "task", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test", **settings}
    model = HFLM(args.model, dtype=args.dtype, device=args.device, batch_size=batch, max_length=args.seq_len)
    manager = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager, bootstrap_iters=0, log_samples=False)
    results = found["results"]["task"]
    return {key: results[f"{name},none"] for key, name in _FIGURES.items() if f"{name},none" in results}


def timed(run, *arguments):
    start = time.perf_counter()
    figures = run(*arguments)
    return round(time.perf_counter() - start, 1), {key: round(value, 5) for key, value in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--choices", nargs="*", default=[], type=Path)
    parser.add_argument("--text", nargs="*", default=[], type=Path)
    parser.add_argument("--questions", type=int, help="evenly spaced ones of each file")
    parser.add_argument("--characters", type=int, help="from the start of each text")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[8, 16, 32])
    parser.add_argument("--text-batch-sizes", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    cases = [(path, evenly(read_rows(path), args.questions), _CHOICES, args.batch_sizes) for path in args.choices]
    cases += [(p, [{"text": p.read_text()[: args.characters]}], _TEXT, args.text_batch_sizes) for p in args.text]
    with tempfile.TemporaryDirectory() as folder:
        (warm := Path(folder, "warm.jsonl")).write_text(json.dumps({"text": "Both sides import what they need."}))
        ours(args, warm), theirs(args, warm, _TEXT, 1)
        for path, rows, settings, sizes in cases:
            (file := Path(folder, f"{path.stem}.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
            print(f"| {path.name} | paredown |", *timed(ours, args, file), flush=True)
            for size in sizes:
                print(
                    f"| {path.name} | lm-eval, batch {size} |", *timed(theirs, args, file, settings, size), flush=True
                )


if __name__ == "__main__":
    main()
