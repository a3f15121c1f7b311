"""The `doctor` subcommand: its arguments and its output."""

import argparse
import json
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

from moelora_plugin.settings import HOSTS
from moelora_plugin.tools import arguments as shared
from moelora_plugin.tools.terminal import table


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check this installation, and say how to repair it",
        description="Checks the variables, the host, the patches and their seams, the GPU and the "
        "tuned configs. Run it with the variables that you serve with. Exits with 1 on a fault, "
        "and with 0 on warnings alone.",
        epilog="example: moelora doctor --json",
    )
    parser.add_argument(
        "--host", choices=HOSTS, help="default: vllm, or sglang if only that is installed"
    )
    shared.add_json(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from moelora_plugin.tools.doctor.steps import examine

    only_sglang = find_spec("sglang") and not find_spec("vllm")
    findings = examine(arguments.host or ("sglang" if only_sglang else "vllm"))
    faults = sum(one.status == "fault" for one in findings)
    if arguments.json:
        print(json.dumps({"ok": not faults, "findings": list(map(asdict, findings))}, indent=2))
    else:
        print(*table([(one.status, one.check, one.message) for one in findings]), sep="\n")
        print(f"\nFAILED: {faults} to repair." if faults else "\nOK: no fault found.")
    return 1 if faults else 0
