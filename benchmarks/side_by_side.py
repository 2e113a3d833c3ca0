"""Runs paredown, OptiPFair and Torch-Pruning on the same data and size, and prints a table for each size.

    python benchmarks/side_by_side.py --keep 75% 50% --data train.txt --valid valid.txt --test test.txt \\
        --choices piqa_validation.jsonl --runs prune compress "compress --no-data" --output results

Each side runs as a fresh process, timed from its start until its folder is saved. The peers keep at least as many
parameters as the largest of paredown's results. The search for their best mix of depth and width is not timed.
"""

import argparse
import functools
import json
import math
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from mix_search import prepare_search
from peers import PEERS, Mix
from protocol import centre_logits, decode_speeds, describe_shape, load_model, loss_and_kl, predict, read_text, windows
from transformers import AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from paredown.data.choices import read_choices
from paredown.data.corpus import evenly
from paredown.data.samples import Encoder
from paredown.evaluation.choices import choice_scores
from paredown.hardware import choose_hardware, dtype_name
from paredown.progress import unwatched
from paredown.sizes import parse_size


class Bench:
    """Makes and measures models. Each result is written to the output folder as soon as it is known."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.hardware, self.failures = options, choose_hardware(), []
        self.measuring = choose_hardware(dtype=options.dtype)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        self.tests = [windows(read_text(name, "test"), tokenizer, options.windows) for name in options.test]
        self.encoder = Encoder(tokenizer, 1024)
        self.questions = [evenly(read_choices(name, []), options.questions) for name in options.choices]
        model = centre_logits(self.load(options.model))  # this also downloads it, outside any timing
        self.predictions = [predict(model, row).cpu() for row in self.tests[0]]
        self.search = functools.cache(
            lambda peer: prepare_search(peer, options.model, options.data, options.valid, self.hardware)
        )

    def load(self, source: str):
        return load_model(source, self.measuring.device, self.measuring.dtype)

    def remember(self, name: str, recipe: list, compute: Callable[[], dict]) -> dict:
        """The result of `compute`; with --resume, the stored one if it came from the same recipe."""
        path, recipe = self.options.output / f"{slug(name)}.json", list(map(str, recipe))
        if self.options.resume and path.exists() and (stored := json.loads(path.read_text()))["recipe"] == recipe:
            return stored["result"]
        path.unlink(missing_ok=True)
        result = compute()
        path.write_text(json.dumps({"recipe": recipe, "result": result}, indent=1))
        return result

    def make(self, name: str, keep: str, command: list) -> dict | None:
        """The row of a command that saves a model, or None if it fails."""
        label = f"{keep} {name}"
        folder = self.options.output / slug(label)
        command = [*map(str, command), "-o", str(folder)]
        try:
            run = self.remember(f"{label} run", command, lambda: {"seconds": time_command(command)})
        except subprocess.CalledProcessError as error:
            print(error.stderr, file=sys.stderr)
            self.failures.append(label)
            return None
        return self.measure(label, str(folder), run["seconds"]) | {"name": name}

    def measure(self, name: str, source: str, seconds: float | None = None) -> dict:
        def compute() -> dict:
            model = self.load(source)
            row = {"source": source, "parameters": model.num_parameters(), "shape": describe_shape(model)}
            centre_logits(model)
            first, kl = loss_and_kl(model, self.tests[0], self.predictions)
            losses = [first, *(loss_and_kl(model, samples)[0] for samples in self.tests[1:])]
            scores = (choice_scores(model, self.encoder, each, self.measuring, unwatched) for each in self.questions)
            accuracies = [figures["accuracy_norm"] for figures, _ in scores]
            return row | {"name": name, "seconds": seconds, "losses": losses, "kl": kl, "accuracies": accuracies}

        settings = [getattr(self.options, key) for key in ("test", "windows", "choices", "questions")]
        row = self.remember(f"{name} row", [source, seconds, self.measuring, *settings], compute)
        print(format_row(row), file=sys.stderr)
        return row

    def run_paredown(self, run: str, keep: str) -> dict | None:
        options, (verb, *flags) = self.options, shlex.split(run)
        own_data = any(flag.split("=")[0] in ("--data", "--no-data") for flag in flags)
        added = ["--keep", keep, *([] if own_data else ["--data", options.data]), "--seed", options.seed, "--overwrite"]
        flags = [flag for flag in flags if flag != "--no-data"]
        name = " ".join(Path(word).name if Path(word).is_file() else word for word in shlex.split(run))
        return self.make(f"paredown {name}", keep, ["-m", "paredown", verb, options.model, *added, *flags])

    def run_peer(self, peer: str, keep: str, size: int) -> list[dict | None]:
        options, hardware = self.options, self.hardware
        mixes = [mix for *key, mix in options.peer_mixes if key == [peer, keep]]
        if not mixes:
            recipe = [options.model, options.data, options.valid, size]
            mixes = [Mix(**self.remember(f"{keep} {peer} search", recipe, lambda: self.search(peer)(size)._asdict()))]
        command = [Path(__file__).with_name(f"{PEERS[peer]}.py"), options.model, "--data", options.data]
        command += ["--parameters", size, "--device", hardware.device, "--dtype", dtype_name(hardware.dtype)]
        return [
            self.make(f"{peer} {drop}:{spare}", keep, [*command, "--drop", drop, "--spare", spare])
            for drop, spare in mixes
        ]


def time_command(command: list[str]) -> float:
    print("running:", shlex.join(command), file=sys.stderr)
    start = time.perf_counter()
    subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    return time.perf_counter() - start


def slug(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name)


def format_row(row: dict, original: dict | None = None, peers: list[dict] | None = None) -> str:
    """Excess loss is ln(perplexity / the original's). Each test is compared with the best peer on that test."""
    share = f" ({row['parameters'] / original['parameters']:.1%})" if original else ""
    cells = [row["name"], f"{row['parameters'] / 1e6:.1f}M{share}", row["shape"]]
    cells += [f"{row['seconds']:.0f}" if row["seconds"] else "", f"{row['speed']:.1f}" if "speed" in row else ""]
    for test, value in enumerate(row["losses"]):
        cells.append(f"{math.exp(value):,.1f}")
        if peers:
            base, best = original["losses"][test], min(peer["losses"][test] for peer in peers)
            cells[-1] += f" ({(value - base) / (best - base):.2f})" if best != base else ""
    cells += [f"{row['kl']:.3f}", *(f"{100 * value:.1f}" for value in row["accuracies"])]
    return "| " + " | ".join(cells) + " |"


def parse_mix(text: str) -> tuple[str, str, Mix]:
    if not (match := re.fullmatch(rf"({'|'.join(PEERS)}):([^:]+):(\d+)(?::(\d+))?", text)):
        raise argparse.ArgumentTypeError(f"{text} is not PEER:KEEP:DROP[:SPARE], such as optipfair:75%:1")
    return match[1], match[2], Mix(int(match[3]), int(match[4] or 0))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--keep", nargs="+", default=["75%"], help="shares or parameter counts")
    add("--data", required=True, help="a file, or a hub data set as owner/name[:config[:split]]")
    add("--valid", help="the text on which each peer's best mix is searched")
    add("--test", required=True, nargs="+", help="held-out data; KL is measured on the first")
    add("--choices", nargs="+", default=[], help="JSON Lines of question, choices and label")
    add("--runs", nargs="*", default=["prune"], help="paredown's arguments, one string a run; --no-data omits --data")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--peer-mixes", nargs="+", type=parse_mix, default=[], help="PEER:KEEP:DROP[:SPARE], in place of that search")
    add("--windows", type=int, default=16)
    add("--questions", type=int, default=500)
    add("--dtype", choices=["bfloat16", "float32"], help="for measuring; bfloat16 where the device has it")
    add("--seed", type=int, default=0)
    add("--output", type=Path, required=True, help="the folder for the models and their rows")
    add("--resume", action="store_true", help="reuse what --output holds from the same commands and settings")
    options = parser.parse_args()
    given = {(peer, keep) for peer, keep, _ in options.peer_mixes}
    if not options.valid and {(peer, keep) for peer in options.peers for keep in options.keep} - given:
        parser.error("give --valid, or --peer-mixes for every peer and size")
    return options


def main() -> None:
    options = parse_options()
    disable_progress_bar()
    options.output.mkdir(parents=True, exist_ok=True)
    bench, tables = Bench(options), {}
    original = bench.measure("Original", options.model)
    for keep in options.keep:
        ours = [row for run in options.runs if (row := bench.run_paredown(run, keep))]
        asked = parse_size(keep).parameters(original["parameters"], bench.hardware.dtype.itemsize)
        size = max((row["parameters"] for row in ours), default=asked)
        tables[keep] = [row for peer in options.peers for row in bench.run_peer(peer, keep, size) if row], ours

    rows = [original, *(row for peers, ours in tables.values() for row in peers + ours)]
    speeds = decode_speeds([bench.load(row["source"]) for row in rows], bench.tests[0][0, :4])
    for row, speed in zip(rows, speeds, strict=True):
        row["speed"] = speed
    (options.output / "rows.json").write_text(json.dumps(rows, indent=1))

    tests, choices = ([Path(name).name for name in names] for names in (options.test, options.choices))
    header = ["", "Parameters", "Shape", "Seconds", "Tokens/s", *tests, "KL", *choices]
    print(f"Measured on {bench.measuring}. Tests give perplexity (share of the best peer's excess loss).")
    for keep, (peers, ours) in tables.items():
        print(f"\n{options.model} at {keep}\n\n| {' | '.join(header)} |\n|---|{'---:|' * (len(header) - 1)}")
        print(format_row(original), *(format_row(row, original, peers) for row in peers + ours), sep="\n")
    if bench.failures:
        sys.exit(f"Failed: {', '.join(bench.failures)}")


if __name__ == "__main__":
    main()
