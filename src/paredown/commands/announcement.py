"""The plan that a job shows before its work."""

from dataclasses import dataclass

from paredown.checkpoint.source import Source
from paredown.commands.budget import Budget
from paredown.commands.resources import Room
from paredown.distillation.setup import Setup
from paredown.options import JobOptions, PruneOptions, TrainOptions
from paredown.sizes import format_bytes, format_count, format_seconds


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    memory: int
    disk: int
    checkpoints: int = 0  # on the disk as well, if it has room

    @classmethod
    def of(
        cls, source: Source, options: JobOptions, parameters: int, room: Room, budget: Budget, setup: Setup | None
    ) -> "Needs":
        needs = cls._without_training(source, options, parameters, room, budget)
        if setup is None:
            return needs
        # The best weights in fp32; and two checkpoints, each with its weights, their moments and its own best weights.
        checkpoints = 2 * 16 * setup.trained * bool(options.output and getattr(options, "save_every", None) != 0)
        return cls(max(needs.memory, setup.memory), needs.disk + 4 * setup.trained, checkpoints)

    @classmethod
    def _without_training(
        cls, source: Source, options: JobOptions, parameters: int, room: Room, budget: Budget
    ) -> "Needs":
        structure, size = source.structure, room.hardware.dtype.itemsize
        trims = isinstance(options, PruneOptions) and options.vocab_size is not None
        stages = isinstance(options, PruneOptions) + isinstance(options, TrainOptions) + trims
        stages += bool(options.quantization) + bool(getattr(options, "sparsity", None)) + 2 * bool(options.export)
        saved = stages * (parameters + trims * structure.parts().get("embeddings", 0)) * source.dtype.itemsize
        if not budget.calibration:
            return cls(room.memory, saved)
        # What waits on the shelf: four streams, one Gram matrix, and each block's sensitivity and surveyed input.
        part = structure.part()
        hidden, depth = part.size("hidden"), part.depth
        survey = depth * hidden * (4 * hidden + max(1024, budget.calibration // 20) * size)
        waiting = 4 * budget.calibration * hidden * size + 4 * part.size("mlp") ** 2 + survey
        near = room.shelf if room.hardware.is_cpu else room.device_shelf
        return cls(room.memory + min(waiting, near), saved + max(0, waiting - room.shelf - room.device_shelf))


def announcement(
    source: Source, options: JobOptions, parameters: int, room: Room, budget: Budget, needs: Needs, setup: Setup | None
) -> str:
    lines = {"parameters": format_count(parameters)}
    if isinstance(options, PruneOptions):
        lines["parameters"] = f"{format_count(source.structure.count())} to at most {format_count(parameters)}"
        if options.uneven:
            lines["shape"] = "uneven: only paredown.load will open it, not from_pretrained, vLLM or llama.cpp"
    if not (source.is_stock or "shape" in lines):
        lines["shape"] = "not a stock one: only paredown.load will open it"
    for stage, (tokens, seconds) in budget.stages.items():
        samples = f" ({format_count(tokens / budget.sample)} samples)" if budget.sample else ""
        lines[stage] = f"{format_count(tokens)} tokens{samples}, about {format_seconds(seconds)}"
    if setup:
        lines["training"] = str(setup)
    paged = "" if room.whole else ", reading one block at a time"
    disk = format_bytes(needs.disk + needs.checkpoints)
    lines["needs"] = f"about {format_bytes(needs.memory)} of memory and {disk} of disk{paged}"
    if budget.max_time:
        verdict = "but the least work needs more" if budget.seconds > budget.max_time else "--max-time"
        lines["time limit"] = f"{format_seconds(budget.max_time)} ({verdict})"
    return "\n".join(f"  {title:<10}  {text}" for title, text in lines.items())
