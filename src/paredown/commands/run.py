"""`run`: checks all of a recipe's steps, and then runs them in turn."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from paredown.checkpoint.delivery import Delivery
from paredown.checkpoint.source import Result, Source
from paredown.commands.brief import settled
from paredown.commands.evaluate import evaluate
from paredown.commands.jobs import job_for
from paredown.commands.journal import FOLDER, Journal, deciding, journal_of, reminder
from paredown.commands.pictures import reader
from paredown.commands.syllabus import Syllabus, without_choices
from paredown.commands.work import Work
from paredown.errors import ParedownError
from paredown.hardware import choose_hardware
from paredown.options import DistillOptions, JobOptions, TrainOptions
from paredown.processes import join_team
from paredown.progress import Progress
from paredown.recipes import Recipe, Step
from paredown.report.terminal import show_results


def run(recipe: Recipe, original: Source) -> Result:
    """Each step's model waits in DIR.work, and the last one becomes DIR."""
    last = max(number for number, step in enumerate(recipe.steps, 1) if isinstance(step.options, JobOptions))
    final, team = replace(recipe.steps[last - 1].options, output=recipe.output), join_team()
    inputs = [name for step in recipe.steps for name in (*step.options.inputs, step.teacher or "")]
    delivery = Delivery(recipe.output, final.overwrite, [*original.paths, *inputs], team)
    _check(recipe, original)
    current, journal = original, Journal()
    records: list[dict[str, Any]] = []

    def complete(record: dict[str, Any]) -> None:
        record["source"], record["steps"] = {"name": original.name}, records
        if current is not original and record["command"] != "distill":
            record["models"][0]["name"] = f"before {record['command']}"
        record["repeat"] = "\n".join(each["repeat"] for each in (*records, record) if each["command"] != "eval")

    with delivery:
        if team.is_chief:
            resumes = any(getattr(step.options, "resume", False) for step in recipe.steps)
            journal = journal_of(delivery, _identity(recipe, original), resumes)
            if not journal.has(f"began-{last}"):  # or else that step's own folder is among the leftovers
                Progress(final.quiet).say(reminder(delivery))
        delivery.follow()
        steps = _sharing_a_cache(recipe.steps, original, delivery.work / FOLDER / "cache")
        for number, step in enumerate(steps, 1):
            Progress(step.options.quiet or not team.is_chief).say(f"Step {number} of {len(recipe.steps)}")
            if not isinstance(step.options, JobOptions):
                if team.is_chief:
                    records.append(journal.once(f"step-{number}", partial(_evaluate, step, original, current)))
                continue
            folder = Path(recipe.output) if number == last else delivery.work / f"step-{number}"
            if number == last or not team.share(folder.exists()):
                options = replace(step.options, output=str(folder))
                if isinstance(options, TrainOptions):  # never the unfinished run of some other command
                    options = replace(options, resume=journal.has(f"began-{number}"))
                    journal.once(f"began-{number}", bool)
                job = _job(replace(step, options=options), current, original)
                try:
                    result = job.run(complete if number == last else None)
                except BaseException:
                    if job.delivery.finished or delivery.finished:
                        delivery.finished.insert(0, delivery.work / FOLDER)
                    if job.delivery.finished and number < last:
                        delivery.finished.append(job.delivery.work.parent)
                    raise
            current = Source(folder)
            if number < last:
                records.append(current.record)
                delivery.finished += [delivery.work / FOLDER, folder]
            else:
                delivery.finished.clear()
    return result


def _identity(recipe: Recipe, original: Source) -> dict[str, Any]:
    """Finished steps are not run again, so their data is known by its name."""
    steps = [
        (step.command, step.teacher, deciding(settled(step.options, original)), step.options.sources)
        for step in recipe.steps
    ]
    return {"kind": "recipe", "the model": original.fingerprint, "the recipe's steps or data": steps}


def _sharing_a_cache(steps: list[Step], original: Source, folder: Path) -> list[Step]:
    """Stages of distillation mostly read the same samples. Models that see match features, unless told otherwise."""
    options = [step.options for step in steps]
    stages = [o for o in options if isinstance(o, DistillOptions) and o.can_cache]
    if original.task.sees:
        stages = [o for o in stages if original.task.talks and o.vision_weight == o.hidden_weight == 0]
    shared = {id(o): replace(o, cache=o.cache or str(folder)) for o in stages if len(stages) > 1}
    return [replace(step, options=shared.get(id(step.options), step.options)) for step in steps]


def _evaluate(step: Step, original: Source, current: Source) -> dict[str, Any]:
    record = evaluate([original, current] if current is not original else [original], step.options)
    if not step.options.quiet:
        show_results(record, stderr=True)
    return record


def _check(recipe: Recipe, original: Source) -> None:
    """Make every job once, each on a model with the largest sizes that the one before can leave."""
    current = original
    barred: dict[str, str] = {}  # commands that can no longer follow, and why
    for number, step in enumerate(recipe.steps, 1):
        with _naming(number, step):
            if not isinstance(step.options, JobOptions):
                hardware = choose_hardware(step.options.device, step.options.dtype)
                current.sample_length(step.options.seq_len)
                read = reader(current, step.options)
                Syllabus.of(current, step.options, replace(hardware, context=current.context), writes=False)
                for name in without_choices(step.options.data, current):
                    read(name, held_out=True)
                continue
            if step.command in barred:
                raise ParedownError(barred[step.command])
            job = _job(replace(step, options=replace(step.options, output=recipe.output)), current, original)
        current = job.foreseen()
        if job.options.quantization:
            barred |= dict.fromkeys(("prune", "compress", "distill", "finetune", "quantize"), "Quantize last.")
        if getattr(job.options, "uneven", False):
            barred |= dict.fromkeys(("prune", "compress"), "An uneven model cannot be pruned again.")


def _job(step: Step, current: Source, original: Source) -> Work:
    assert isinstance(step.options, JobOptions)
    if step.command == "distill":
        return job_for(step.command, Source(step.teacher) if step.teacher else original, current, step.options)
    return job_for(step.command, current, None, step.options)


@contextmanager
def _naming(number: int, step: Step) -> Iterator[None]:
    try:
        yield
    except ParedownError as error:
        raise ParedownError(f"Step {number} ({step.command}): {error}") from error
