"""The `demo` subcommand: its arguments and its output."""

import argparse
import json

from moelora_plugin.commands.arguments import add_host
from moelora_plugin.commands.packages import installed_host, require


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "demo",
        help="train two toy adapters and serve them through vLLM or SGLang",
        description="Makes a tiny MoE model, trains two PEFT adapters on its experts, and serves "
        "the base and both in one batch through vLLM or SGLang: on the GPU if there is one, else "
        "on the CPU. Downloads nothing. Exits with 1 if the answers are too far from PEFT's.",
        epilog="example: moelora demo --json",
    )
    add_host(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    host = arguments.host or installed_host()
    require("The demo", host, "peft")
    from moelora_plugin.commands.demo.steps import run_demo

    report = run_demo(host)
    print(json.dumps(report.as_json(), indent=2) if arguments.json else report.as_text())
    return 0 if report.passed else 1
