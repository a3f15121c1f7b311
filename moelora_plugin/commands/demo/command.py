"""The `demo` subcommand: its arguments and its output."""

import argparse
import json

from moelora_plugin.commands.packages import require


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "demo",
        help="train two toy adapters and serve them through vLLM",
        description="Makes a tiny MoE model, trains two PEFT adapters on its experts, and serves "
        "the base and both in one batch through vLLM: on the GPU if there is one, else on the "
        "CPU. Downloads nothing. Exits with 1 if the answers are too far from PEFT's.",
        epilog="example: moelora demo --json",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    require("The demo", "vllm", "peft")
    from moelora_plugin.commands.demo.steps import run_demo

    report = run_demo()
    print(json.dumps(report.as_json(), indent=2) if arguments.json else report.as_text())
    return 0 if report.passed else 1
