"""The `inspect` subcommand: its arguments and its output."""

import argparse
import json
from typing import Any

from moelora_plugin.commands import arguments as shared
from moelora_plugin.errors import SetupError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "inspect",
        help="show what an adapter holds, and whether it will load",
        description="Shows an adapter's layout, ranks, scales, coverage and GPU bytes, and the "
        "flags that it needs. Uses no GPU, engine or base weights. Exits with 1 if the adapter "
        "will not load.",
        epilog="example: moelora inspect ./my-adapter --model Qwen/Qwen3-30B-A3B",
    )
    shared.add_adapter_and_model(parser)
    parser.add_argument(
        "--max-lora-rank",
        type=int,
        choices=shared.LORA_RANKS,
        default=shared.DEFAULT_LORA_RANK,
        metavar="N",
        help="as in vLLM (default: %(default)s)",
    )
    parser.add_argument(
        "--max-expert-lora-rank", type=shared.positive, metavar="N", help="as in vLLM"
    )
    shared.add_dtype(parser)
    shared.add_json(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if (arguments.max_expert_lora_rank or 1) > arguments.max_lora_rank:
        raise SetupError("--max-expert-lora-rank must be at most --max-lora-rank. Raise that too.")
    from moelora_plugin.commands.engine_rules import RankFlags
    from moelora_plugin.commands.inspect.steps import inspect

    ranks = RankFlags(arguments.max_lora_rank, arguments.max_expert_lora_rank)
    report = inspect(arguments.adapter, arguments.model, ranks, arguments.dtype)
    print(json.dumps(report.as_json(), indent=2) if arguments.json else report.as_text())
    return 1 if report.will_load is False else 0
