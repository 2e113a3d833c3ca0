"""Reads what `--data` names for a model of images: a folder of them, a table that holds or names them, or the hub."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from paredown.data.columns import cells_of, is_blank
from paredown.data.folders import TABLES, TEXTS, Skipped, describes_data, ending, plain_name, visible_files
from paredown.data.formats import Rows, file_lines, file_rows
from paredown.data.hub import hub_rows, on_hub
from paredown.data.image_paths import Finder, usual_root
from paredown.data.labels import Named
from paredown.data.pictures import ENDINGS
from paredown.data.reading import LOCAL_WINDOW, Reading, counted, windowed
from paredown.data.samples import digest
from paredown.data.scenes import Find, Scene, image_columns, to_scene
from paredown.errors import ParedownError

Opener = tuple[Callable[[Skipped], Rows], Find]

_SPLITS = {"train", "test", "val", "valid", "validation", "dev"}
_OPEN_TABLES = 8  # which take turns
_CAPTION_TABLE = "captions.txt"  # Flickr8k's, which is CSV
_MASK_FOLDERS = {"annotations", "masks", "labels"}


def read_scenes(
    source: str, column: str | None, images: str | None, held_out: bool = False, **abilities: bool
) -> Reading:
    """`images` is the folder in which the paths in a table start. `abilities` are for `to_scene`."""
    notes: list[str] = []
    folder = Path(images).expanduser() if images else None
    if folder and not folder.is_dir():
        raise ParedownError(f"--images {images} is not a folder. Give the one in which the data's paths start.")
    openers: list[Opener]
    unnamed: set[Path] = set()
    if on_hub(source):
        openers = [(lambda _: hub_rows(source, held_out, notes, images=True), Finder(folder, confined=True).find)]
    else:
        openers, unnamed = _local(Path(source).expanduser(), column, folder, unread := Skipped())
        notes += counted(unread)

    def scenes(rows: Callable[[Skipped], Rows], find: Find, skipped: Skipped) -> Iterator[Any]:
        def found(name: str, where: str) -> Path:
            unnamed.discard(file := find(name, where))
            return file

        return (to_scene(row, column, where, found, **abilities) or () for where, row in rows(skipped))

    files = [partial(scenes, *opener) for opener in openers]
    reading = windowed(source, files, LOCAL_WINDOW, _OPEN_TABLES, notes, held_out)
    if unnamed and not reading.later:
        reading.notes.append(f"{reading.name}: {len(unnamed):,} images that no table names were skipped.")
    _check_shuffled(source, reading)
    return reading


def is_plain_text(source: str) -> bool:
    return ending(Path(source)) in TEXTS and not _is_table(Path(source))


def _local(path: Path, column: str | None, folder: Path | None, unread: Skipped) -> tuple[list[Opener], set[Path]]:
    """And the images that lie beside any tables."""
    files = visible_files(path, unread)
    tables = [file for file in files if _is_table(file)]
    pictures = [file for file in files if file.suffix.lower() in ENDINGS]
    others = set(files) - {*tables, *pictures}
    if pictures:
        named = [file for file in tables if _names_images(file, column)]
        unread["tables that name no images were skipped"], tables = len(tables) - len(named), named
    _check_one_split(path, tables or pictures)
    if not tables and not pictures:
        advice = "Unpack it first. " * (ending(path) == ".zip")
        raise ParedownError(
            f"{path} holds no images, and this model reads them. {advice}Give a folder of images, or a file that holds "
            f"them or their paths: {', '.join(TABLES)}."
        )
    captions = {} if tables else _caption_files(pictures, others)
    unread["files of other kinds were skipped"] += len(others - set(captions.values()))
    if not tables:
        return [(partial(_folder_rows, path, pictures, captions), Finder(path).find)], set()
    finder = cache(Finder)  # each may list a large folder
    openers = [(partial(_table_rows, file, column), finder(folder or usual_root(file)).find) for file in tables]
    return [*openers], set(pictures)


def _caption_files(pictures: list[Path], others: set[Path]) -> dict[Path, Path]:
    texts = {file.with_suffix(""): file for file in others if file.suffix.lower() == ".txt"}
    found = {file: texts.get(file.with_suffix("")) or file.with_suffix(".txt") for file in pictures}
    return {file: text for file, text in found.items() if text.is_file()}


def _check_shuffled(source: str, reading: Reading) -> None:
    labels = [scene.label for scene in reading.documents if isinstance(scene, Scene) and isinstance(scene.label, Named)]
    if reading.later and labels and len(set(labels)) < min(len(labels[0].names), len(labels) / 4) / 2:
        raise ParedownError(
            f"The first {len(labels):,} images of {source} show only {len(set(labels))} of its {len(labels[0].names)} "
            "classes, so it seems to be sorted, and it is too large to hold. Shuffle it, or save it as a folder."
        )


def _names_images(table: Path, column: str | None) -> bool:
    """A table in a folder of images may be about something else."""
    rows = (row for _, row in _table_rows(table, column, Skipped()) if isinstance(row, Mapping) and not is_blank(row))
    return any(image_columns(row, column) for row in itertools.islice(rows, 1))


def _check_one_split(root: Path, files: list[Path]) -> None:
    """A data set from the hub has its splits in data/."""
    below = (file.relative_to(root).as_posix().lower().removeprefix("data/") for file in files if root.is_dir())
    tops = {re.split(r"[-./]", name)[0] for name in below}
    if "train" in tops and (others := sorted(tops & _SPLITS - {"train"})):
        raise ParedownError(
            f"{root} holds both train and {others[0]}. Give the one as --data, and the other as --eval-data."
        )


def _is_table(file: Path) -> bool:
    name = plain_name(file).name
    beside = describes_data(file) or name.startswith("classes.")
    return name == _CAPTION_TABLE or (ending(file) in TABLES and not beside)


def _table_rows(file: Path, column: str | None, skipped: Skipped) -> Rows:
    for where, row in file_rows(file, skipped, column, kind=".csv" if ending(file) in TEXTS else None):
        if isinstance(row, Mapping) and all(isinstance(row.get(key), list) for key in ("images", "annotations")):
            yield from _coco_rows(file, row, skipped)
        elif isinstance(row, Mapping) and "dataset" in row and isinstance(row.get("images"), list):
            raise ParedownError(f"{file} holds all of Karpathy's splits. Save the images of one as JSON Lines.")
        else:
            yield where, row


def _coco_rows(file: Path, content: Mapping[str, Any], skipped: Skipped) -> Rows:
    captions: dict[Any, list[str]] = {}
    try:
        for annotation in content["annotations"]:
            captions.setdefault(annotation["image_id"], []).append(annotation["caption"])
        rows = {image["id"]: image["file_name"] for image in content["images"]}
    except (KeyError, TypeError) as error:
        raise ParedownError(f"{file} is not a COCO caption file: it lacks {error}. Give captions_*.json.") from error
    skipped["captions of images that are not listed were skipped"] += sum(
        len(captions[key]) for key in captions.keys() - rows
    )
    return ((f"{file}, image {key}", {"image": name, "captions": captions.get(key)}) for key, name in rows.items())


def _folder_rows(root: Path, files: list[Path], captions: Mapping[Path, Path], skipped: Skipped) -> Rows:
    """An image's folder is its class, and a text file of its name has its captions. Or images/ lies beside masks/."""
    parts = {file: file.relative_to(root).with_suffix("").parts if root.is_dir() else () for file in files}
    paired = {own[0] for own in parts.values() if len(own) > 1} - _MASK_FOLDERS == {"images"}
    masks = {own[1:]: file for file, own in parts.items() if paired and own[0] in _MASK_FOLDERS}
    names = tuple(sorted({own[-2] for own in parts.values() if len(own) > 1}))
    labels = {name: Named.of(number, names) for number, name in enumerate(names) if len(set(names) - _SPLITS) > 1}
    skipped["masks without an image were skipped"] += len(
        masks.keys() - {own[1:] for own in parts.values() if own[:1] == ("images",)}
    )
    # In no order of their classes, since a large folder is read in parts.
    for file in sorted(set(files) - set(masks.values()), key=lambda file: digest(parts[file])):
        own = parts[file]
        row: dict[str, Any] = {"image": file, "captions": file_lines(captions[file]) if file in captions else None}
        row |= {"mask": masks.get(own[1:])} if masks else {"label": labels.get(own[-2]) if len(own) > 1 else None}
        yield str(file), row


