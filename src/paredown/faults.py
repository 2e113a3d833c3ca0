"""A full disk and a lack of memory, which each library reports in its own way."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from paredown.errors import ParedownError

_FULL = dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space, or write to")
_FULL[errno.EFBIG] = "Its file system or ulimit allows no file so large, so write to"
_NO_MEMORY = "can't allocate memory|not enough memory|out of memory|bad_alloc|Cannot allocate memory"


@contextmanager
def explained_faults() -> Iterator[None]:
    """A full disk becomes an OSError, and a lack of memory a ParedownError. Notes on kept work go with them."""
    try:
        yield
    except Exception as error:
        if not (explained := _explanation(error)):
            raise
        explained.__notes__ = getattr(error, "__notes__", [])
        raise explained from error


def _explanation(error: Exception) -> Exception | None:
    """Libraries in Rust and C++ give the system's error only as text."""
    guessed = isinstance(error, ParedownError) and "memory" not in str(error)  # ours may blame a file for it
    text = str(cause := error.__cause__ if guessed else error)
    if isinstance(cause, MemoryError) or (not isinstance(cause, ParedownError) and re.search(_NO_MEMORY, text)):
        device = "The GPU" if re.search("CUDA|MPS|HIP", text) else "This machine"
        return ParedownError(
            f"{device} ran out of memory. Close other programs, or use shorter texts. A command that makes a model "
            "can plan for less with --max-memory."
        )
    for code, advice in () if isinstance(error, ParedownError) else _FULL.items():
        if code == getattr(error, "errno", None) or os.strerror(code) in text:
            place = f" at {error.filename}" if isinstance(error, OSError) and error.filename else ""
            return OSError(code, f"The disk is full{place} ({os.strerror(code)}). {advice} another disk.")
    return None
