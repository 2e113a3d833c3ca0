"""An image with whatever a row of data says about it."""

import hashlib
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from paredown.data.chats import CHATS, Chat, to_chat, to_text
from paredown.errors import ParedownError, first_line

Find = Callable[[str, str], Path]  # a path in a row, and where that row stands -> the file
Question = tuple[str, tuple[str, ...]]  # and its answers, one for each person who gave one

_IMAGES = ("image", "img", "images", "file_name", "image_path", "filename", "filepath", "path", "jpg", "png")
_PAIRS = (("image0", "image1"), ("image_0", "image_1"), ("image1", "image2"), ("left_image", "right_image"))
_MASKS = ("annotation", "mask", "segmentation", "label", "labels")
_LABELS = ("label", "labels", "fine_label", "class")
_CAPTIONS = ("captions", "caption", "sentences", "sentence", "text", "txt")
_QUESTIONS = ("questions", "question", "instruction", "query", "prompt")
_ANSWERS = ("answers", "answer", "output", "response", "completion")
_FILE_WEIGHT = 10_000  # what a file that stays on disk counts for, in a window of so many bytes


@dataclass(frozen=True)
class Picture:
    """An image file, which is known by its content."""

    digest: str
    content: bytes | Path = field(compare=False, repr=False)
    where: str = field(compare=False, repr=False)

    @classmethod
    def of(cls, content: bytes | Path, where: str) -> "Picture":
        data = content if isinstance(content, bytes) else content.read_bytes()
        picture = cls(hashlib.sha256(data).hexdigest()[:24], content, where)
        with picture.opened() as image:  # a damaged file is refused before any work
            if image.format == "JPEG" and not data.endswith(b"\xff\xd9"):  # its end marker
                image.load()
            elif image.format == "PNG":
                image.verify()
        return picture

    @contextmanager
    def opened(self) -> Iterator[Image.Image]:
        try:
            with Image.open(io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content) as image:
                yield image
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            reason = (
                "it is of no known format" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
            )
            raise ParedownError(f"{self.where}: the image cannot be read: {reason}. Mend or remove it.") from error

    def rgb(self) -> Image.Image:
        """As a viewer shows it: upright, and on white."""
        with self.opened() as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # 16 bits, which a plain conversion would clip
                image = image.point(lambda value: value / 257)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")


def picture_of(image: Image.Image, where: str = "an image in memory") -> Picture:
    (image.convert("RGB") if image.mode == "CMYK" else image).save(file := io.BytesIO(), "PNG", compress_level=1)
    return Picture.of(file.getvalue(), where)


class Named(int):
    """A label from a data set that lists its classes."""

    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, number: int, names: tuple[str, ...]) -> "Named":
        label = cls(number)
        label.names = names
        return label


@dataclass(frozen=True)
class Scene:
    """Scenes of the same images are equal, so that no image is both held out and learnt from."""

    images: tuple[Picture, ...]
    label: int | str | None = field(default=None, compare=False)
    captions: tuple[str, ...] = field(default=(), compare=False)
    questions: tuple[Question, ...] = field(default=(), compare=False)  # of two images: statements, and their truth
    mask: Picture | None = field(default=None, compare=False)
    chats: tuple[Chat, ...] = field(default=(), compare=False)
    key: str = ""  # tells those without an image apart: a chat, or a caption that awaits its picture

    def __len__(self) -> int:
        """Roughly the bytes that it holds."""
        held = (picture.content for picture in (*self.images, self.mask) if picture)
        return len(self.key) + sum(len(content) if isinstance(content, bytes) else _FILE_WEIGHT for content in held)


def merged(scenes: Iterable[Scene]) -> list[Scene]:
    """One for each image, with the captions and questions of all its rows."""
    found: dict[Scene, Scene] = {}
    for scene in scenes:
        if (earlier := found.setdefault(scene, scene)) is not scene and scene.images:
            captions, questions = earlier.captions + scene.captions, earlier.questions + scene.questions
            found[scene] = replace(earlier, captions=captions, questions=questions, chats=earlier.chats + scene.chats)
    return list(found.values())


