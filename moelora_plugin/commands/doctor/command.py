"""The `doctor` subcommand: its arguments and its output."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from moelora_plugin.commands import arguments as shared
from moelora_plugin.commands.packages import installed_host
from moelora_plugin.terminal import table


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check this installation, and say how to repair it",
        description="Checks the variables, the host, the patch targets, the GPU and the "
        "tuned configs. Run it with the variables that you serve with. Exits with 1 on a fault, "
        "and with 0 on warnings alone.",
        epilog="example: moelora doctor --json",
    )
    shared.add_host(parser)
    shared.add_json(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from moelora_plugin.commands.doctor.steps import examine

    findings = examine(arguments.host or installed_host())
    faults = sum(one.status == "fault" for one in findings)
    if arguments.json:
        print(json.dumps({"ok": not faults, "findings": list(map(asdict, findings))}, indent=2))
    else:
        print(*table([(one.status, one.check, one.message) for one in findings]), sep="\n")
        print(f"\nFAILED: {faults} to repair." if faults else "\nOK: no fault found.")
    return 1 if faults else 0
