"""Chooses how training fits into memory: the fastest way that does, and adapters only as the last resort."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from paredown.checkpoint.source import Source
from paredown.errors import ParedownError
from paredown.family import Shape
from paredown.hardware import Hardware
from paredown.losses import chunk_rows
from paredown.machine import ram
from paredown.options import DistillOptions, TrainOptions
from paredown.sizes import format_bytes, format_count
from paredown.structure import Structure

_USABLE = 0.88  # of the memory; the rest is for the allocator's gaps and the device's own needs
_RANKS = 64, 16
_STATE = 16  # bytes for each trained value: in fp32, itself, its gradient and two moments
_EMBEDDINGS_FROM = 50_000_000  # tokens. A shorter run sees few of the rows, and would pull those away from the rest
_LONG_CONTEXT = 4096
_LONG_LEN = {True: 2048, False: 8192}  # by whether it is a CPU


@dataclass(frozen=True)
class Setup:
    pass_tokens: int
    long_len: int = 0
    embeddings: bool = False  # they and the head are trained
    lora: int = 0
    checkpointing: bool = False
    shard: bool = False
    offload: bool = False
    paged_teacher: bool = False
    trained: int = 0  # parameters
    memory: int = 0  # bytes on each device
    vision: bool = True  # a chat model's vision tower is trained

    def __str__(self) -> str:
        ways = {
            f"{format_count(self.trained)} parameters": True,
            f"LoRA of rank {self.lora}": self.lora,
            "embeddings included": self.embeddings,
            "vision tower frozen": not self.vision,
            "sharded (FSDP)": self.shard,
            "optimiser in RAM": self.offload,
            "activation checkpointing": self.checkpointing,
            "teacher read one block at a time": self.paged_teacher,
            f"some samples of {self.long_len} tokens": self.long_len,
        }
        return ", ".join(way for way, used in ways.items() if used)


def choose_setup(
    student: Source,
    shapes: Sequence[Shape],
    teacher: Source | None,
    options: TrainOptions,
    hardware: Hardware,
    length: int,
    coupled: bool = False,
) -> Setup:
    """For a student that has any of the `shapes`, or else its own. If its loss is `coupled`, a step is one pass."""
    if student.fresh and (options.lora or "off" in (options.train_embeddings, options.train_vision)):
        raise ParedownError(
            f"{student.name} has random weights, so all must be trained. Leave out --lora, --train-embeddings and "
            "--train-vision."
        )
    needs = _Needs(student.structure, shapes, teacher.structure if teacher else None, options, hardware, length)
    ways = _ways(student, teacher is not None, options, hardware, length)
    whole = {"pass_tokens": int(options.batch_tokens or 0) // hardware.team.size + length} if coupled else {}
    setups = [needs.measured(replace(setup, **whole)) for setup in ways]  # type: ignore[arg-type]
    total, outside = hardware.memory(), 0.7 * ram()
    setups = [setup for setup in setups if not setup.offload or (_STATE + 4) * setup.trained < outside]
    if fitting := next((setup for setup in setups if setup.memory <= _USABLE * total), None):
        return fitting
    least = min(setups, key=lambda setup: setup.memory)
    if least.memory > total:
        raise ParedownError(
            f"Training needs about {format_bytes(least.memory)} of memory even so: {least}. The device ({hardware}) "
            f"has {format_bytes(total)}. Use a larger device or several, a smaller size or --seq-len, or `prune` alone."
        )
    return least


def _ways(student: Source, taught: bool, options: TrainOptions, hardware: Hardware, length: int) -> Iterator[Setup]:
    """All that the options allow, best first."""
    features = isinstance(options, DistillOptions) and options.matches_features
    several, plenty = hardware.team.size > 1, int(options.tokens or 0) >= _EMBEDDINGS_FROM
    embeddings = {"on": [True], "off": [False], "auto": [True, False] if plenty else [False]}[options.train_embeddings]
    shards = {"ddp": [False], "fsdp": [True], "auto": [False, True]}[options.parallel] if several else [False]
    # Steps take far longer with the optimiser in RAM. Where the time is fixed, adapters learn more in it.
    counted = options.max_time is None and any((options.tokens, options.steps, options.epochs))
    offloads = not (hardware.is_cpu or several) and (counted or student.fresh or options.lora == 0)
    states = [(shard, False) for shard in shards] + [(False, True)] * offloads
    ranks = [options.lora or 0] if student.fresh or options.lora is not None else [0, *_RANKS]
    checkpointings = {"on": [True], "off": [False], "auto": [False, True]}[options.activation_checkpointing]
    pagings = [False, True] if taught and not (features or student.task.sees) else [False]
    passes = list(dict.fromkeys(max(hardware.pass_tokens >> halved, length) for halved in range(5)))
    for rank, trains_all, (shard, offload), sizes, checkpointing, paged in itertools.product(
        ranks, [True] if student.fresh else embeddings, states, (passes[:3], passes[3:]), checkpointings, pagings
    ):
        for size, long_len in itertools.product(sizes, _long_lens(student, options, hardware, length)):
            yield Setup(
                size,
                long_len,
                trains_all,
                rank,
                checkpointing,
                shard,
                offload,
                paged,
                vision=options.train_vision != "off",
            )


def _long_lens(student: Source, options: TrainOptions, hardware: Hardware, length: int) -> list[int]:
    if options.long_len and not (student.task.generates and 2 * length <= options.long_len <= hardware.context):
        raise ParedownError(
            f"--long-len {options.long_len} does not suit {student.name}. It is for language models, and must be "
            f"between twice --seq-len ({length}) and the context ({hardware.context})."
        )
    if options.long_len is not None or student.task.sees:
        return [options.long_len or 0]
    quadratic = isinstance(options, DistillOptions) and options.attention_weight
    longest = min(hardware.context, _LONG_LEN[hardware.is_cpu]) * (hardware.context >= _LONG_CONTEXT and not quadratic)
    return [size for size in (longest, longest // 2, longest // 4) if size >= 2 * length] or [0]


class _Needs:
    def __init__(
        self,
        student: Structure,
        shapes: Sequence[Shape],
        teacher: Structure | None,
        options: TrainOptions,
        hardware: Hardware,
        length: int,
    ) -> None:
        self.student, self.teacher, self.hardware, self.length = student, teacher, hardware, length
        self.distilling = options if isinstance(options, DistillOptions) else None
        # The vocabulary is trimmed only after training.
        untrimmed = ({field: size for field, size in shape.items() if "vocab_size" not in field} for shape in shapes)
        parts = [*map(student.parts, itertools.islice(untrimmed, 0, None, 1 + len(shapes) // 500))] or [student.parts()]
        frozen = ("embeddings", "image tokenizer", *["vision "] * (options.train_vision == "off"))
        self.count = max(sum(part.values()) for part in parts)
        self.body = max(sum(count for name, count in part.items() if not name.startswith(frozen)) for part in parts)
        self.embeddings = max(part.get("embeddings", 0) for part in parts)
        self.hidden, self.mlp, self.heads = (student.part().size(dim) for dim in ("hidden", "mlp", "heads"))
        self.depth = max(shape[tower.depth] for shape in shapes or [student.shape] for tower in student.family.towers)
        self.paged, self.whole = (teacher.largest_group(), teacher.count()) if teacher else (0, 0)

    def measured(self, setup: Setup) -> Setup:
        size, shards = self.hardware.dtype.itemsize, self.hardware.team.size if setup.shard else 1
        adapters = setup.lora * self.depth * (9 * self.hidden + 3 * self.mlp)
        trained = (adapters or self.body) + self.embeddings * setup.embeddings
        weights = self.count * size + trained * (size if setup.offload else _STATE)
        if shards > 1:  # what is outside the blocks stays gathered, with two blocks and their gradients
            weights = weights // shards + (self.count - self.body + 4 * self.body // self.depth) * size
        teacher = (self.paged if setup.paged_teacher else self.whole) * size
        usual = self._activations(setup.pass_tokens, self.length, setup.checkpointing)
        long = self._activations(setup.long_len, setup.long_len, True)
        memory = weights + teacher + max(usual, long) + self._logits(setup)
        return replace(setup, trained=trained, memory=int(memory))

    def _activations(self, tokens: int, length: int, checkpointing: bool) -> float:
        size, options = self.hardware.dtype.itemsize, self.distilling
        block = (3 * self.mlp + 9 * self.hidden) * size  # with the allocator's gaps between them
        if self.student.config._attn_implementation == "eager":
            block += self.heads * length * (4 + 2 * size)
        each = self.depth * self.hidden * size + 3 * block if checkpointing else self.depth * block
        if options and self.teacher and options.hidden_weight:
            each += self.depth * self.teacher.part().size("hidden") * (2 * size + 8)
        if options and options.attention_weight:
            each += self.depth * self.heads * length * (20 + 2 * size)
        return tokens * each

    def _logits(self, setup: Setup) -> float:
        if "labels" in self.student.family.dims:
            return 0
        vocabulary, size, cpu = self.student.size("vocab"), self.hardware.dtype.itemsize, self.hardware.is_cpu
        rows = min(chunk_rows(cpu), max(setup.pass_tokens, setup.long_len))
        softmax = 0 if cpu else 4 * 4 * min(2**25, rows * vocabulary)
        return vocabulary * (2 * rows * size + self.hidden * (8 + size) * setup.embeddings) + softmax
