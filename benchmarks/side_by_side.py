"""Runs OptiPFair and paredown on the same data and size, and prints one table.

    python benchmarks/side_by_side.py --data train.txt --test test.txt

Each side runs as a fresh process, timed from its start until its folder is saved.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from protocol import loss, read_text, windows
from transformers import AutoModelForCausalLM, AutoTokenizer

from paredown.hardware import choose_hardware, dtype_name


def timed(*command: object) -> float:
    print("running:", *command, file=sys.stderr)
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--keep", default="75%")
    parser.add_argument("--data", required=True, help="a file, or a hub data set as owner/name[:config[:split]]")
    parser.add_argument("--test", required=True, nargs="+", help="held-out data; the first is the headline")
    runs = ["prune", "compress", "compress-without-data"]
    parser.add_argument("--runs", nargs="+", choices=runs, default=runs[:2])
    parser.add_argument("--peer-drops", nargs="+", type=int, default=[0, 1], help="layer counts that the peer tries")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="keep the models in this folder")
    options = parser.parse_args()

    hardware, tokenizer = choose_hardware(), AutoTokenizer.from_pretrained(options.model)
    tests = {name: windows(read_text(name, "test"), tokenizer, options.windows) for name in options.test}

    def measure(folder: object, seconds: float) -> dict:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(hardware.device)
        losses = [loss(model, samples) for samples in tests.values()]
        return {"parameters": model.num_parameters(), "seconds": seconds, "losses": losses}

    original, ours, peers = measure(options.model, 0), {}, {}  # this also downloads the model, outside any timing
    with tempfile.TemporaryDirectory() as scratch:
        root = options.output or Path(scratch)
        for run in options.runs:
            data = [] if run.endswith("without-data") else ["--data", options.data]
            arguments = [options.model, "--keep", options.keep, *data, "--seed", options.seed, "-o", root / run]
            seconds = timed("-m", "paredown", run.split("-")[0], *arguments, "--overwrite")
            ours[f"paredown {run}"] = measure(root / run, seconds)
        size = max(row["parameters"] for row in ours.values())
        for drop in options.peer_drops:
            folder, script = root / f"optipfair-{drop}", Path(__file__).with_name("optipfair_peer.py")
            where = hardware.device, dtype_name(hardware.dtype)
            seconds = timed(script, options.model, options.data, folder, *where, size, "--drop", drop)
            peers[f"OptiPFair, layers dropped: {drop}"] = measure(folder, seconds)
    print(
        f"{options.model} at {options.keep}, on {hardware}. Test columns: perplexity (share of the peer's excess loss)."
    )
    print_table([Path(name).name for name in tests], original, peers, ours)


def print_table(tests: list[str], original: dict, peers: dict, ours: dict) -> None:
    """Excess loss is ln(perplexity / the original's). Each column is compared with the peer's best in that column."""
    best = [min(peer["losses"][column] for peer in peers.values()) for column in range(len(tests))]
    fastest = min(peer["seconds"] for peer in peers.values())
    print("\n| | Parameters | Seconds | " + " | ".join(tests) + " |\n|---|" + "---:|" * (2 + len(tests)))
    for name, row in ({"Original": original} | peers | ours).items():
        cells = [name, f"{row['parameters'] / 1e6:.1f}M ({row['parameters'] / original['parameters']:.1%})"]
        cells.append(f"{row['seconds']:.0f} ({row['seconds'] / fastest:.1f}x)" if row["seconds"] else "")
        for value, base, peer in zip(row["losses"], original["losses"], best, strict=True):
            share = "" if row is original else f" ({(value - base) / (peer - base):.2f})"
            cells.append(f"{math.exp(value):.1f}{share}")
        print("| " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
