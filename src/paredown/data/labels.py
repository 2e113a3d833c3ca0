"""A row's class, in one form however its file spells it."""

from collections.abc import Iterable, Iterator
from typing import Any


class Named(int):
    """A label from a data set that lists its classes."""

    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, number: int, names: tuple[str, ...]) -> "Named":
        label = cls(number)
        label.names = names
        return label


def naming_labels(rows: Iterable[dict[str, Any]], features: Any) -> Iterator[dict[str, Any]]:
    """`datasets` stores a label as a number, and the names of all classes apart."""
    listed = {
        column: tuple(names)
        for column, kind in (features or {}).items()
        if (names := kind.get("names") if isinstance(kind, dict) else getattr(kind, "names", None))
    }
    for row in rows:
        known = {key: names for key, names in listed.items() if row.get(key) in range(len(names))}
        yield row | {key: Named.of(row[key], names) for key, names in known.items()}


def to_label(value: Any) -> int | str | None:
    if isinstance(value, Named | bool):
        return value if value >= 0 else None
    if not isinstance(value, int | float | str):  # several, or none: no class that a model here could predict
        return None
    text = str(value).strip().removesuffix(".0")  # as pandas saves a 1
    return None if text in ("", "-1", "nan") else int(text) if text.isdecimal() and len(text) < 20 else text
