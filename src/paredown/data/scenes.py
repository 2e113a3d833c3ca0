"""An image with whatever a row of data says about it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image

from paredown.data.chats import Chat, to_chat, to_text
from paredown.data.columns import (
    ANSWERS,
    CAPTIONS,
    CHATS,
    CLASSES,
    IMAGES,
    MASKS,
    QUESTIONS,
    TWO_IMAGES,
    cells_of,
    first_cell,
    is_blank,
    listing,
    spelled,
)
from paredown.data.json_rows import unpacked
from paredown.data.labels import Named, to_label
from paredown.data.pictures import Picture, picture_of
from paredown.errors import ParedownError

Find = Callable[[str, str], Path]  # a path in a row, and where that row stands -> the file
Question = tuple[str, tuple[str, ...]]  # and its answers, one for each person who gave one

_LISTS = {*CHATS, "images", "captions", "caption", "sentences", "questions", "answers", "texts"}  # may hold several
_FILE_WEIGHT = 10_000  # what a file that stays on disk counts for, in a window of so many bytes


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
    rows: dict[Scene, list[Scene]] = {}
    for scene in scenes:
        rows.setdefault(scene, []).append(scene)
    return [_joined(same) if first.images and len(same) > 1 else first for first, same in rows.items()]


def _joined(rows: Sequence[Scene]) -> Scene:
    said: dict[str, Any] = {
        name: tuple(each for row in rows for each in getattr(row, name)) for name in ("captions", "questions", "chats")
    }
    return replace(rows[0], **said)


def to_scene(
    row: Any, column: str | None, where: str, find: Find, talks: bool = False, draws: bool = False
) -> Scene | None:
    """None for a row with nothing in it. For a model that `talks`, a row may have a chat, and may lack an image."""
    if is_blank(row):
        return None
    cells = {name: unpacked(cell, where) if name in _LISTS else cell for name, cell in cells_of(row).items()}
    chats = _chats(cells, where) if talks else ()
    if draws and "prompt" in cells and not cells.keys() & {*CAPTIONS, *ANSWERS}:  # from which its image was drawn
        cells["caption"] = cells.pop("prompt")
    if talks and not any(map(cells.get, image_columns(cells, column))):
        if shown := [part.get("image") or part.get("path") or part.get("url") for part in _image_parts(cells)]:
            cells, column = cells | {"images": shown}, "images"
        elif scene := _imageless(cells, chats, column, where):
            return scene
    images = tuple(_picture(value, where, find) for value in _image_cells(cells, column, where))
    masks = (cells[name] for name in MASKS if name in cells and _is_image(cells[name]))
    mask = next((_picture(value, where, find) for value in masks), None)
    label = to_label(next((cells[name] for name in CLASSES if name in cells and not _is_image(cells[name])), None))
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
    contents = (cells_of(message).get("content") for name in CHATS for message in cells.get(name) or ())
    parts = (cells_of(part) for content in contents if isinstance(content, list) for part in content)
    return [part for part in parts if spelled(str(part.get("type"))).startswith("image")]


def _captions(cells: Mapping[str, Any], where: str) -> tuple[str, ...]:
    return _texts(first_cell(cells, CAPTIONS), where)


def _chats(cells: Mapping[str, Any], where: str) -> tuple[Chat, ...]:
    """The Cauldron's `texts` are records of a user's and an assistant's turn."""
    if isinstance(pairs := cells.get("texts"), list) and all(isinstance(pair, Mapping) for pair in pairs):
        turns = map(cells_of, pairs)
        return tuple(tuple((role, to_text(turn.get(role), where)) for role in ("user", "assistant")) for turn in turns)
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
    present = set(map(spelled, row))
    choices = [(spelled(column),)] if column else [*TWO_IMAGES, *((name,) for name in (*IMAGES, "identifier"))]
    return next((names for names in choices if present >= set(names)), ())


def _image_cells(cells: Mapping[str, Any], column: str | None, where: str) -> list[Any]:
    if (names := image_columns(cells, column)) == ("identifier",):  # NLVR2's: split-set-pair-sentence
        return [f"{str(cells['identifier']).rpartition('-')[0]}-img{side}.png" for side in (0, 1)]
    if names:
        values = cells[names[0]] if isinstance(cells[names[0]], list) else [cells[name] for name in names]
        if not 1 <= len(values) <= 2:
            raise ParedownError(f"{where} has {len(values)} images. A row has one, or two for a statement about both.")
        return values
    raise ParedownError(
        f"{where} has no column {column or 'image'!r}, and this model reads images. Its columns are: {listing(cells)}. "
        "Name the one with images or their paths with --column."
    )


def _is_image(value: Any) -> bool:
    if isinstance(value, str):
        return Path(value.strip()).suffix.lower() in Image.registered_extensions()
    return isinstance(value, bytes | Path | Image.Image) or (isinstance(value, Mapping) and "bytes" in value)


def _picture(value: Any, where: str, find: Find) -> Picture:
    if isinstance(value, Mapping):  # as `datasets` stores one
        value = value.get("bytes") or value.get("path")
    if isinstance(value, Image.Image):
        return picture_of(value, where)
    if isinstance(value, str) and value.strip():
        value = find(value.strip(), where)
    if not isinstance(value, bytes | Path):
        raise ParedownError(f"{where}: expected an image or its path, but found {value!r:.40}. Mend or remove the row.")
    return Picture.of(value, where)


def _texts(value: Any, where: str) -> tuple[str, ...]:
    """One text or several. In VQA's and Karpathy's files, each is a record."""
    values = value if isinstance(value, list | tuple) else [value]
    values = [v.get("answer", v.get("raw", v)) if isinstance(v, Mapping) else v for v in values if v is not None]
    return tuple(filter(None, (to_text(each, where).strip() for each in values)))


def _questions(cells: Mapping[str, Any], where: str) -> tuple[Question, ...]:
    asked, given = first_cell(cells, QUESTIONS), first_cell(cells, ANSWERS)
    questions: Sequence[Any] = asked if isinstance(asked, list) else [asked]
    answers = [given] if not isinstance(asked, list) else given or [None] * len(asked)
    if not isinstance(answers, list) or len(answers) != len(questions):
        raise ParedownError(f"{where} has {len(questions)} questions, but not as many answers. Give one for each.")
    more = "instruction" in cells and (cells.get("input") or cells.get("context"))
    return tuple(
        ("\n\n".join((text, *_texts(more or None, where))), _texts(answer, where))
        for question, answer in zip(questions, answers, strict=True)
        for text in _texts(question, where)
    )
