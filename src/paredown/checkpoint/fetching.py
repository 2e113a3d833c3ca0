"""Downloads a model's files into the hub's cache."""

import errno
import hashlib
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers
from huggingface_hub.utils.tqdm import tqdm

from paredown.checkpoint.shards import listed_files
from paredown.errors import ParedownError, quoted

# A cached copy is good without its licence and card, which transformers never downloads, but not without these.
_VITAL = (
    *("config.json", "tokenizer.json", "chat_template.jinja", "chat_template.json"),
    *(f"{part}_config.json" for part in ("tokenizer", "generation", "preprocessor", "processor")),
)


class NotFetched(ParedownError):
    """The hub did not supply a model."""


class NotFound(NotFetched):
    """There is no model of this name."""


@dataclass(frozen=True)
class Repository:
    """At one commit, so that all its files belong together."""

    name: str
    folder: Path  # its snapshot in the cache
    files: frozenset[str]
    failure: Exception | None = None  # why there is only the cached copy

    @classmethod
    def open(cls, name: str, revision: str | None, patterns: tuple[str, ...]) -> "Repository":
        with _explained(name):
            try:  # snapshot_download would wait for ever behind a firewall that drops its packets
                found = HfApi().model_info(name, revision=revision or "main", timeout=constants.HF_HUB_ETAG_TIMEOUT)
            except Exception as failure:
                with suppress(errors.LocalEntryNotFoundError):
                    folder = _snapshot(name, revision, patterns, local_files_only=True)
                    return cls(name, folder, frozenset(file.name for file in folder.iterdir()), failure)
                raise
            files = frozenset(file.rfilename for file in found.siblings or ())
            return cls(name, _snapshot(name, revision, (*patterns, "README.md")), files)  # which nearly all have

    def fetch(self, patterns: tuple[str, ...]) -> None:
        with _explained(self.name):
            try:
                _snapshot(self.name, self.folder.name, _VITAL if self.failure else patterns, bool(self.failure))
            except errors.LocalEntryNotFoundError as error:
                raise self.failure or error from None

    def fetch_weights(self, entries: tuple[str, ...]) -> None:
        """In one format only."""
        with _explained(self.name):
            for entry in () if listed_files(self.folder, self.name, entries) else entries:
                with suppress(errors.RemoteEntryNotFoundError):
                    self._download([entry])
                    break
            self._download(file.name for file in listed_files(self.folder, self.name, entries) if not file.exists())

    def _download(self, files: Iterable[str]) -> None:
        """huggingface_hub starts a file anew in each process. So its blob is filled here, and it only links that."""
        urls = {file: hf_hub_url(self.name, file, revision=self.folder.name) for file in files}
        if urls and self.failure:
            raise self.failure
        found = {file: get_hf_file_metadata(url) for file, url in urls.items()}
        (blobs := self.folder.parents[1] / "blobs").mkdir(exist_ok=True)
        wanted = {file: blobs / str(each.etag) for file, each in found.items() if _can_resume(each)}
        there = sum(_size(blob) or _size(_partial(blob)) for blob in wanted.values())
        if (needed := sum(each.size or 0 for each in found.values()) - there) > (free := shutil.disk_usage(blobs).free):
            raise OSError(errno.ENOSPC, f"{needed / 1e9:.2f} GB are needed and {free / 1e9:.2f} GB are free")
        for file, url in urls.items():
            if file in wanted:
                self._resume(url, wanted[file], found[file].size or 0, file)
            hf_hub_download(self.name, file, revision=self.folder.name)

    def _resume(self, url: str, blob: Path, size: int, file: str) -> None:
        partial = _partial(blob)
        with FileLock(self.folder.parents[1] / "paredown.lock"):
            if blob.exists() or (self.folder / file).exists():
                return
            with partial.open("ab") as stream:
                if (start := stream.tell()) < size:
                    given: dict[str, Any] = {"headers": build_hf_headers(), "displayed_filename": file}
                    http_get(url, stream, resume_size=start, expected_size=size, **given)
            with partial.open("rb") as stream:
                whole = hashlib.file_digest(stream, "sha256").hexdigest() == blob.name
            if not whole:
                partial.unlink()
                raise ParedownError(f"The {file} of {self.name} arrived damaged, and was removed. Run this again.")
            partial.rename(blob)


def _can_resume(found: Any) -> bool:
    """A large file's ETag is its SHA-256, which proves that the parts fit. Xet is faster, but cannot resume."""
    hashed = re.fullmatch(r"[0-9a-f]{64}", found.etag or "")
    by_http = 0 < (found.size or 0) <= constants.MAX_HTTP_DOWNLOAD_SIZE and not constants.HF_XET_HIGH_PERFORMANCE
    return bool(hashed) and by_http


def _partial(blob: Path) -> Path:
    return blob.with_suffix(".incomplete")


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


class _NoBar(tqdm):
    """The small files need no progress bar."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def _snapshot(name: str, revision: str | None, patterns: tuple[str, ...], local_files_only: bool = False) -> Path:
    given: dict[str, Any] = {"revision": revision, "local_files_only": local_files_only, "tqdm_class": _NoBar}
    return Path(snapshot_download(name, allow_patterns=list(patterns), **given))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ParedownError:
        raise
    except Exception as error:  # the hub's clients share no base class of errors
        raise _explanation(name, error) from error


def _explanation(name: str, error: Exception) -> NotFetched:
    """It quotes no address, since one may hold a password or a signature."""
    hub = f"the hub at {urlsplit(constants.ENDPOINT).hostname}"
    if isinstance(error, errors.GatedRepoError):
        return NotFetched(f"{name} is gated. Accept its terms on its page of the hub, and then run: hf auth login")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return NotFound(
            f"The model {name} is no folder here, and {hub} has none of that name. Check the name; a private model "
            "needs `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return NotFound(f"{name} has no such revision on {hub}.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        shard = error.response.url.path.rpartition("/")[2]
        return NotFetched(f"{name} lacks some of its shards on {hub}, such as {shard}. Ask its authors for the rest.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return NotFetched(
            f"The model {name} is no folder here and not whole in the cache, and HF_HUB_OFFLINE forbids a download. "
            "Unset that, or give the model's folder."
        )
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        fix = "Check the name and HF_TOKEN." if status in (401, 403) else "Try again later, or check HF_ENDPOINT."
        return NotFetched(f"The model {name} is no folder here, and {hub} answered with HTTP {status}. {fix}")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return NotFetched(
            f"The disk of the hub's cache is too full for {name}: {error.strerror}. Free some space, or set HF_HOME "
            "to a folder on another disk. The download will go on where it stopped."
        )
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
        return NotFetched(f"The hub's cache cannot take {name}: {error.strerror}. Set HF_HOME to a folder of yours.")
    return NotFetched(
        f"The model {name} is no folder here and not whole in the cache, and {hub} cannot be reached "
        f"({quoted(error.__cause__ or error)}). Check the network, or set HF_ENDPOINT to a mirror. A download will "
        "go on where it stopped."
    )
