"""The commands as Python functions. Their keywords are the fields of the classes in `paredown.options`.

A model is a hub name, a folder, a loaded transformers model or an earlier result. It is never changed. An image
classifier may be any module, with `input_shape=` and, to read images, `mean=` and `std=`.
torch is imported on the first call, so that importing paredown costs nothing.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

from paredown.faults import explained_faults
from paredown.options import (
    CompressOptions,
    DataOptions,
    ExportOptions,
    FinetuneOptions,
    GenerateOptions,
    InspectOptions,
    JobOptions,
    PruneOptions,
    QuantizeOptions,
    StudentOptions,
    build,
)

if TYPE_CHECKING:
    from paredown.checkpoint.source import Result, Source


class _Readers(NamedTuple):
    """What turns data into a model's inputs. None stands for the model's own."""

    tokenizer: Any = None
    processor: Any = None
    input_shape: Any = None  # of a plain module
    mean: Any = None
    std: Any = None


_OWN = _Readers()


def compress(model: Any, *, tokenizer: Any = None, processor: Any = None, **options: Any) -> Result:
    """Prune, repair, distil from the original, evaluate and report.

    result = paredown.compress("HuggingFaceTB/SmolLM2-135M-Instruct", keep="75%", output="small")
    """
    return _run_job("compress", model, None, _readers(options, tokenizer, processor), build(CompressOptions, options))


def prune(model: Any, *, tokenizer: Any = None, processor: Any = None, **options: Any) -> Result:
    """Remove layers, neurons, heads and channels, and repair what stays. No distillation.

    result = paredown.prune(model, keep=0.75, data="notes.txt")
    """
    return _run_job("prune", model, None, _readers(options, tokenizer, processor), build(PruneOptions, options))


def distill(student: Any, *, teacher: Any, tokenizer: Any = None, processor: Any = None, **options: Any) -> Result:
    """Train a student on a teacher's predictions. The student may also be a config, for a model of random weights.

    result = paredown.distill("small", teacher="large", tokens="2M", output="better")
    """
    return _run_job(
        "distill", teacher, student, _readers(options, tokenizer, processor), build(StudentOptions, options)
    )


def finetune(model: Any, *, tokenizer: Any = None, processor: Any = None, **options: Any) -> Result:
    """Train a model on data, with no teacher: raw text continues pre-training, and chats tune it on their answers.

    result = paredown.finetune("small", data="corpus.txt", tokens="2M", output="better")
    """
    return _run_job("finetune", model, None, _readers(options, tokenizer, processor), build(FinetuneOptions, options))


def quantize(model: Any, *, tokenizer: Any = None, processor: Any = None, **options: Any) -> Result:
    """Store the weights of the blocks in 8 or 4 bits, in a form that `from_pretrained` opens.

    result = paredown.quantize("small", to="w4a16", data="notes.txt", output="smaller")
    """
    return _run_job("quantize", model, None, _Readers(tokenizer, processor), build(QuantizeOptions, options))


def export(model: Any, *, tokenizer: Any = None, processor: Any = None, **options: Any) -> dict[str, Any]:
    """Write a model as GGUF, ONNX or a torch.export program, and compare that with it in its real runtime.

    paredown.export("small", to="gguf", gguf_type="q8_0", output="small.gguf")["export"]["verified"]
    """
    readers, checked = _readers(options, tokenizer, processor), build(ExportOptions, options)
    with _running():
        from paredown.commands.export import export

        return export(_source(model, readers), checked)


def run(
    recipe: str | PathLike[str], *, model: Any = None, data: Any = None, output: Any = None, **options: Any
) -> Result:
    """Run a bundled recipe or a recipe file. Further keywords go to every step that has such an option.

    result = paredown.run("glm-4-9b-half", data="chats.jsonl", output="glm-small")
    """
    from paredown.recipes import read_recipe

    readers = _Readers(options.pop("tokenizer", None), options.pop("processor", None))
    checked = read_recipe(recipe, model, data, output, options)
    with _running():
        from paredown.commands.run import run

        return run(checked, _source(checked.model, readers))


def load(model: str | PathLike[str], *, dtype: Any = None, device: Any = None) -> Any:
    """A transformers model from a folder or a hub name. Unlike `from_pretrained`, it also opens uneven and own ones.

    model = paredown.load("small", dtype=torch.float32)
    """
    with _running():
        from paredown.checkpoint.source import load

        return load(_source(model), dtype, device)


def evaluate(*models: Any, tokenizer: Any = None, processor: Any = None, **options: Any) -> dict[str, Any]:
    """Measure models side by side, each against the first.

    paredown.evaluate("large", "small", data="test.txt")["models"][1]["perplexity"]
    """
    readers, checked = _readers(options, tokenizer, processor), build(DataOptions, options)
    listed = [model for given in models for model in (given if isinstance(given, list | tuple) else [given])]
    with _running():
        from paredown.commands.evaluate import evaluate

        return evaluate(_sources(listed, readers), checked)


def inspect(model: Any, **options: Any) -> dict[str, Any]:
    """Show a model's structure and sizes, and the shapes that meet a size. Reads no weights.

    paredown.inspect("HuggingFaceTB/SmolLM2-135M-Instruct", keep="75%")["candidates"]
    """
    checked = build(InspectOptions, options)
    with _running():
        from paredown.commands.inspect import inspect

        return inspect(_source(model), checked)


def generate(
    model: Any,
    prompt: str,
    *,
    tokenizer: Any = None,
    processor: Any = None,
    stream: Callable[[str], object] | None = None,
    **options: Any,
) -> str:
    """Answer a prompt through the model's chat template, perhaps about an `image`; or draw it into the file `output`.

    answer = paredown.generate("small", "Why is the sky blue?", stream=print)  # `stream` gets each piece as it comes
    """
    checked = build(GenerateOptions, options)
    pieces = []
    with _running():
        from paredown.commands.generate import generate

        for piece in generate(_source(model, _Readers(tokenizer, processor)), prompt, checked):
            pieces.append(piece)
            if stream:
                stream(piece)
    return "".join(pieces)


def _run_job(command: str, original: Any, student: Any, readers: _Readers, options: JobOptions) -> Result:
    with _running():
        from paredown.checkpoint.pairs import fresh_student, is_bare
        from paredown.checkpoint.students import BUILT_IN, is_built_in, untrained
        from paredown.commands.jobs import job_for

        if command == "finetune" and is_built_in(original) and original in BUILT_IN:
            return job_for(command, untrained(original, options.seed), None, options).run()
        if is_bare(student):
            teacher = _source(original, readers)
            return job_for(command, teacher, fresh_student(student, teacher, options.seed), options).run()
        source, *students = _sources([original] if student is None else [original, student], readers)
        return job_for(command, source, students[0] if students else None, options).run()


def _readers(options: dict[str, Any], tokenizer: Any = None, processor: Any = None) -> _Readers:
    """Takes those of a plain module out of the options."""
    return _Readers(tokenizer, processor, *(options.pop(name, None) for name in _Readers._fields[2:]))


def _sources(models: list[Any], readers: _Readers) -> list[Source]:
    """Among several models, one that is named keeps its own tokenizer: it may well be a different one."""
    sources: list[Source] = []
    for model in models:
        first = sources[0] if sources and sources[0].classifies_images else None
        sources.append(
            _source(model, _OWN if len(models) > 1 and isinstance(model, str | PathLike) else readers, first)
        )
    return sources


def _source(model: Any, readers: _Readers = _OWN, first: Source | None = None) -> Source:
    """A plain module that is given no inputs of its own takes those of the `first` model."""
    from torch.nn import Module

    from paredown.checkpoint.source import Result, Source, is_transformers

    if isinstance(model, Result) and not is_transformers(model.model):
        model = model.model
    if not isinstance(model, Module) or is_transformers(model):
        return Source(model, readers.tokenizer, readers.processor)
    from paredown.checkpoint.opaque import wrap

    if first and readers.input_shape is None:
        readers = _Readers(processor=first.processor, input_shape=first.pixels.shape)
    wrapped, processor = wrap(model, readers.input_shape, readers.mean, readers.std, readers.processor)
    return Source(wrapped, None, processor)


@contextmanager
def _running() -> Iterator[None]:
    _import_libraries()
    from transformers.utils.logging import set_tqdm_hook

    from paredown.tuning import tuned

    # transformers draws a bar for every load and save, which would bury ours. Downloads keep theirs.
    before = set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    try:
        with explained_faults(), tuned():
            yield
    finally:
        set_tqdm_hook(before)


@cache
def _import_libraries() -> None:
    """The garbage collector would spend a third of that time on going over their new objects again and again."""
    import logging

    # transformers imports torchao wherever that is installed, and torchao then lists the kernels that it cannot load.
    logging.getLogger("torchao").addFilter(lambda record: "Failed to load" not in record.getMessage())
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in record.getMessage())
    collects = gc.isenabled()
    gc.disable()
    try:
        for module in ("transformers.modeling_utils", "paredown.checkpoint.source"):
            import_module(module)
    finally:
        if collects:
            gc.enable()