def read_classes(source: str) -> list[tuple[str, ...]]:
    """Each class's name, and any other words by which data may call it, in the order of their numbers."""
    path = Path(source).expanduser()
    if not path.is_file() or ending(path) not in (".json", ".txt"):
        raise ParedownError(f"--classes {source} is not a .json or .txt file. Give one that lists the classes' names.")
    entries: list[Any] = file_lines(path) if ending(path) == ".txt" else [row for _, row in file_rows(path, Skipped())]
    if len(entries) == 1 and isinstance(mapping := entries[0], Mapping):
        if set(mapping) == set(map(str, range(len(mapping)))):
            entries = [mapping[str(number)] for number in range(len(mapping))]
        elif not all(key.isdecimal() for key in mapping):
            entries = [[key, name] for key, name in mapping.items()]
    classes = list(map(_class, entries))
    if len(classes) < 2 or not all(classes):
        example = json.dumps(["cat", "dog"])
        raise ParedownError(f"--classes {source} does not list two classes or more, from 0 on. Write it as {example}.")
    return classes


def _class(entry: Any) -> tuple[str, ...]:
    """In a list, such as ImageNet's ["n01440764", "tench"], the name comes last."""
    if isinstance(entry, Mapping):
        entry = [*entry.values(), name] if (name := cells_of(entry).get("name")) else []
    words = reversed(entry) if isinstance(entry, list) else [entry]
    return tuple(dict.fromkeys(word.strip() for word in words if isinstance(word, str) and word.strip()))
