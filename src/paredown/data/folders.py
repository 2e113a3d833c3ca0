"""Which files a path stands for: itself, or those in a folder or a zip archive."""

import zipfile
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath

from paredown.errors import ParedownError, first_line

File = Path | zipfile.Path
Skipped = Counter[str]  # how many were left out, by the words that follow that number in a note

TEXTS = (".txt", ".md")
TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_SYSTEM = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}
_PAPERS = {"readme", "license", "licence", "changelog", "citation", "notice"}
_RECORDS = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "dataset-metadata.json"}


def plain_name(file: File) -> PurePath:
    """In lower case, and without the ending of its compression."""
    name = PurePath(file.name.lower())
    return name.with_suffix("") if name.suffix in _COMPRESSED else name


def ending(file: File) -> str:
    return plain_name(file).suffix


def stored_size(file: File) -> int:
    return file.stat().st_size if isinstance(file, Path) else file.root.getinfo(file.at).compress_size


def is_data_name(path: Path) -> bool:
    return ending(path) in (*TEXTS, *TABLES, ".zip")


def describes_data(file: File) -> bool:
    """As do the files that lie beside the tables of a published data set."""
    name = plain_name(file)
    return name.name in _RECORDS or (name.suffix in TEXTS and name.stem.replace("_", ".").split(".")[0] in _PAPERS)


def visible_files(path: Path, skipped: Skipped) -> list[Path]:
    """The file itself, or all below a folder that a file manager would show."""
    if not path.is_dir():
        return [path]
    entries = sorted(entry for entry in path.rglob("*") if _is_visible(entry.relative_to(path).parts))
    files = [entry for entry in entries if entry.is_file()]
    skipped["links to folders or to nothing were skipped"] += sum(map(Path.is_symlink, set(entries) - set(files)))
    return files


def data_files(path: Path, skipped: Skipped) -> list[File]:
    found = [member for file in visible_files(path, skipped) for member in _members(file)]
    files = with_endings(found, (*TEXTS, *TABLES))
    if not files:
        problem = "is not a known kind of data file" if found == [path] else "holds no data files"
        raise ParedownError(
            f"{path} {problem}. Data files end in {', '.join((*TEXTS, *TABLES))}, and may be compressed: "
            f"{', '.join(_COMPRESSED)}, .zip."
        )
    skipped["files of other kinds were skipped"] += len(found) - len(files)
    rest = [file for file in files if not describes_data(file)]
    if not with_endings(rest, TABLES):  # among running text, a README is more of it
        return files
    skipped["files that describe the data, such as a README, were skipped"] += len(files) - len(rest)
    return rest


def with_endings(files: Iterable[File], endings: Collection[str]) -> list[File]:
    return [file for file in files if ending(file) in endings]


def _members(file: Path) -> list[File]:
    if file.suffix.lower() != ".zip":
        return [file]
    try:
        archive = zipfile.Path(file).root
    except (OSError, zipfile.BadZipFile) as error:
        raise ParedownError(f"{file} cannot be read: {first_line(error)}. Mend or remove it.") from error
    names = sorted(PurePath(entry.filename) for entry in archive.infolist() if not entry.is_dir())
    return [zipfile.Path(archive, name.as_posix()) for name in names if _is_visible(name.parts)]


def _is_visible(parts: Iterable[str]) -> bool:
    return not any(part.startswith((".", "~$")) or part.lower() in _SYSTEM for part in parts)
