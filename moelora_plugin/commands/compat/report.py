"""The outcome for each release, and the matrix of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moelora_plugin.terminal import printable, table


class Verdict(NamedTuple):
    summary: str
    faults: list[str]


@dataclass(frozen=True)
class Result:
    version: str
    declared: str  # its standing in compat_matrix.yaml
    patch_module: str
    passed: bool
    summary: str
    faults: list[str]


def as_text(results: Sequence[Result], title: str) -> str:
    rows = [(title, "declared", "patches", "result", "")]
    for one in results:
        patches, result = one.patch_module.rpartition(".")[2], "OK" if one.passed else "FAILED"
        rows.append((one.version, one.declared, patches, result, one.summary))
    lines = table(rows)
    for one in results:
        if one.faults:
            lines += ["", f"{one.version}:", *(f"  {printable(fault)}" for fault in one.faults)]
    return "\n".join(lines)
