"""Finds a model's files: in a folder, or on the hub."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from paredown.checkpoint.weights import ENTRIES, weight_files
from paredown.errors import ParedownError, first_line


def download_weights(repository: str, snapshot: Path) -> None:
    """One format only, and from the revision of the config."""
    for entry in ENTRIES:
        with suppress(EntryNotFoundError):
            hf_hub_download(repository, entry, revision=snapshot.name)
            break
    for file in weight_files(snapshot):
        hf_hub_download(repository, file.name, revision=snapshot.name)


class _NoBar(tqdm):
    """The small files need no progress bar."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def fetch(location: str, patterns: tuple[str, ...]) -> Path:
    path = Path(location).expanduser()
    if location and path.is_dir():
        return path
    if not location or path.exists() or path.is_absolute() or location.startswith("."):
        raise ParedownError(f"The model {location} is not a folder. Give the folder with config.json, or a hub name.")
    try:
        return Path(snapshot_download(location, allow_patterns=list(patterns), tqdm_class=_NoBar))
    except Exception as error:  # the hub's clients share no base class of errors
        raise ParedownError(
            f"The model {location} is no folder here, and the hub did not supply it: {first_line(error)}. "
            "Check the name; a private or gated model needs `hf auth login`."
        ) from error
