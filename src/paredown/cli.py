"""The command line: parses flags, calls the Python function of the same name, and prints its result.

What --help does not need is imported where it is used.
"""

import atexit
import gc
import io
import json as jsonlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Annotated, Any, TypeVar

import tyro
from tyro.conf import FlagCreatePairsOff, arg

from paredown import api
from paredown.errors import ParedownError, printable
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
    RecipeOptions,
    StudentOptions,
)
from paredown.version import __version__

Model = Annotated[str, arg(metavar="MODEL", help="A hub name or a folder.")]
Student = Annotated[
    str,
    arg(
        metavar="STUDENT",
        help="A hub name, a folder, a config file, or same, lenet5, lenet5-half, resnet20 ... resnet110.",
    ),
]
T = TypeVar("T")
Flags = Annotated[T, arg(name="")]  # its fields become flags, with no prefix
Json = Annotated[bool, arg(help="Print the result as JSON.")]


def compress(model: Model, /, options: Flags[CompressOptions], json: Json = False) -> None:
    """Prune, repair, distil from the original, evaluate and report."""
    _job(api.compress, model, options, json)


def prune(model: Model, /, options: Flags[PruneOptions], json: Json = False) -> None:
    """Remove layers, neurons, heads and channels, and repair what stays. No distillation."""
    _job(api.prune, model, options, json)


def distill(student: Student, /, teacher: Model, options: Flags[StudentOptions], json: Json = False) -> None:
    """Train a student on a teacher's predictions."""
    _job(api.distill, student, options, json, teacher=teacher)


def finetune(model: Model, /, options: Flags[FinetuneOptions], json: Json = False) -> None:
    """Train a model on text, chats or labelled images, with no teacher."""
    _job(api.finetune, model, options, json)


def quantize(model: Model, /, options: Flags[QuantizeOptions], json: Json = False) -> None:
    """Store the weights of the blocks in 8 or 4 bits, in a form that from_pretrained opens."""
    _job(api.quantize, model, options, json)


def export(model: Model, /, options: Flags[ExportOptions], json: Json = False) -> None:
    """Write a model as GGUF, ONNX or a torch.export program, and check it in its real runtime."""
    from paredown.report.terminal import show_export

    _show(api.export(model, **asdict(options)), show_export, json)


def get_llama_cpp() -> None:
    """Download llama.cpp's converter and programs, for export --to gguf."""
    from paredown.deploy.llama_cpp import get

    print(printable(f"llama.cpp is in {get()}."))


def evaluate(
    models: Annotated[list[str], arg(metavar="MODEL [MODEL ...]", help="Hub names or folders.")],
    /,
    options: Flags[DataOptions],
    json: Json = False,
) -> None:
    """Measure models side by side, each against the first."""
    from paredown.report.terminal import show_results

    _show(record := api.evaluate(*models, **asdict(options)), show_results, json)
    _exit_on_failure(record)


def inspect(model: Model, /, options: Flags[InspectOptions], json: Json = False) -> None:
    """Show a model's structure and sizes, and the shapes that meet a size. Reads no weights."""
    from paredown.report.terminal import show_inspection

    _show(api.inspect(model, **asdict(options)), show_inspection, json)


def generate(model: Model, prompt: Annotated[str, arg(metavar="PROMPT")], /, options: Flags[GenerateOptions]) -> None:
    """Answer a prompt through the model's chat template, perhaps about an image; or draw it."""
    api.generate(model, prompt, stream=lambda piece: print(printable(piece), end="", flush=True), **asdict(options))
    print()


def run(
    recipe: Annotated[str | None, arg(metavar="NAME|RECIPE.yaml", help="A bundled recipe or a file.")] = None,
    /,
    options: Flags[RecipeOptions] = RecipeOptions(),  # noqa: B008
    json: Json = False,
) -> None:
    """Run a recipe: a list of commands, all checked before the first one runs."""
    from paredown.recipes import files, read_settings

    if options.list:
        print("\n".join(f"{name:<28}{text}" for name, text in files.descriptions().items()))
    elif recipe is None:
        raise ParedownError("No recipe was given. Name a file, or one of those that `paredown run --list` shows.")
    elif options.copy:
        print(printable(f"Copied to {files.copy(recipe, options.output)}."))
    else:
        settings = read_settings(options.set) | {
            name: True for name in ("overwrite", "quiet", "resume") if getattr(options, name)
        }
        given = {"model": options.model, "data": options.data, "output": options.output}
        result = api.run(recipe, **settings | {name: value for name, value in given.items() if value})
        _finish(result, options.output or str(result.output), json)


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        _own_process()
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
    if arguments == ["--version"]:
        print(f"paredown {__version__}")
        return
    try:
        tyro.extras.subcommand_cli_from_dict(
            _COMMANDS,
            prog="paredown",
            description="Make a pretrained model smaller.",
            args=arguments or ["--help"],
            config=(FlagCreatePairsOff,),
        )
    except ParedownError as error:
        _exit(error, str(error), status=2)
    except OSError as error:
        _exit(error, f"{error.filename}: {error.strerror}." if error.filename else error.strerror or str(error), 1)
    except KeyboardInterrupt as error:
        _exit(error, "Interrupted.", status=130)


def _own_process() -> None:
    atexit.register(gc.freeze)  # Python's last collection would take most of a second
    if "WORLD_SIZE" not in os.environ:  # a process that waits for its team could not act on it
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a job tidies up, and says what it has kept


def _job(verb: Callable[..., Any], model: str, options: JobOptions, json: bool, **others: str) -> None:
    if options.output is None:
        raise ParedownError("No output folder was given. Add -o DIR.")
    _finish(verb(model, **others, **asdict(options)), options.output, json)


def _finish(result: Any, output: str, json: bool) -> None:
    from paredown.processes import join_team
    from paredown.report.terminal import show_results

    if not join_team().is_chief:
        return
    _show(result.record, show_results, json)
    if not json:
        print(printable(f"Saved to {output}. The report is {output.rstrip('/')}/report.html."))
    _exit_on_failure(result.record)


def _exit_on_failure(record: dict[str, Any]) -> None:
    if failure := record.get("failure"):
        _exit(ParedownError(), failure, status=1)


def _show(result: dict[str, Any], as_text: Callable[[dict[str, Any]], None], json: bool) -> None:
    if json:
        print(jsonlib.dumps({key: value for key, value in result.items() if key != "plan"}, indent=2))
    else:
        as_text(result)


def _exit(error: BaseException, message: str, status: int) -> None:
    print(printable("\n".join([f"paredown: {message}", *getattr(error, "__notes__", [])])), file=sys.stderr)
    raise SystemExit(status)


_COMMANDS: dict[str, Callable[..., None]] = {
    "compress": compress,
    "inspect": inspect,
    "prune": prune,
    "distill": distill,
    "finetune": finetune,
    "eval": evaluate,
    "generate": generate,
    "quantize": quantize,
    "export": export,
    "run": run,
    "get-llama-cpp": get_llama_cpp,
}
