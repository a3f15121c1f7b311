"""The matrix and the sweep's result as Markdown, as the docs hold them."""

from collections.abc import Sequence

from moelora_plugin.compat import matrix, sweep_result
from moelora_plugin.compat.matrix import Row
from moelora_plugin.compat.sweep_result import TOGETHER, Family, Run
from moelora_plugin.settings import HOSTS

_UNTESTED = "untested"
_GROUPS = {
    ("gpu", "whole"): "On an H200 and the CPU",
    ("cpu", "whole"): "On the CPU",
    ("cpu", "stand-ins"): "On the CPU, with stand-ins for GPU kernels",
    ("cpu", "each layer"): "On the CPU, each layer alone",
    ("cpu", "not run"): "Not run",
}


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |" for row in (head, *rows))
    return "\n".join([first, "|---" * len(head) + "|", *rest])


def _tested_table(title: str, rows: list[Row]) -> str:
    cells = [
        (row.name, ", ".join(row.cpu) or _UNTESTED, ", ".join(row.gpu) or _UNTESTED, row.note)
        for row in rows
    ]
    return _table((title, "CPU", "GPU", "Notes"), cells)


def _group(family: Family) -> str:
    if not all(run.passed for run in family.runs.values()):
        return "**Failed**"
    ran = {(device, run.method) for device, run in family.runs.items()}
    return next(title for how, title in _GROUPS.items() if how in ran)


def _swept_table(host: str) -> str:
    families = sweep_result.load(host).values()
    releases = sorted({run.release for family in families for run in family.runs.values()})
    rows = [
        (title, ", ".join(names))
        for title in ("**Failed**", *_GROUPS.values())
        if (names := [one.name for one in families if _group(one) == title])
    ]
    return _table((f"How it ran on {HOSTS[host]} {', '.join(releases)}", "Families"), rows)


def _run_cells(run: Run, causes: list[str]) -> list[str]:
    right = [run.targets[name] for name in run.named("right")]
    distances = [one.distance for one in right], [one.from_peft for one in right]
    largest = [max((one for one in some if one is not None), default=None) for some in distances]
    others = [
        f"`{name}` ({causes.index(one.cause) + 1 if one.cause else f'**{one.outcome}**'})"
        for name, one in run.targets.items()
        if one.outcome != "right"
    ]
    return [
        str(len(set(run.named("right")) - {TOGETHER})),
        *("" if one is None else f"{one:.1g}" for one in largest),
        ", ".join(others),
        run.error or run.note,
    ]


def families_page(host: str) -> str:
    runs = [
        (family.name, f"{device.upper()}, {run.method}", run)
        for family in sweep_result.load(host).values()
        for device, run in family.runs.items()
    ]
    refused = [run.targets[name] for _, _, run in runs for name in run.named("refused")]
    causes = list(dict.fromkeys(one.cause for one in refused))
    head = ("Family", "Run", "Right", "From merged", "From PEFT", "Refused (cause)", "Notes")
    return "\n\n".join(
        [
            _table(head, [(name, how, *_run_cells(run, causes)) for name, how, run in runs]),
            "\n".join(f"{number}. {cause}" for number, cause in enumerate(causes, 1)),
            "## Other releases",
            "On these, a tiny model with one adapter on several targets came within 0.02 of PEFT.",
            _tested_table("Family", matrix.load(host).families),
        ]
    )


def markdown(host: str) -> str:
    declared, title = matrix.load(host), HOSTS[host]
    versions = [
        (version, devices.cpu or _UNTESTED, devices.gpu or _UNTESTED)
        for row in declared.ranges
        for version, devices in row.tested.items()
    ]
    return "\n\n".join(
        [
            _table((title, "CPU", "GPU"), versions),
            _swept_table(host),
            _tested_table("Layout", declared.layouts),
        ]
    )