def to_scene(
    row: Any, column: str | None, where: str, find: Find, talks: bool = False, draws: bool = False
) -> Scene | None:
    """None for a row with nothing in it. For a model that `talks`, a row may have a chat, and may lack an image."""
    cells = {str(name).strip().lower(): value for name, value in row.items()} if isinstance(row, Mapping) else {}
    if cells and all(value in (None, "") for value in cells.values()):
        return None
    chats = _chats(cells, where) if talks else ()
    if draws and "prompt" in cells and not cells.keys() & {*_CAPTIONS, *_ANSWERS}:  # from which its image was drawn
        cells["caption"] = cells.pop("prompt")
    if talks and not any(map(cells.get, image_columns(cells, column))):
        if shown := [part.get("image") or part.get("path") or part.get("url") for part in _image_parts(cells)]:
            cells, column = cells | {"images": shown}, "images"
        elif scene := _imageless(cells, chats, column, where):
            return scene
    images = tuple(_picture(value, where, find) for value in _image_cells(cells, column, where))
    masks = (cells[name] for name in _MASKS if name in cells and _is_image(cells[name]))
    mask = next((_picture(value, where, find) for value in masks), None)
    label = _label(next((cells[name] for name in _LABELS if name in cells and not _is_image(cells[name])), None))
    captions = _captions(cells, where)
    if len(images) == 2:
        truth = () if label is None else (str(label.names[label] if isinstance(label, Named) else label),)
        return Scene(images, questions=tuple((text, truth) for text in captions) or _questions(cells, where))
    return Scene(images, label, captions, _questions(cells, where), mask, chats)


def to_draw(prompt: str, number: int = 0) -> Scene:
    return Scene((), captions=(prompt,), key=f"{number} {prompt}")


def _imageless(cells: Mapping[str, Any], chats: tuple[Chat, ...], column: str | None, where: str) -> Scene | None:
    """Not for a row that has an image under an unknown name, or speaks of one."""
    listed = (each for cell in cells.values() for each in (cell if isinstance(cell, list) else [cell]))
    questions = _questions(cells, where)
    named = any(cells.get(name) is not None for name in ("image_id", "imageid")) or "<image>" in repr(
        (chats, questions)
    )
    if named or (column and not image_columns(cells, column)) or any(map(_is_image, listed)):
        return None
    if chats or questions:
        return Scene((), questions=questions, chats=chats, key=repr((chats, questions)))
    return next(map(to_draw, _captions(cells, where)), None)


