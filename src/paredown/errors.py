"""The one exception that users are meant to read."""

import re
from importlib.util import find_spec
from pathlib import PureWindowsPath

ROOT = r"(?:/|~/|[A-Za-z]:[\\/]+)"  # how an absolute path starts
# The hub's tokens; whatever follows Bearer; and in an address, the user's password and a signed query.
_SECRETS = re.compile(r"\bhf_\w{20,}|(?<=Bearer )[^\s'\"]+|(?<=://)[^/\s]+(?=@)|(?<=\w\?)\w[\w-]*=\S+")


class ParedownError(ValueError):
    """A problem that the user can fix. Its message names the value, the cause and the fix."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = _SECRETS.sub("...", str(error)[:2000]).strip().splitlines()
    return lines[0][:200].rstrip(". ") if lines else type(error).__name__


def quoted(error: BaseException) -> str:
    """The same with only the last part of each address and path."""
    text = re.sub(r"\w+://\S*/([^\s?]*)\S*", r"\1", str(error)[:2000])
    text = re.sub(rf"""(['"]){ROOT}.*?\1""", lambda path: PureWindowsPath(path[0][1:-1]).name, text)
    text = re.sub(rf"(?<![\w.<]){ROOT}([^/\\:,;\n]+[/\\]+)+", "", text)
    return first_line(ValueError(text) if text.strip() else error)


def shareable(error: BaseException) -> str:
    """For a record, which may be published: also without any value in quotes, which may be from the user's data."""
    return re.sub(r"""(?<![\w'"])b?(['"]).*?(\1(?!\w)|$)""", "...", quoted(error))


def require_packages(purpose: str, *packages: str) -> None:
    """By the names that pip knows."""
    if missing := [package for package in packages if find_spec(package.replace("-", "_")) is None]:
        raise ParedownError(f"{purpose} needs a package that is not installed. Run: pip install {' '.join(missing)}")


def printable(text: str) -> str:
    """Without the control characters by which a file's name or a model's output could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", text)
