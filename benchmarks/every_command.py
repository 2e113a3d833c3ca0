"""Time and peak memory of every command, from the shell and from Python, on a small job and one ten times as large.

    python benchmarks/every_command.py --text ja.txt --chats dolly.jsonl --choices piqa.jsonl --images val.parquet

From the shell, time includes starting Python and importing. From Python, all calls share one process.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from real_shapes import FIELDS, SHAPES

import paredown
from paredown.options import flag

SMALL, CHAT, SEEING = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-360M-Instruct", "microsoft/resnet-50"
Call = tuple[str, list[str], dict]  # a command, its arguments and its options


def cases(files: argparse.Namespace) -> dict[str, Callable[[int], Call]]:
    """By what is counted, each for a scale of 1 or 10."""
    text, out = {"data": files.text, "own_tokens": 0}, {"output": "out"}
    brief = out | {"speed": "off", "needle": "off"}
    return {
        "inspect, 4 and 40 layers of GLM-4-9B": lambda n: ("inspect", [glm_config(4 * n)], {"keep": "60%"}),
        "generate, 20 and 200 tokens": lambda n: ("generate", [CHAT, "1, 2,"], {"raw": True, "max_new_tokens": 20 * n}),
        "eval, 4k and 40k tokens": lambda n: ("eval", [SMALL], {"data": files.text, "eval_tokens": 4000 * n}),
        "eval, 20 and 200 questions": lambda n: ("eval", [CHAT], {"tasks": files.choices, "eval_samples": 20 * n}),
        "eval, 40 and 400 images": lambda n: ("eval", [files.seeing], {"data": files.images, "eval_samples": 40 * n}),
        "prune --effort fast, 10 and 100 MB of text": lambda n: (
            "prune",
            [SMALL],
            out | {"keep": "75%", "effort": "fast", "data": grown(files.text, 10**7 * n)},
        ),
        "prune, 4k and 40k tokens": lambda n: (
            "prune",
            [SMALL],
            text | brief | {"keep": "75%", "calibration_tokens": 4000 * n},
        ),
        "distill, 4k and 40k tokens": lambda n: (
            "distill",
            [layers(SMALL, 3)],
            text | brief | {"teacher": SMALL, "tokens": 4000 * n},
        ),
        "finetune, 4k and 40k tokens of chats": lambda n: (
            "finetune",
            [layers(CHAT, 2)],
            brief | {"data": files.chats, "tokens": 4000 * n, "languages": "off", "replies": 0},
        ),
        "compress, 2k and 20k tokens in each stage": lambda n: (
            "compress",
            [SMALL],
            text | brief | {"keep": "75%", "calibration_tokens": 2000 * n, "tokens": 2000 * n},
        ),
        "run, prune and distill on 1k and 10k tokens": lambda n: (
            "run",
            [recipe(1000 * n)],
            {"model": SMALL, "data": files.text} | out,
        ),
        "quantize --to w4a16, 2 and 20 layers": lambda n: (
            "quantize",
            [layers(CHAT, 2 * n)],
            text | brief | {"to": "w4a16", "calibration_tokens": 4000, "languages": "off"},
        ),
        "export --to gguf, 2 and 20 layers": lambda n: ("export", [layers(CHAT, 2 * n)], out | {"to": "gguf"}),
        "export --to onnx, 2 and 20 layers": lambda n: ("export", [layers(CHAT, 2 * n)], out | {"to": "onnx"}),
    }


def glm_config(depth: int) -> str:
    model_type, *sizes = SHAPES["GLM-4-9B"]
    config = dict(zip(FIELDS.split(), sizes, strict=True)) | {"model_type": model_type, "num_hidden_layers": depth}
    (folder := Path(f"glm-{depth}")).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder.name


def layers(model: str, depth: int) -> str:
    """The model's first layers, as a checkpoint."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if not (folder := Path(f"{Path(model).name}-{depth}")).exists():
        AutoModelForCausalLM.from_pretrained(model, num_hidden_layers=depth).save_pretrained(folder)
        AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder.name


def grown(file: str, size: int) -> str:
    """The text over and over, with numbered lines so that none repeats."""
    lines, times = Path(file).read_text("utf-8").splitlines(), size // Path(file).stat().st_size + 1
    (path := Path(f"text-{size}.txt")).write_text("".join(f"{n} {x}\n" for n in range(times) for x in lines), "utf-8")
    return path.name


def recipe(tokens: int) -> str:
    steps = [{"prune": {"keep": "75%", "calibration_tokens": tokens}}, {"distill": {"tokens": tokens}}]
    content = {"version": 1, "options": {"own_tokens": 0, "speed": "off", "needle": "off"}, "steps": steps}
    (path := Path(f"recipe-{tokens}.yaml")).write_text(json.dumps(content))
    return path.name


def from_shell(words: list[str]) -> tuple[float, float]:
    """Seconds, and gigabytes at the peak. A child's peak is at least its parent's, so a small one starts it."""
    start = time.perf_counter()
    peak = "import os, sys; _, failed, used = os.wait4(os.spawnv(1, sys.argv[1], sys.argv[1:]), 0); "
    peak += "print('', used.ru_maxrss); sys.exit(bool(failed))"
    command = [sys.executable, "-S", "-c", peak, sys.executable, "-m", "paredown", *words]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return time.perf_counter() - start, int(printed.split()[-1]) * 1024 / 1e9


def from_python(command: str, arguments: list[str], options: dict) -> float:
    start = time.perf_counter()
    getattr(paredown, "evaluate" if command == "eval" else command)(*arguments, **options)
    return time.perf_counter() - start


def measure(call: Call, python: bool) -> tuple[float, float, float]:
    command, arguments, options = call
    flags = [word for key, value in options.items() for word in (flag(key), *[str(value)] * (value is not True))]
    shell, peak = from_shell([command, *arguments, *flags])
    shutil.rmtree("out", ignore_errors=True)
    called = from_python(*call) if python else float("nan")
    shutil.rmtree("out", ignore_errors=True)
    return shell, called, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("text", "chats", "choices", "images"):
        parser.add_argument(f"--{name}", required=True, type=os.path.abspath)
    parser.add_argument("--seeing", default=SEEING, help="an image classifier")
    parser.add_argument("--only", nargs="+", default=[""], help="the cases that start with one of these")
    parser.add_argument("--shell-only", action="store_true")
    options = parser.parse_args()
    for words in (["--help"], ["compress", "--help"]):
        print(f"paredown {' '.join(words)}: {sorted(from_shell(words)[0] for _ in range(9))[4]:.2f} s")
    print("| | Shell, s | Python, s | Peak, GB |\n|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        paredown.inspect(glm_config(1))  # imports all
        for name, case in cases(options).items():
            if name.startswith(tuple(options.only)):
                figures = zip(*(measure(case(scale), not options.shell_only) for scale in (1, 10)), strict=True)
                print(f"| {name} | " + " | ".join(f"{a:.1f}, {b:.1f}" for a, b in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
