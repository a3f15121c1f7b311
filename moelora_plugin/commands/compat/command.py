"""The `compat` subcommand: its arguments and its output."""

import argparse
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from moelora_plugin.commands import arguments as shared
from moelora_plugin.commands.packages import require
from moelora_plugin.errors import SetupError
from moelora_plugin.settings import HOSTS


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "compat",
        help="test moelora against releases of vLLM or SGLang",
        description="Builds a cached environment for each release, runs the engine tests of "
        "a moelora checkout in it, and prints the matrix. Exits with 1 if a release fails, or "
        "cannot be installed.",
        epilog="example: moelora compat --quick 0.35.0 0.34.0",
    )
    parser.add_argument(
        "hosts",
        nargs="*",
        metavar="VERSION",
        help="a release of the host, or a wheel file (default: every tested release; "
        "with --sweep or --frameworks, the newest)",
    )
    parser.add_argument("--host", choices=HOSTS, default="vllm", help="default: vllm")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--quick",
        action="store_true",
        help="only look for the patch targets in each wheel's source, running none of it",
    )
    mode.add_argument(
        "--tables", action="store_true", help="only print what has been tested, as Markdown"
    )
    mode.add_argument(
        "--families", action="store_true", help="only print the last sweep's result, as Markdown"
    )
    shared.add_json(parser)
    suite = parser.add_argument_group("the engine tests")
    suite.add_argument("-k", dest="selection", metavar="EXPRESSION", help="as in pytest")
    suite.add_argument("--gpu", action="store_true", help="run those for a GPU, not the CPU")
    extent = suite.add_mutually_exclusive_group()
    extent.add_argument("--full-matrix", action="store_true", help="add every family and mode")
    extent.add_argument(
        "--sweep", action="store_true", help="in their place, try each target of every MoE family"
    )
    extent.add_argument(
        "--frameworks", action="store_true", help="in their place, let RL frameworks drive vLLM"
    )
    suite.add_argument(
        "--checkout",
        type=Path,
        metavar="FOLDER",
        help="moelora's source (default: the one that is running, else the current folder)",
    )
    suite.add_argument(
        "--cache-dir",
        type=Path,
        metavar="FOLDER",
        help="for the environments (default: moelora-hosts in the user's cache folder)",
    )
    parser.set_defaults(run=run)


def _check_flags(arguments: argparse.Namespace) -> None:
    for_suite = ("selection", "gpu", "full_matrix", "sweep", "frameworks", "checkout", "cache_dir")
    only_prints = arguments.tables or arguments.families
    if (arguments.quick or only_prints) and any(getattr(arguments, n) for n in for_suite):
        raise SetupError(
            "--families, --quick and --tables run no engine tests: drop the flags for those."
        )
    if arguments.host == "sglang" and arguments.gpu:
        raise SetupError("SGLang's tests all run on the CPU: drop --gpu.")
    if arguments.frameworks and (arguments.host == "sglang" or arguments.gpu):
        raise SetupError("The frameworks are tested on vLLM, on the CPU: drop --host and --gpu.")
    if only_prints and arguments.hosts:
        raise SetupError("--families or --tables shows every version: name none.")


def run(arguments: argparse.Namespace) -> int:
    import msgspec

    from moelora_plugin.commands.compat import report, steps, suite, tables
    from moelora_plugin.commands.compat.releases import Release
    from moelora_plugin.compat import matrix, sweep_result

    _check_flags(arguments)
    declared, title = matrix.load(arguments.host), HOSTS[arguments.host]
    if arguments.tables or arguments.families:
        data = declared if arguments.tables else sweep_result.load(arguments.host)
        page = tables.markdown if arguments.tables else tables.families_page
        as_json = json.dumps(msgspec.to_builtins(data), indent=2)
        print(as_json if arguments.json else page(arguments.host))
        return 0

    # The sweep's recipes follow the newest release's model code.
    only_newest = arguments.sweep or arguments.frameworks
    names = dict.fromkeys(arguments.hosts or declared.tested[-1 if only_newest else 0 :])
    releases = [Release.named(one, arguments.host) for one in names]
    require("moelora compat", "uv")
    if arguments.quick:
        require("moelora compat --quick", "griffe")
        results = steps.check_targets(releases)
    else:
        checkout = suite.find_checkout(arguments.checkout)
        default_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "moelora-hosts")
        cache = (arguments.cache_dir or default_cache).expanduser().absolute()
        options = msgspec.convert(vars(arguments), suite.Options)
        results = steps.run_suites(releases, checkout, cache, options)
    as_json = json.dumps({"results": [asdict(one) for one in results]}, indent=2)
    print(as_json if arguments.json else report.as_text(results, title))
    return 0 if all(one.passed for one in results) else 1
