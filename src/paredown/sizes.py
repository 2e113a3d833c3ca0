"""Sizes, counts, durations and layer lists, as users type and read them."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from paredown.errors import ParedownError

_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_BYTES = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Size:
    amount: Fraction
    unit: Literal["share", "parameters", "bytes"]

    def parameters(self, total: int, bytes_each: int) -> int:
        """The most parameters that this size allows, for a model of `total`."""
        if self.unit == "bytes":
            return int(self.amount / bytes_each)
        return int(self.amount * (total if self.unit == "share" else 1))


def parse_size(value: str | float) -> Size:
    number, unit = _split(value)
    if unit == "%" and 0 < number <= 100:
        return Size(number / 100, "share")
    if unit == "" and 0 < number <= 1:
        return Size(number, "share")
    if unit in _BYTES and number > 0:
        return Size(number * _BYTES[unit], "bytes")
    if unit in _COUNTS and number * _COUNTS[unit] >= 1000:  # a bare 75 is more likely a percentage than a count
        return Size(number * _COUNTS[unit], "parameters")
    raise ParedownError(
        f"--keep {value} is not a size. Give a share up to 100% (75% or 0.75), parameters (100M, 4.5B) or bytes (8GB)."
    )


def parse_share(value: str | float, flag: str) -> float:
    number, unit = _split(value)
    if unit not in ("", "%") or number > (100 if unit else 1):
        raise ParedownError(f"{flag} {value} is not a share. Give one such as 25% or 0.25.")
    return float(number / 100 if unit else number)


def parse_count(value: str | float, flag: str) -> int:
    number, unit = _split(value)
    if unit not in _COUNTS or number * _COUNTS[unit] < 1:
        raise ParedownError(f"{flag} {value} is not a positive count. Write it as 50000, 50k or 2M.")
    return int(number * _COUNTS[unit])


def parse_lengths(value: str | int) -> list[int]:
    return sorted({parse_count(part, "--needle") for part in _plain(value).split(",")})


def parse_bytes(value: str, flag: str) -> int:
    number, unit = _split(value)
    if unit not in _BYTES or number * _BYTES[unit] < 1:
        raise ParedownError(f"{flag} {value} is not an amount of memory. Write it as 16GB or 500MB.")
    return int(number * _BYTES[unit])


def parse_seconds(value: str | float, flag: str) -> float:
    number, unit = _split(value)
    if unit not in _SECONDS or number <= 0:
        raise ParedownError(f"{flag} {value} is not a duration. Write it as 90s, 10m or 2h.")
    return float(number * _SECONDS[unit])


def parse_layers(text: str, depth: int) -> list[int]:
    """Read "0-4,19-23" as ascending layer numbers below `depth`."""
    layers: set[int] = set()
    for piece in _plain(text).split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", piece)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < depth:
            raise ParedownError(
                f"--keep-layers {text}: {piece.strip()!r} is not a layer or a rising range of layers. "
                f"This model has layers 0-{depth - 1}."
            )
        layers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(layers)


def format_layers(layers: list[int]) -> str:
    starts = [layer for layer in layers if layer - 1 not in layers]
    ends = [layer for layer in layers if layer + 1 not in layers]
    return ",".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True)) or "none"


def format_count(count: float) -> str:
    for suffix, unit, digits in (("B", 1e9, 2), ("M", 1e6, 1), ("k", 1e3, 1)):
        if count >= unit:
            return f"{count / unit:.{digits}f}{suffix}"
    return f"{count:.0f}"


def format_bytes(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def format_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def _plain(value: str | float) -> str:
    """Chinese and Japanese keyboards give full-width digits, commas and percent signs."""
    return unicodedata.normalize("NFKC", str(value)).strip().lower()


def _split(value: str | float) -> tuple[Fraction, str | None]:
    match = re.fullmatch(r"((?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e[+-]?\d{1,2})?)\s*([a-z%]*)", _plain(value))
    return (Fraction(match[1]), match[2]) if match else (Fraction(0), None)
