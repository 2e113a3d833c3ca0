"""`generate`: an answer, piece by piece, or a picture."""

import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from paredown.checkpoint.source import Source
from paredown.data.chats import Chat
from paredown.data.decoding import decode
from paredown.data.pictures import Picture, picture_of
from paredown.data.samples import Encoder
from paredown.errors import ParedownError
from paredown.hardware import Hardware, choose_hardware
from paredown.options import GenerateOptions, refuse

_ROOM = 0.8  # of the memory, for the weights


def generate(source: Source, prompt: str, options: GenerateOptions) -> Iterator[str]:
    """For a drawing, the one piece is its file's name."""
    _check(source, prompt, options)
    hardware, whole = _fitting(source, options)
    with source.placed(hardware, whole) as model:
        if options.output:
            yield _draw(source, model, prompt, Path(options.output).expanduser(), options, hardware)
        else:
            yield from _answer(source, model, prompt, options, hardware)


def _fitting(source: Source, options: GenerateOptions) -> tuple[Hardware, bool]:
    """The hardware, and whether the model is held whole.

    Where fp32 does not fit, bf16 serves on any device: a single row's products wait for the memory, not for the CPU.
    """
    hardware = choose_hardware(options.device, options.dtype)

    def fits(hardware: Hardware) -> bool:
        return source.structure.count() * hardware.dtype.itemsize < _ROOM * hardware.memory()

    if not (fits(hardware) or options.dtype or source.quantization):
        hardware = choose_hardware(options.device, "bfloat16")
    return hardware, fits(hardware) or source.task.sees


def _answer(source: Source, model: Any, prompt: str, options: GenerateOptions, hardware: Hardware) -> Iterator[str]:
    chat: Chat = (("system", options.system), ("user", prompt)) if options.system else (("user", prompt),)
    sampling, tokenizer = (options.temperature or 0, options.seed), source.tokenizer
    if source.task.talks:
        eye: Any = source.encoder(source.context)
        picture = _picture(options.image)
        limit = _limit(source, eye.request(picture, chat), options)
        steps = eye.task.steps(model, eye, [(picture, chat)], hardware, limit, *sampling)
        yield from _pieces(steps, tokenizer, source.ends, [], stripped=True)
        return
    if (plain := options.raw or not tokenizer.chat_template) and options.system:
        raise ParedownError("--system needs a chat template, and this prompt is plain text. Leave it out.")
    ids = Encoder(tokenizer, source.context).prompt(prompt if plain else chat)
    limit = _limit(source, ids, options)
    # A token's text depends on those before it. A continuation needs the prompt's, for the space between the two.
    steps = decode(model, [ids], source.ends, limit, *sampling)
    yield from _pieces(steps, tokenizer, source.ends, ids[-8:] if plain else [])


def _check(source: Source, prompt: str, options: GenerateOptions) -> None:
    task = source.task
    if not source.writes:
        kind = "reads images, and is no chat model" if task.sees else "is a classifier, and writes no text"
        raise ParedownError(f"{source.name} {kind}. Measure it with eval.")
    if not prompt.strip():
        raise ParedownError("The prompt is empty. Give a question, or a text to continue.")
    unfitting = {
        f"{source.name}, which reads no images": ["image"] * (not task.talks),
        f"{source.name}, which does not draw": ["output"] * (not task.draws),
        f"{source.name}, which only chats": ["raw"] * task.talks,
        "a drawing": ["image", "system", "max_new_tokens"] * bool(options.output),
        "an answer, but to a drawing (-o picture.png)": ["guidance", "overwrite"] * (not options.output),
    }
    for case, names in unfitting.items():
        refuse(options, names, f"does not apply to {case}")
    if options.output:
        _check_picture_name(Path(options.output).expanduser(), options.overwrite)


def _picture(image: str | Image.Image | None) -> Picture | None:
    if not isinstance(image, str):
        return None if image is None else picture_of(image)
    if not (file := Path(image).expanduser()).is_file():
        raise ParedownError(f"--image {image} is not a file. Give a picture on this machine.")
    return Picture.of(file, image)


def _limit(source: Source, prompt: list[int], options: GenerateOptions) -> int:
    if len(prompt) >= source.context:
        raise ParedownError(
            f"The prompt has {len(prompt)} tokens, and {source.name} holds {source.context}. Shorten it."
        )
    return min(options.max_new_tokens, source.context - len(prompt))


def _pieces(
    steps: Iterator[dict[int, int]], tokenizer: Any, ends: Collection[int], tokens: list[int], stripped: bool = False
) -> Iterator[str]:
    """What each step adds to the text of `tokens`. `stripped`: without the space that follows "Assistant:"."""

    def text() -> str:
        decoded = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return decoded.lstrip() if stripped else decoded

    shown = len(text())
    for step in steps:
        if step[0] not in ends:
            tokens.append(step[0])
            if piece := text().rstrip("\ufffd")[shown:]:  # a character may span several tokens
                shown += len(piece)
                yield piece
    if rest := text()[shown:]:
        yield rest


def _check_picture_name(file: Path, overwrite: bool) -> None:
    if Image.registered_extensions().get(file.suffix.lower()) not in ("PNG", "JPEG", "WEBP") or file.is_dir():
        raise ParedownError(f"-o {file} is not a picture's name. End it with .png, .jpg or .webp.")
    if file.exists() and not overwrite:
        raise ParedownError(f"{file} already exists. Choose another name, or add --overwrite.")


def _draw(source: Source, model: Any, prompt: str, file: Path, options: GenerateOptions, hardware: Hardware) -> str:
    file.parent.mkdir(parents=True, exist_ok=True)
    eye: Any = source.encoder(source.context)
    temperature = 1 if options.temperature is None else options.temperature
    codes = eye.task.draw(model, eye, [prompt], hardware, options.guidance, temperature, options.seed)
    with tempfile.TemporaryDirectory(dir=file.parent) as work:  # a full disk must not cost the picture that is there
        eye.task.decode(model, eye, codes)[0].save(made := Path(work, file.name))
        made.replace(file)
    return str(options.output)
