"""`--tasks` that lm-eval knows, run by lm-eval."""

import difflib
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from paredown.errors import ParedownError, first_line, require_packages
from paredown.evaluation.intervals import Intervals
from paredown.hardware import Hardware

_NAMES = {"acc": "accuracy", "acc_norm": "accuracy_norm"}
_BATCH = {True: 8, False: "auto"}  # by whether it is a CPU
_LONGEST = 4096  # tokens. lm-eval would take a model's whole context for each window of a perplexity


class Harness:
    """Only lm-eval's own tasks are run, since a task's file can hold code."""

    def __init__(self, tasks: Sequence[str], shots: int | None, limit: int | None, seed: int) -> None:
        require_packages(f"--tasks {tasks[0]} is no file. As one of lm-eval's tasks, it", "lm-eval")
        from lm_eval.tasks import TaskManager

        self.manager = TaskManager()
        if unknown := [task for task in tasks if task not in self.manager.all_tasks]:
            nearest = difflib.get_close_matches(unknown[0], self.manager.all_tasks, n=1, cutoff=0)[0]
            raise ParedownError(
                f"--tasks {unknown[0]} is no file and none of lm-eval's tasks. The nearest is {nearest}."
            )
        self.tasks, self.settings = list(tasks), {"num_fewshot": shots, "limit": limit, "fewshot_random_seed": seed}
        self.protocol: dict[str, Any] = {}

    def score(self, model: Any, tokenizer: Any, hardware: Hardware) -> dict[str, tuple[dict[str, float], Intervals]]:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        length = min(_LONGEST, hardware.context)
        wrapped = HFLM(model, tokenizer=tokenizer, batch_size=_BATCH[hardware.is_cpu], max_length=length)
        try:
            with redirect_stdout(sys.stderr):
                found = simple_evaluate(
                    wrapped, tasks=self.tasks, task_manager=self.manager, log_samples=False, **self.settings
                )
        except (OSError, ValueError, ImportError) as error:
            raise ParedownError(f"lm-eval could not run {', '.join(self.tasks)}: {first_line(error)}.") from error
        for name, counts in found["n-samples"].items():
            known = {"samples": counts["effective"], "shots": found["n-shot"].get(name, 0)}
            self.protocol[name] = known | {"lm_eval_version": found["versions"].get(name)}
        return {name: _figures(results) for name, results in found["results"].items()}


def _figures(results: dict[str, Any]) -> tuple[dict[str, float], Intervals]:
    """Its keys are "metric,filter" and "metric_stderr,filter"."""
    figures, intervals = {}, {}
    for key, value in results.items():
        metric, comma, way = key.partition(",")
        if comma and not metric.endswith("_stderr") and isinstance(value, int | float) and abs(value) < 1e300:
            name = _NAMES.get(metric, metric) + f" ({way})" * (way != "none")
            figures[name] = float(value)
            if isinstance(error := results.get(f"{metric}_stderr,{way}"), float) and error >= 0:
                intervals[name] = [value - 1.96 * error, value + 1.96 * error]
    return figures, intervals
