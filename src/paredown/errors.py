"""The one exception that users are meant to read."""


class ParedownError(ValueError):
    """A problem that the user can fix. Its message names the value, the cause and the fix."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(". ") if lines else type(error).__name__
