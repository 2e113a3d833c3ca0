"""Reads what `--data` names for a model of images: a folder of them, a table that holds or names them, or the hub."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from paredown.data.reading import LOCAL_WINDOW, Reading, Rows, file_rows, hub_rows, on_hub, visible_files, windowed
from paredown.data.samples import digest
from paredown.data.scenes import Named, Scene, image_columns, merged, to_scene
from paredown.errors import ParedownError

_PICTURES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm"}
_TABLES = {".parquet", ".jsonl", ".json", ".csv", ".tsv"}
_NOT_ROWS = ("classes.", "dataset_info", "state.json")  # what lies beside the tables of a data set
_SPLITS = {"train", "test", "val", "valid", "validation", "dev"}
_OPEN_TABLES = 8  # which take turns
_CAPTION_TABLE = "captions.txt"  # Flickr8k's, which is CSV
_MASK_FOLDERS = {"annotations", "masks", "labels"}


def read_scenes(
    source: str, column: str | None, images: str | None, held_out: bool = False, **abilities: bool
) -> Reading:
    """`images` is the folder in which the paths in a table start. `abilities` are for `to_scene`."""
    path, notes = Path(source).expanduser(), list[str]()
    if images and not Path(images).expanduser().is_dir():
        raise ParedownError(f"--images {images} is not a folder. Give the one in which the data's paths start.")
    openers: list[tuple[Callable[[], Rows], Path]] = [(partial(hub_rows, source, held_out, notes), Path())]
    if not on_hub(source):
        files = visible_files(path)
        tables = [file for file in files if _is_table(file)]
        pictures = [file for file in files if _ending(file) in _PICTURES]
        if pictures and (stray := [file for file in tables if not _names_images(file, column)]):
            tables = [file for file in tables if file not in stray]
            notes.append(f"{len(stray)} tables that name no images were skipped")
        _check_one_split(path, tables or pictures)
        if not tables and not pictures:
            raise ParedownError(
                f"{source} holds no images, and this model reads them. Give a folder of images, or a file that holds "
                f"them or their paths: {', '.join(sorted(_TABLES))}."
            )
        openers = [(partial(_table_rows, file), file) for file in tables]
        openers = openers or [(partial(_folder_rows, path, pictures), path)]

    def scenes(rows: Callable[[], Rows], file: Path) -> Iterator[Any]:
        find = _Finder(file, images).find
        return (to_scene(row, column, where, find, **abilities) or () for where, row in rows())

    reading = windowed(
        source, [partial(scenes, *opener) for opener in openers], LOCAL_WINDOW, _OPEN_TABLES, notes, held_out, merged
    )
    labels = [scene.label for scene in reading.documents if isinstance(scene, Scene) and isinstance(scene.label, Named)]
    if reading.later and labels and len(set(labels)) < min(len(labels[0].names), len(labels) / 4) / 2:
        raise ParedownError(
            f"The first {len(labels):,} images of {source} show only {len(set(labels))} of its {len(labels[0].names)} "
            "classes, so it seems to be sorted, and it is too large to hold. Shuffle it, or save it as a folder."
        )
    return reading


def is_plain_text(source: str) -> bool:
    return _ending(Path(source)) in (".txt", ".md") and Path(source).name != _CAPTION_TABLE


def _names_images(table: Path, column: str | None) -> bool:
    """A table in a folder of images may be about something else."""
    rows = (row for _, row in _table_rows(table) if isinstance(row, Mapping))
    return any(image_columns(row, column) for row in itertools.islice(rows, 1))


def _check_one_split(root: Path, files: list[Path]) -> None:
    tops = {re.split(r"[-.]", file.relative_to(root).parts[0].lower())[0] for file in files} if root.is_dir() else set()
    if "train" in tops and (others := sorted(tops & _SPLITS - {"train"})):
        raise ParedownError(
            f"{root} holds both train and {others[0]}. Give the one as --data, and the other as --eval-data."
        )


class _Finder:
    """A path starts in --images, else beside its table. A bare name may be anywhere below there."""

    def __init__(self, table: Path, images: str | None) -> None:
        # COCO keeps the images of annotations/captions_val2017.json in val2017.
        coco = table.parent.parent / table.stem.rpartition("_")[2]
        usual = coco if table.parent.name == "annotations" and coco.is_dir() else table.parent
        self.root = Path(images).expanduser() if images else usual

    def find(self, name: str, where: str) -> Path:
        path = self.root / name.replace("\\", "/")
        found = [path] if path.is_file() else self._by_name.get(name, [])
        if len(found) != 1:
            problem = f"is in {len(found)} folders below" if found else "is not in"
            raise ParedownError(
                f"{where}: the image {name[:200]} {problem} {self.root}. Name its folder with --images."
            )
        return found[0]

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        files: dict[str, list[Path]] = {}
        for file in visible_files(self.root):
            files.setdefault(file.name, []).append(file)
        return files


def _ending(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _is_table(file: Path) -> bool:
    return (_ending(file) in _TABLES and not file.name.startswith(_NOT_ROWS)) or file.name == _CAPTION_TABLE


def _table_rows(file: Path) -> Rows:
    for where, row in file_rows(file, ending=".csv" if file.name == _CAPTION_TABLE else None):
        if isinstance(row, Mapping) and all(isinstance(row.get(key), list) for key in ("images", "annotations")):
            yield from _coco_rows(file, row)
        elif isinstance(row, Mapping) and "dataset" in row and isinstance(row.get("images"), list):
            raise ParedownError(f"{file} holds all of Karpathy's splits. Save the images of one as JSON Lines.")
        else:
            yield where, row


def _coco_rows(file: Path, content: Mapping[str, Any]) -> Rows:
    captions: dict[Any, list[str]] = {}
    try:
        for annotation in content["annotations"]:
            captions.setdefault(annotation["image_id"], []).append(annotation["caption"])
        rows = {image["id"]: image["file_name"] for image in content["images"]}
    except (KeyError, TypeError) as error:
        raise ParedownError(f"{file} is not a COCO caption file: it lacks {error}. Give captions_*.json.") from error
    return ((f"{file}, image {key}", {"image": name, "captions": captions.get(key)}) for key, name in rows.items())


def _folder_rows(root: Path, files: list[Path]) -> Rows:
    """An image's folder is its class, and a text file of its name has its captions. Or images/ lies beside masks/."""
    parts = {file: file.relative_to(root).with_suffix("").parts if root.is_dir() else () for file in files}
    paired = {own[0] for own in parts.values() if len(own) > 1} - _MASK_FOLDERS == {"images"}
    masks = {own[1:]: file for file, own in parts.items() if paired and own[0] in _MASK_FOLDERS}
    names = tuple(sorted({own[-2] for own in parts.values() if len(own) > 1}))
    labels = {name: Named.of(number, names) for number, name in enumerate(names) if len(set(names) - _SPLITS) > 1}
    # In no order of their classes, since a large folder is read in parts.
    for file in sorted(set(files) - set(masks.values()), key=lambda file: digest(parts[file])):
        own, text = parts[file], file.with_suffix(".txt")
        row: dict[str, Any] = {"image": file, "captions": _lines(text) if text.is_file() else None}
        row |= {"mask": masks.get(own[1:])} if masks else {"label": labels.get(own[-2]) if len(own) > 1 else None}
        yield str(file), row


def _lines(file: Path) -> list[str]:
    return [line.strip() for _, line in file_rows(file, by_line=True)]


def read_classes(source: str) -> list[tuple[str, ...]]:
    """Each class's name, and any other words by which data may call it, in the order of their numbers."""
    path = Path(source).expanduser()
    if not path.is_file() or _ending(path) not in (".json", ".txt"):
        raise ParedownError(f"--classes {source} is not a .json or .txt file. Give one that lists the classes' names.")
    entries: list[Any] = _lines(path) if _ending(path) == ".txt" else [row for _, row in file_rows(path)]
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
        entry = [*entry.values(), entry["name"]] if "name" in entry else []
    words = reversed(entry) if isinstance(entry, list) else [entry]
    return tuple(dict.fromkeys(word.strip() for word in words if isinstance(word, str) and word.strip()))
