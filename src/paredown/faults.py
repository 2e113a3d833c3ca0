"""A full disk and a lack of memory, which each library reports in its own way."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from paredown.errors import ParedownError

_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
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
    cause = error.__cause__ if isinstance(error, ParedownError) else error  # ours may blame a file for it
    text = str(cause)
    if isinstance(cause, MemoryError) or re.search(_NO_MEMORY, text):
        device = "The GPU" if re.search("CUDA|MPS|HIP", text) else "This machine"
        return ParedownError(
            f"{device} ran out of memory. Close other programs, or plan for less with --max-memory or --seq-len."
        )
    for code, reason in ((code, os.strerror(code)) for code in _FULL if not isinstance(error, ParedownError)):
        if code == getattr(error, "errno", None) or reason in text:
            return OSError(code, f"The disk is full ({reason}). Free some space, or write to another disk.")
    return None
