"""The `tune` subcommand: its arguments and its output."""

import argparse
import json
import math
import shlex
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from moelora_plugin import cpu_entry
from moelora_plugin.commands import arguments as shared
from moelora_plugin.commands.packages import installed_host
from moelora_plugin.terminal import printable, table

if TYPE_CHECKING:
    from moelora_plugin.commands.tune.session import Outcome


def _minutes(text: str) -> float:
    try:
        if 0 < (minutes := float(text)) < math.inf:
            return minutes
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of minutes")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "tune",
        help="search kernel settings for a model on this GPU",
        description="Searches the settings of moelora's kernels and of vLLM's expert GEMMs, on "
        "random weights of the model's shape. Run it again to go on where it stopped. Exits with "
        "1 if a setting gave a wrong result; that one is never chosen.",
        epilog="example: moelora tune Qwen/Qwen3-30B-A3B --max-lora-rank 16 64 --minutes 20",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or hub id; only its config is read")
    counts = {"nargs": "+", "metavar": "N"}
    add(
        "--max-lora-rank",
        **counts,
        type=shared.positive,
        default=[shared.DEFAULT_LORA_RANK],
        help="as you serve it, or --max-expert-lora-rank if you set that (default: 16)",
    )
    add("--tensor-parallel-size", type=shared.positive, default=1, metavar="N", help="default: 1")
    shared.add_dtype(parser)
    add("--quantization", choices=["fp8"], help="as you serve it (default: what the config says)")
    add(
        "--tokens",
        **counts,
        type=shared.positive,
        default=[2**n for n in range(14)],
        help="batch sizes, rounded up to powers of two (default: 1, 2, 4 ... 8192)",
    )
    add("--minutes", type=_minutes, default=10.0, metavar="N", help="to search (default: 10)")
    shared.add_host(parser)
    shared.add_json(parser)
    parser.set_defaults(run=run)


def _as_text(outcome: "Outcome") -> list[str]:
    rows = [
        (
            str(tokens),
            "staged" if entry.staged else "fused",
            f"{entry.microseconds:.1f}",
            f"{entry.rule_microseconds:.1f}",
        )
        for tokens, entry in outcome.entries.items()
    ]
    lines = table([("tokens", "path", "tuned us", "untuned us"), *rows])
    state = "Finished" if outcome.is_finished else "Out of time; run it again to go on"
    lines += [f"{state}. Wrote {outcome.path}"]
    if outcome.host_folder:
        variable = f"VLLM_TUNED_CONFIG_FOLDER={shlex.quote(str(outcome.host_folder))}"
        lines += [f"For vLLM's own GEMMs, serve with {variable}"]
    return lines


def run(arguments: argparse.Namespace) -> int:
    if (arguments.host or installed_host()) == "vllm":
        cpu_entry.vllm_platform()  # Triton's interpreter must be chosen before Triton is imported
    from moelora_plugin.commands.tune.steps import tune_model

    outcomes = tune_model(arguments)
    if arguments.json:
        print(json.dumps([asdict(outcome) for outcome in outcomes], indent=2, default=str))
    else:
        print("\n\n".join("\n".join(map(printable, _as_text(one))) for one in outcomes))
    wrong = [setting for outcome in outcomes for setting in outcome.wrong]
    for setting in wrong:
        print(f"moelora: {setting} gave a wrong result. Please report it.", file=sys.stderr)
    return 1 if wrong else 0
