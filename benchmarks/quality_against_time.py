"""`paredown compress` against OptiPFair followed by TRL: the KL to the original that each reaches in a given time.

    python benchmarks/quality_against_time.py --data train.txt --test test.txt python_test.jsonl --output results

Each of paredown's points is a run of its own, timed from the start of the process to its report. The peers' points are
from one run, and leave out the start of TRL's process and its saving. Their model is at least as large as paredown's.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

from matplotlib import pyplot
from protocol import Judge
from side_by_side import time_command

HERE = Path(__file__).parent
Point = tuple[float, list[float]]  # seconds, and the KL on each test


def run_paredown(options: argparse.Namespace, judge: Judge) -> tuple[list[Point], int]:
    points, parameters = [], 0
    for limit in options.times:
        folder = options.output / f"paredown-{limit}"
        command = ["-m", "paredown", "compress", options.model, "--keep", options.keep, "--data", options.data]
        seconds = time_command([*command, "--max-time", limit, "--overwrite", "-o", str(folder)])
        parameters = max(parameters, json.loads((folder / "paredown.json").read_text())["models"][-1]["parameters"])
        points.append((seconds, judge.divergences(folder)))
        print(points[-1], file=sys.stderr)
    return points, parameters


def run_peers(options: argparse.Namespace, judge: Judge, parameters: int) -> list[Point]:
    pruned, data = str(options.output / "optipfair"), ["--data", options.data]
    command = [str(HERE / "optipfair_peer.py"), options.model, *data, "--parameters", str(parameters)]
    pruning = time_command(
        [*command, "--drop", str(options.drop), "--device", str(judge.hardware.device), "-o", pruned]
    )
    times = [str(round(60 * options.minutes * share - pruning)) for share in (0.05, 0.1, 0.2, 0.4, 0.7, 1)]
    command = [sys.executable, HERE / "trl_peer.py", pruned, "--teacher", options.model, *data, "--save-at", *times]
    command += [*shlex.split(options.trl), "-o", options.output / "trl"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    saved = {pruned: 0} | json.loads(printed.splitlines()[-1])["saved"]
    return [(pruning + seconds, judge.divergences(folder)) for folder, seconds in saved.items()]


def plot(sides: dict[str, list[Point]], tests: list[str], file: Path) -> None:
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (panels,) = pyplot.subplots(1, len(tests), figsize=(4.5 * len(tests), 3.4), squeeze=False)
    for number, (panel, test) in enumerate(zip(panels, tests, strict=True)):
        for name, points in sides.items():
            panel.plot([seconds / 60 for seconds, _ in points], [kl[number] for _, kl in points], "o-", label=name)
        panel.set(title=test, xlabel="minutes", ylabel="KL to the original", xlim=0, ylim=0)
        panel.grid(alpha=0.3)
    panels[0].legend()
    figure.tight_layout()
    figure.savefig(file, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--keep", default="75%")
    add("--data", required=True)
    add("--test", required=True, nargs="+")
    add("--times", nargs="+", default=["110s", "230s", "470s"], help="paredown's --max-time in each run")
    add("--minutes", type=float, default=20, help="the peers' time")
    add("--drop", type=int, default=1, help="layers that OptiPFair drops; side_by_side.py finds the best number")
    add("--trl", default="--accumulation 2 --attention eager --compile --learning-rate 3e-4", help="for trl_peer.py")
    add("--output", type=Path, required=True)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    judge, tests = Judge(options.model, options.test, 16), [Path(name).name for name in options.test]
    ours, parameters = run_paredown(options, judge)
    sides = {"OptiPFair, then TRL": run_peers(options, judge, parameters), "paredown compress": ours}
    (options.output / "points.json").write_text(json.dumps(sides))
    print(f"| | Seconds | {' | '.join(tests)} |\n|---|---:|{'---:|' * len(tests)}")
    for name, points in sides.items():
        for seconds, divergences in points:
            print(f"| {name} | {seconds:.0f} | {' | '.join(f'{kl:.3f}' for kl in divergences)} |")
    plot(sides, tests, options.output / "quality_against_time.svg")


if __name__ == "__main__":
    main()