def _image_parts(cells: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    contents = (m.get("content") for name in CHATS for m in cells.get(name) or () if isinstance(m, Mapping))
    parts = (part for content in contents if isinstance(content, list) for part in content if isinstance(part, Mapping))
    return [part for part in parts if str(part.get("type")).startswith("image")]


def _captions(cells: Mapping[str, Any], where: str) -> tuple[str, ...]:
    return _texts(next((cells[name] for name in _CAPTIONS if name in cells), None), where)


def _chats(cells: Mapping[str, Any], where: str) -> tuple[Chat, ...]:
    """The Cauldron's `texts` are records of a user's and an assistant's turn."""
    if isinstance(pairs := cells.get("texts"), list) and all(isinstance(pair, Mapping) for pair in pairs):
        return tuple(tuple((role, to_text(pair.get(role), where)) for role in ("user", "assistant")) for pair in pairs)
    if not (messages := next((cells[name] for name in CHATS if cells.get(name)), None)):
        return ()
    if not isinstance(messages, list):
        raise ParedownError(f"{where}: a chat must be a list of messages, not a {type(messages).__name__}.")
    if "user" not in dict(chat := to_chat(messages, where, pictured=True)):
        raise ParedownError(f"{where}: the chat has no turn of the user. Mend or remove it.")
    start = [role for role, _ in chat].index("user")
    return (tuple(turn for number, turn in enumerate(chat) if number >= start or turn[0] != "assistant"),)  # a greeting


def image_columns(row: Mapping[Any, Any], column: str | None) -> Sequence[str]:
    """In lower case. Empty if it has none."""
    present = {str(name).strip().lower() for name in row}
    choices = [(column.strip().lower(),)] if column else [*_PAIRS, *((name,) for name in (*_IMAGES, "identifier"))]
    return next((names for names in choices if present >= set(names)), ())


def _image_cells(cells: Mapping[str, Any], column: str | None, where: str) -> list[Any]:
    if (names := image_columns(cells, column)) == ("identifier",):  # NLVR2's: split-set-pair-sentence
        return [f"{str(cells['identifier']).rpartition('-')[0]}-img{side}.png" for side in (0, 1)]
    if names:
        values = cells[names[0]] if isinstance(cells[names[0]], list) else [cells[name] for name in names]
        if not 1 <= len(values) <= 2:
            raise ParedownError(f"{where} has {len(values)} images. A row has one, or two for a statement about both.")
        return values
    columns = ", ".join(repr(name)[:40] for name in list(cells)[:20]) or "none"
    raise ParedownError(
        f"{where} has no column {column or 'image'!r}, and this model reads images. Its columns are: {columns}. "
        "Name the one with images or their paths with --column."
    )


def _is_image(value: Any) -> bool:
    if isinstance(value, str):
        return Path(value.strip()).suffix.lower() in Image.registered_extensions()
    return isinstance(value, bytes | Path | Image.Image) or (isinstance(value, Mapping) and "bytes" in value)


def _picture(value: Any, where: str, find: Find) -> Picture:
    if isinstance(value, Mapping):  # as `datasets` stores one
        value = value.get("bytes") or value.get("path")
    if isinstance(value, Image.Image):  # and as it streams one
        return picture_of(value, where)
    if isinstance(value, str) and value.strip():
        value = find(value.strip(), where)
    if not isinstance(value, bytes | Path):
        raise ParedownError(f"{where}: expected an image or its path, but found {value!r:.40}. Mend or remove the row.")
    return Picture.of(value, where)


def _label(value: Any) -> int | str | None:
    if isinstance(value, Named | bool):
        return value if value >= 0 else None
    if not isinstance(value, int | float | str):  # several, or none: no class that a model here could predict
        return None
    text = str(value).strip().removesuffix(".0")  # as pandas saves a 1
    return None if text in ("", "-1", "nan") else int(text) if text.isdecimal() else text


def _texts(value: Any, where: str) -> tuple[str, ...]:
    """One text or several. In VQA's and Karpathy's files, each is a record."""
    values = value if isinstance(value, list | tuple) else [value]
    values = [v.get("answer", v.get("raw", v)) if isinstance(v, Mapping) else v for v in values if v is not None]
    if wrong := [each for each in values if not isinstance(each, str | int | float)]:
        raise ParedownError(f"{where}: expected text, but found a {type(wrong[0]).__name__}.")
    return tuple(filter(None, (str(each).encode(errors="replace").decode().strip() for each in values)))


def _questions(cells: Mapping[str, Any], where: str) -> tuple[Question, ...]:
    asked, given = (next((cells[name] for name in names if name in cells), None) for names in (_QUESTIONS, _ANSWERS))
    questions: Sequence[Any] = asked if isinstance(asked, list) else [asked]
    answers = [given] if not isinstance(asked, list) else given or [None] * len(asked)
    if not isinstance(answers, list) or len(answers) != len(questions):
        raise ParedownError(f"{where} has {len(questions)} questions, but not as many answers. Give one for each.")
    pairs, more = (
        zip(questions, answers, strict=True),
        "instruction" in cells and (cells.get("input") or cells.get("context")),
    )
    return tuple(
        ("\n\n".join((text, *_texts(more or None, where))), _texts(answer, where))
        for question, answer in pairs
        for text in _texts(question, where)
    )
