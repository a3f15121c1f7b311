"""The `moelora` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib.metadata import version

from moelora_plugin.errors import AdapterError, AdapterNotFoundError, MoeLoraError
from moelora_plugin.terminal import printable


def _parser() -> argparse.ArgumentParser:
    # Command modules import torch only once they run, so that --help answers at once.
    from moelora_plugin.commands.bench import command as bench
    from moelora_plugin.commands.compat import command as compat
    from moelora_plugin.commands.convert import command as convert
    from moelora_plugin.commands.demo import command as demo
    from moelora_plugin.commands.doctor import command as doctor
    from moelora_plugin.commands.inspect import command as inspect
    from moelora_plugin.commands.tune import command as tune
    from moelora_plugin.commands.verify import command as verify

    parser = argparse.ArgumentParser(
        prog="moelora",
        description="LoRA on Mixture-of-Experts models at nearly base speed.",
        epilog="example: moelora demo",
    )
    parser.add_argument("--version", action="version", version=f"moelora {version('moelora')}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (demo, doctor, inspect, verify, convert, tune, bench, compat):
        command.add_parser(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 on success, 1 when a check fails, 2 on a mistake in the call or set-up."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return arguments.run(arguments)
    except MoeLoraError as error:
        print(printable(f"moelora: {error}"), file=sys.stderr)
        is_refusal = isinstance(error, AdapterError) and not isinstance(error, AdapterNotFoundError)
        return 1 if is_refusal else 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
