"""Mistakes in a job's options that show only against its models and data."""

import os
import shutil
from pathlib import Path

from paredown.checkpoint.source import Source
from paredown.commands.resources import Room, no_data
from paredown.data.corpus import Corpus
from paredown.errors import ParedownError
from paredown.hardware import Hardware
from paredown.options import DistillOptions, JobOptions, TrainOptions, flag
from paredown.training.curves import check_tensorboard


def check_training(options: TrainOptions, base: Source, hardware: Hardware, length: int) -> None:
    if int(options.batch_tokens or length) < length:
        raise ParedownError(f"--batch-tokens {options.batch_tokens} is less than one sample. Lower --seq-len {length}.")
    if options.resume and not options.output:
        raise ParedownError("resume= needs output=, since unfinished work is kept beside that folder.")
    if options.tensorboard:
        check_tensorboard()
    if options.compile and hardware.is_cpu and not shutil.which(os.environ.get("CXX", "c++")):
        raise ParedownError(
            "--compile needs a C++ compiler on a CPU, and none was found. Install g++, or leave it out."
        )
    if isinstance(options, DistillOptions) and options.on_policy and not base.task.generates:
        raise ParedownError(f"--on-policy needs a student that writes, and {base.name} is a classifier. Leave it out.")
    for name in ("cache", "tensorboard"):
        if given := getattr(options, name, None):
            _check_folder(flag(name), Path(given).expanduser().resolve(), options.output)


def check_data(options: JobOptions, source: Source, corpus: Corpus, room: Room, invents: bool) -> None:
    trains, distilling = isinstance(options, TrainOptions), options if isinstance(options, DistillOptions) else None
    if not (room.writes or source.task.draws or invents) and (options.asks_to_write or not options.data):
        raise no_data(source)
    if trains and not distilling and not options.data:
        raise ParedownError("finetune needs something to learn from. Give --data, or use distill with a teacher.")
    if options.own_tokens == 0 and not options.data:
        raise ParedownError("--own-tokens 0 leaves nothing to learn from. Give --data, or leave it out.")
    parts = corpus.held_out and (corpus.validation or not (trains or source.task.sees))
    if not room.writes and not (parts and corpus.load(1)):
        raise ParedownError("The data is too small to hold a part out. Give more --data.")
    check_labels(options, source, corpus)


def check_labels(options: JobOptions, source: Source, corpus: Corpus) -> None:
    labelled = source.task.generates or any(sample.label >= 0 for sample in corpus.validation)
    if learns_labels(options) and not labelled:
        fix = "leave out --hard-weight" if isinstance(options, DistillOptions) else "use distill with a teacher"
        fix = "leave out --method upop" if getattr(options, "method", None) == "upop" else fix
        column = getattr(source.task, "labels", "label")
        raise ParedownError(f"The data has no labels that the model knows. Add a column named {column}, or {fix}.")


def learns_labels(options: JobOptions) -> bool:
    trains = options.hard_weight > 0 if isinstance(options, DistillOptions) else isinstance(options, TrainOptions)
    return trains or getattr(options, "method", None) == "upop"


def _check_folder(option: str, path: Path, output: str | None) -> None:
    if output and path.is_relative_to(Path(output).expanduser().resolve()):
        raise ParedownError(f"{option} {path} is inside the output folder, which must appear whole. Choose another.")
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise ParedownError(f"{option} {path} is not a folder that can be written. Choose another.")
