"""Text for the terminal."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a file cannot steer the terminal."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def cause(error: BaseException) -> str:
    """The start of a library's message, which may run to pages."""
    first_line = str(error).strip().partition("\n")[0].partition(". ")[0]
    return first_line[:200].rstrip(".: ") or type(error).__name__


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
