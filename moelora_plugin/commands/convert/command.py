"""The `convert` subcommand: its arguments and its output."""

import argparse
import sys
from pathlib import Path
from typing import Any

from moelora_plugin.commands import arguments as shared
from moelora_plugin.terminal import printable


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "convert",
        help="write an adapter as per-expert or fused PEFT",
        description="Writes an adapter in any layout that moelora reads as one that other tools "
        "read. Uses no GPU, engine or base weights. Exits with 1 if the adapter is refused.",
        epilog="example: moelora convert ./my-adapter ./for-peft --to fused "
        "--model Qwen/Qwen3-30B-A3B",
    )
    shared.add_adapter_and_model(parser)
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--to",
        required=True,
        choices=("per-expert", "fused"),
        help="per-expert is for stock vLLM and transformers 4; fused is for PEFT on transformers 5",
    )
    parser.add_argument(
        "--initial",
        metavar="ADAPTER",
        help="for PiSSA, OLoRA, CorDA, Astra or LoRA-GA: the adapter as saved before training. "
        "The output then fits the unchanged base model, at twice the rank",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from moelora_plugin.commands.convert.steps import convert

    warnings = convert(
        arguments.adapter, arguments.output, arguments.to, arguments.model, arguments.initial
    )
    for sentence in warnings:
        print(printable(f"Warning: {sentence}"), file=sys.stderr)
    print(printable(f"Wrote {arguments.output} as {arguments.to} PEFT."))
    return 0
