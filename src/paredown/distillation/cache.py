"""A teacher's last hidden states on disk. They give its exact logits, at any temperature and for any divergence."""

import uuid
import zlib
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from paredown.data.samples import Sample, digest
from paredown.hardware import dtype_name
from paredown.shelf import as_bytes

VERSION = 1


class Cache:
    """One file for each sample, named by its tokens, in a folder that is named by the teacher and the precision.

    So no change of data, template or teacher can be served a stale entry, and any processes can share a cache. When
    `room` bytes have been added, nothing more is: replacing entries would gain nothing when all are read in turn.
    """

    def __init__(self, root: Path, teacher: str, dtype: torch.dtype, room: int) -> None:
        self.folder, self.room = root / f"v{VERSION}-{teacher}-{dtype_name(dtype)}", room
        self.full = False

    def __contains__(self, sample: Sample) -> bool:
        return self._file(sample).exists()

    def get(self, sample: Sample) -> Tensor | None:
        """None if it is absent or damaged."""
        with suppress(OSError, SafetensorError, KeyError):
            stored = load(self._file(sample).read_bytes())
            if zlib.crc32(as_bytes(stored["features"])) == stored["checksum"].item():
                return stored["features"]
        return None

    def put(self, sample: Sample, features: Tensor) -> None:
        self.full |= features.nbytes > self.room
        if self.full:
            return
        file, features = self._file(sample), features.cpu().contiguous()
        partial = file.with_suffix(f".{uuid.uuid4().hex}")
        content = save({"features": features, "checksum": torch.tensor(zlib.crc32(as_bytes(features)))})
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            partial.replace(file)
            self.room -= max(len(content), 4096)
        except OSError:  # the disk has filled; training needs no cache
            self.full = True
            with suppress(OSError):
                partial.unlink()

    def _file(self, sample: Sample) -> Path:
        name = digest(sample.given).hex()[:32]
        return self.folder / name[:2] / f"{name[2:]}.safetensors"
