"""A file's bytes and text, however it is compressed and encoded."""

import codecs
import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import charset_normalizer

from paredown.data import limits
from paredown.data.folders import File
from paredown.errors import ParedownError

_CHUNK = 1 << 16  # characters
_SAMPLE = 1 << 20  # bytes
_ENCODINGS = ["utf_8", "utf_16", "gb18030"]
# GB18030 decodes almost any bytes, so these compete with it. They are too like each other to be read on a guess.
_RIVALS = ["cp1252", "cp1251", "big5", "cp932", "euc_jp", "cp949"]
_MOST_CHAOS = 0.2  # charset-normalizer's usual bound
# A sample ends before a space or the like, where a character starts in all three encodings, or else where one does in
# UTF-8 and UTF-16.
_WHOLE = re.compile(rb"(?s)(?:..)+(?=[\0- ][^\xdc-\xdf])|(?:..)*(?=[^\x80-\xbf\xdc-\xdf][^\xdc-\xdf])|")
_ASCII = re.compile(rb"([\t-~]{32})(?:[\t-~]{2})+(?=[\t-~]{32})")  # in pairs, which keeps UTF-16 in step

codecs.register_error("paredown.nul", lambda error: ("\0", error.end))


@contextmanager
def opened(file: File) -> Iterator[IO[bytes]]:
    from fsspec.compression import compr, register_compression
    from fsspec.utils import infer_compression

    if "zstd" not in compr:  # Python has its own from 3.14 on
        register_compression("zstd", _zstd, "zst")
    with file.open("rb") as stored, compr[infer_compression(file.name)](stored, mode="r") as stream:
        yield stream


def chunks(file: File, size: int = _CHUNK) -> Iterator[str]:
    """Of `size` characters. There is no BOM, and every line ends in \\n."""
    encoding, line = _encoding(file), 1
    with opened(file) as stream:
        text = io.TextIOWrapper(stream, encoding, errors="paredown.nul")  # a bad byte is found in its place
        first = text.read(1).removeprefix("\ufeff")
        while chunk := first + text.read(size - len(first)):
            if (bad := chunk.find("\0")) >= 0:
                line += chunk.count("\n", 0, bad)
                raise ParedownError(
                    f"{file}, line {line} has a zero, or a byte that is not {encoding.upper().replace('_', '-')} text. "
                    "The file is damaged, or in an encoding that cannot be told for sure. Save it as UTF-8, "
                    "or mend that line."
                )
            first, line = "", line + chunk.count("\n")
            yield chunk


def lines(file: File) -> Iterator[str]:
    begun: list[str] = []
    done = size = 0
    for chunk in chunks(file):
        *ended, rest = chunk.split("\n")
        if (size := size + len(ended[0] if ended else rest)) > limits.ROW:
            raise limits.too_long(f"{file}, line {done + 1}", limits.ROW)
        if ended:
            ended[0], begun, size, done = "".join((*begun, ended[0])), [], len(rest), done + len(ended)
            yield from [line + "\n" for line in ended]
        begun.append(rest)
    if size:
        yield "".join(begun)


def _encoding(file: File) -> str:
    with opened(file) as stream:
        start = stream.read(_SAMPLE)
    if len(start) == _SAMPLE:
        start = next(_WHOLE.finditer(start))[0]
    start = _ASCII.sub(rb"\1", start)  # only a few places are scored, and plain ASCII tells nothing
    # Without a threshold, whatever decodes is a match. So valid UTF-8 is always one, however odd its text.
    matches = charset_normalizer.from_bytes(
        start, cp_isolation=_ENCODINGS + _RIVALS, threshold=math.inf, preemptive_behaviour=False
    )
    best = next((match for match in matches if match.encoding == "utf_8"), matches.best())
    if best is None or best.encoding in _RIVALS or (best.chaos > _MOST_CHAOS and not best.bom):
        return "utf_8"  # which names the line of the first byte that is not
    return best.encoding


def _zstd(stored: IO[bytes], mode: str) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(stored, "zstd")
