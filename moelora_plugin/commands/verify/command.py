"""The `verify` subcommand: its arguments and its output."""

import argparse
import json
from pathlib import Path
from typing import Any

from moelora_plugin import compat
from moelora_plugin.commands import arguments as shared
from moelora_plugin.commands.packages import installed_host, require
from moelora_plugin.commands.verify.prompts import DEFAULT_PROMPTS, read_prompts


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "verify",
        help="check that the engine applies an adapter as transformers does",
        description="Scores the same prompts through vLLM or SGLang with moelora (on the GPU if "
        "there is one, else on the CPU) and through transformers. Exits with 1 if they disagree, "
        "or if the adapter moves the output too little to tell.",
        epilog="example: moelora verify ./my-adapter --model ./base --prompts train.jsonl",
    )
    shared.add_adapter_and_model(parser)
    parser.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help='one prompt a line; in a .jsonl file, objects with "text", "messages", or "prompt" '
        'and "completion" (default: a few built-in sentences)',
    )
    shared.add_host(parser)
    shared.add_dtype(parser)
    shared.add_json(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    prompts = read_prompts(arguments.prompts) if arguments.prompts else DEFAULT_PROMPTS
    host = arguments.host or installed_host()
    require("Verifying", host, "transformers", "peft")
    compat.patch_module_for(host, compat.installed_version(host))
    from moelora_plugin.commands.verify.steps import verify

    report = verify(arguments.adapter, arguments.model, prompts, arguments.dtype, host)
    print(json.dumps(report.as_json(), indent=2) if arguments.json else report.as_text())
    return 0 if report.passed else 1
