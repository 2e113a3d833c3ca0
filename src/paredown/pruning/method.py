"""The default method: survey, choose a shape, then narrow and repair."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from paredown.checkpoint.source import Source
from paredown.data.samples import Sample, count_tokens, take
from paredown.hardware import Hardware
from paredown.plan import Plan
from paredown.progress import Progress
from paredown.pruning.repair import narrow
from paredown.pruning.shapes import Candidate
from paredown.pruning.survey import survey
from paredown.sizes import format_layers
from paredown.surgery import cut_model


def prune(
    source: Source,
    working: Any,
    candidates: Sequence[Candidate],
    samples: Sequence[Sample],
    hardware: Hardware,
    seed: int,
    progress: Progress,
) -> tuple[Any, Plan]:
    """The pruned model and its plan. `working` is the source's copy on the device; the cut is made in the source."""
    structure, task = source.structure, source.task
    (tower,) = structure.family.towers
    depth = structure.depth(tower)
    few = take(samples, max(1024, count_tokens(samples) // 10))
    with progress.stage("Scoring layers and neurons", count_tokens(few)) as advance:
        # A backward pass holds every layer's activations.
        batches = task.batches(few, replace(hardware, pass_tokens=min(hardware.pass_tokens, 2048)))
        scores = survey(working, structure, tower, task, batches, seed, advance)
    chosen, layers = scores.choose(candidates)
    dropped = [layer for layer in range(depth) if layer not in layers]
    progress.say(
        f"Keeping layers {format_layers(layers)} (dropping {format_layers(dropped)}), "
        f"with {chosen.width} of {structure.size(tower.branch('mlp').dim)} neurons in each MLP"
    )
    with progress.stage("Pruning and repairing", depth) as advance:
        batches = task.batches(samples, hardware)
        plan, refitted = narrow(working, structure, tower, task, batches, layers, chosen.width, scores, advance)
    return cut_model(structure, plan, source.model, refitted), plan
