"""Text tables."""

from collections.abc import Iterable


def table(rows: Iterable[Iterable[tuple[str, object]]]) -> str:
    """Each cell is (heading, value). With no rows, there is no table."""
    columns = [[cells[0][0], *(str(v) for _, v in cells)] for cells in zip(*rows, strict=True)]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in zip(*columns, strict=True)
    )
