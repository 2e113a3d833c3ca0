"""Tokens a second and peak memory of distillation, against TRL in each of several settings.

    python benchmarks/training_speed.py --student pruned --teacher MODEL --data train.txt
    python benchmarks/training_speed.py --random --rows 16 --trl="--liger" --trl="--trainer distillation"

Every side is a fresh process that trains the same blocks with forward KL on samples of 512 tokens. The sides take
turns for --rounds, since a machine's speed drifts, and each is given the median of its steps after the first four.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from protocol import WINDOW
from real_shapes import write_checkpoint

from paredown.checkpoint.source import Source
from paredown.hardware import choose_hardware

TRL = ["--accumulation 2", "--accumulation 2 --attention eager --compile"]
WARM_UP = 4
PAREDOWN = """
import json, sys, paredown.cli, protocol
paredown.cli.main(sys.argv[1:])
print(json.dumps({"memory": protocol.peak_memory()}))
"""


def run(command: list) -> dict:
    print("running:", shlex.join(map(str, command)).replace(PAREDOWN, "paredown"), file=sys.stderr)
    command = [sys.executable, *map(str, command)]
    printed = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def run_trl(options: argparse.Namespace, settings: str, scratch: Path) -> dict:
    common = [options.student, "--teacher", options.teacher, "--data", options.data, "--steps", options.steps]
    result = run(["trl_peer.py", *common, "--rows", options.rows, *shlex.split(settings), "-o", scratch / "trl"])
    return result | {"tokens": options.rows * WINDOW}


def run_paredown(options: argparse.Namespace, flags: list, scratch: Path) -> dict:
    """Padding does not count as tokens."""
    common = [options.student, "--teacher", options.teacher, "--data", options.data, "--steps", options.steps]
    same = ["--batch-tokens", options.rows * WINDOW, "--own-tokens", 0, "--long-len", 0, "--eval-tokens", WINDOW]
    result = run(["-c", PAREDOWN, "distill", *common, *same, *flags, "--quiet", "--overwrite", "-o", scratch / "ours"])
    training = json.loads((scratch / "ours" / "paredown.json").read_text())["training"]
    assert ("--cache" in flags) or not training["cached_tokens"], "the data is so short that a live run was cached"
    measured = {"times": training["history"]["clock"][1:], "trained": training["setup"]["trained"]}
    return result | measured | {"tokens": training["tokens"] / options.steps}


def limits(student: str, teacher: str) -> tuple[float, float, float]:
    """Tokens a second, live and cached, if every operation ran at the speed of one large product; and that speed."""
    hardware = choose_hardware()
    size = 2048 if hardware.is_cpu else 8192
    matrix, times = torch.randn(size, size).to(hardware.device, hardware.dtype), []
    for _ in range(30):
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        times.append(time.perf_counter() - start)
    peak = 2 * size**3 / min(times)
    (body, whole), (taught_body, taught) = (
        [Source(name).structure.flops(WINDOW // 2, head=head) for head in (False, True)] for name in (student, teacher)
    )
    cached = 3 * body + 2 * (whole - body) + taught - taught_body  # the student's head is frozen
    return peak / (cached + taught_body), peak / cached, peak


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--student")
    add("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--data")
    add("--random", action="store_true", help="random weights, 1.8B to 1B with 152k tokens, and random text")
    add("--trl", action="append", help="arguments of trl_peer.py, one string a setting")
    add("--compile", action="store_true", help="also run paredown with --compile")
    add("--rows", type=int, default=2, help="samples in a step")
    add("--steps", type=int, default=12)
    add("--rounds", type=int, default=1)
    options = parser.parse_args()
    if not options.random and not (options.student and options.data):
        parser.error("give --student and --data, or --random")
    for name in ("student", "teacher", "data"):
        if (given := getattr(options, name)) and Path(given).exists():
            setattr(options, name, str(Path(given).resolve()))
    return options


def main() -> None:
    options, results = parse_options(), {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if options.random:
            for role, shape in (("teacher", "1.8B-152k"), ("student", "1B-152k")):
                (scratch / role).mkdir()
                write_checkpoint(scratch / role, shape, None)
                setattr(options, role, str(scratch / role))
            options.data = scratch / "words.txt"
        cache = ["--cache", scratch / "cache"]
        run_paredown(options, cache, scratch)
        ours = {"paredown, live": [], "paredown, cached": cache}
        ours |= {f"{name}, --compile": [*flags, "--compile"] for name, flags in ours.items() if options.compile}
        for _ in range(options.rounds):
            for settings in options.trl or TRL:
                results.setdefault(f"TRL {settings}", []).append(run_trl(options, settings, scratch))
            for name, flags in ours.items():
                results.setdefault(name, []).append(run_paredown(options, flags, scratch))
        live, cached, peak = limits(options.student, options.teacher)

    rows = {}
    for name, runs in results.items():
        steps = [b - a for r in runs for a, b in zip(r["times"][WARM_UP - 1 :], r["times"][WARM_UP:], strict=False)]
        rows[name] = runs[0]["tokens"] / statistics.median(steps), max(r["memory"] for r in runs), runs[0]["trained"]
    # Without fp32 weights, TRL is in another precision: it is listed, but is not what the others are divided by.
    best = max(row for name, row in rows.items() if name.startswith("TRL") and "--bf16-weights" not in name)
    print(
        f"{choose_hardware()}: {peak / 1e9:,.0f} GFLOP/s, a limit of {live:,.0f} tokens/s live and {cached:,.0f} cached"
    )
    print(
        "\n| | Trained | Tokens/s | Of TRL's best | Of the limit | Peak memory | Of TRL's best |\n|---|" + "---:|" * 6
    )
    for name, (speed, memory, trained) in rows.items():
        share = speed / (cached if "cached" in name else live)
        cells = f"{speed:,.0f} | {speed / best[0]:.2f}x | {share:.0%} | {memory / 1e9:.2f} GB | {memory / best[1]:.0%}"
        print(f"| {name} | {trained / 1e6:.1f}M | {cells} |")


if __name__ == "__main__":
    main()
