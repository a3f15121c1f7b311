"""The matrix as Markdown, as the README holds it."""

from collections.abc import Sequence

from moelora_plugin.matrix import HostMatrix, Row

_UNTESTED = "untested"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |" for row in (head, *rows))
    return "\n".join([first, "|---" * len(head) + "|", *rest])


def _tested_table(title: str, rows: list[Row]) -> str:
    cells = [
        (row.name, ", ".join(row.cpu) or _UNTESTED, ", ".join(row.gpu) or _UNTESTED, row.note)
        for row in rows
    ]
    return _table((title, "CPU", "GPU", "Notes"), cells)


def markdown(declared: HostMatrix, title: str = "vLLM") -> str:
    versions = [
        (
            f"`{row.versions}`",
            f"`{row.patch_module.rpartition('.')[2]}`",
            ", ".join(row.features),
            version,
            devices.cpu or _UNTESTED,
            devices.gpu or _UNTESTED,
        )
        for row in declared.ranges
        for version, devices in row.tested.items()
    ]
    return "\n\n".join(
        [
            _table((title, "Patches", "Features", "Tested", "CPU", "GPU"), versions),
            _tested_table("Family", declared.families),
            _tested_table("Layout", declared.layouts),
        ]
    )
