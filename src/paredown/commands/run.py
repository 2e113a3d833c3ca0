"""`run`: checks all of a recipe's steps, and then runs them in turn."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from paredown.checkpoint.delivery import Delivery
from paredown.checkpoint.source import Result, Source
from paredown.commands.evaluate import evaluate
from paredown.commands.job import Job
from paredown.data.reading import read
from paredown.errors import ParedownError
from paredown.hardware import choose_hardware
from paredown.options import JobOptions, PruneOptions, TrainOptions
from paredown.progress import Progress
from paredown.recipes import Recipe, Step
from paredown.report.terminal import show_results


def run(recipe: Recipe, original: Source) -> Result:
    """Each step's model waits in DIR.work, and the last one becomes DIR."""
    last = max(number for number, step in enumerate(recipe.steps, 1) if isinstance(step.options, JobOptions))
    final = replace(recipe.steps[last - 1].options, output=recipe.output)
    inputs = [name for step in recipe.steps for name in (*step.options.data, *getattr(step.options, "eval_data", ()))]
    delivery = Delivery(recipe.output, final.overwrite, [original.location, *inputs])
    _check(recipe, original)
    current = original
    records: list[dict[str, Any]] = []

    def complete(record: dict[str, Any]) -> None:
        record["source"], record["steps"] = {"name": original.name}, records
        if current is not original and record["command"] != "distill":
            record["models"][0]["name"] = f"before {record['command']}"
        record["repeat"] = "\n".join(each["repeat"] for each in (*records, record) if each["command"] != "eval")

    with delivery:
        for number, step in enumerate(recipe.steps, 1):
            Progress(step.options.quiet).say(f"Step {number} of {len(recipe.steps)}")
            if not isinstance(step.options, JobOptions):
                records.append(evaluate([original, current] if current is not original else [original], step.options))
                if not step.options.quiet:
                    show_results(records[-1], stderr=True)
                continue
            options = final if number == last else replace(step.options, output=str(delivery.work / f"step-{number}"))
            job = _job(replace(step, options=options), current, original)
            try:
                result = job.run(complete if number == last else None)
            except BaseException:
                if job.delivery.finished and number < last:
                    delivery.finished.append(job.delivery.work.parent)
                raise
            assert result.output
            if number < last:
                records.append(result.record)
                delivery.finished.append(result.output)
            else:
                delivery.finished.clear()
            current = Source(result.output)
    return result


def _check(recipe: Recipe, original: Source) -> None:
    """Make every job once, each on a model with the largest sizes that the one before can leave."""
    current = original
    barred: dict[str, str] = {}  # commands that can no longer follow, and why
    for number, step in enumerate(recipe.steps, 1):
        with _naming(number, step):
            if not isinstance(step.options, JobOptions):
                choose_hardware(step.options.device, step.options.dtype)
                current.sample_length(step.options.seq_len)
                for name in step.options.data:
                    read(name, step.options.column, held_out=True)
                continue
            if step.command in barred:
                raise ParedownError(barred[step.command])
            # Without its length, a job reads only the start of a large corpus.
            options = replace(step.options, tokens=None) if isinstance(step.options, TrainOptions) else step.options
            job = _job(replace(step, options=options), current, original)
        if isinstance(step.options, PruneOptions):
            shapes = [candidate.shape for candidate in job.candidates]
            current = current.foreseen({field: max(shape[field] for shape in shapes) for field in shapes[0]})
            if step.options.uneven:
                barred |= dict.fromkeys(("prune", "compress"), "An uneven model cannot be pruned again.")
            if job.tokens:
                barred["distill"] = "A student with a trimmed vocabulary cannot be distilled. Trim in a later step."


def _job(step: Step, current: Source, original: Source) -> Job:
    assert isinstance(step.options, JobOptions)
    if step.command == "distill":
        return Job(step.command, Source(step.teacher) if step.teacher else original, current, step.options)
    return Job(step.command, current, None, step.options)


@contextmanager
def _naming(number: int, step: Step) -> Iterator[None]:
    try:
        yield
    except ParedownError as error:
        raise ParedownError(f"Step {number} ({step.command}): {error}") from error
