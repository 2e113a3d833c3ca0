"""A chat, from the messages in a cell of data."""

from collections.abc import Mapping
from typing import Any

from paredown.data.columns import cells_of, spelled
from paredown.errors import ParedownError

Chat = tuple[tuple[str, str], ...]  # (role, content)
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def to_chat(messages: list[Any], where: str, pictured: bool = False) -> Chat:
    """`pictured`: a content may be a list of texts and images, of which the texts are read."""
    turns = []
    for message in messages:
        cells = cells_of(message)
        role = cells.get("role", cells.get("from"))
        if not isinstance(role, str) or not {"content", "value"} & cells.keys():
            raise ParedownError(f"{where}: each message needs a 'role' and a 'content' (or a 'from' and a 'value').")
        role, content = spelled(role), cells.get("content", cells.get("value"))
        if pictured and isinstance(content, list):
            content = "".join(to_text(cells_of(p).get("text") if isinstance(p, Mapping) else p, where) for p in content)
        turns.append((_ROLES.get(role, role), to_text(content, where)))
    return tuple(turns)


def to_text(value: Any, where: str) -> str:
    if value is not None and not isinstance(value, str | int | float):
        raise ParedownError(f"{where}: expected text, but found a {type(value).__name__}.")
    text = "" if value is None or value != value else str(value)  # pandas writes NaN for a missing cell
    return text.encode(errors="replace").decode() if text.strip() else ""  # JSON can hold half of an emoji


def first_request(chat: Chat) -> Chat:
    """All before its first answer."""
    return chat[: next((turn for turn, (role, _) in enumerate(chat) if role == "assistant"), len(chat))]
