"""The `moelora bench` command."""

import argparse
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from moelora_plugin import atomic, compat, settings
from moelora_plugin.bench import report
from moelora_plugin.bench.presets import PRESETS, SLOTS
from moelora_plugin.bench.results import Results
from moelora_plugin.errors import SetupError
from moelora_plugin.tools.arguments import positive

_RANKS = (1, 8, 16, 32, 64, 128, 256)  # those that vLLM accepts as --max-lora-rank
_CHART_TYPES = (".png", ".svg", ".pdf")

_EXAMPLES = """examples:
  moelora bench --output results.json --chart results.png
  moelora bench layer --preset gpt-oss-20b --rank 16 64 --routing zipf
  moelora bench --load results.json
"""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="time base, stock LoRA and moelora side by side on a GPU",
        description="Time base, stock LoRA and moelora side by side, on random weights.\n"
        "Exits with 1 if moelora's results differ from stock's.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("level", nargs="?", choices=("layer", "engine", "all"), default="all")
    add(
        "--preset",
        nargs="+",
        choices=PRESETS,
        default=list(PRESETS),
        metavar="NAME",
        help=f"of {', '.join(PRESETS)} (default: all); the engine takes the first",
    )
    add(
        "--rank",
        nargs="+",
        type=int,
        choices=_RANKS,
        default=[16],
        metavar="N",
        help="default: 16; the engine takes the first",
    )
    add("--repeats", type=positive, default=5, metavar="N", help="default: 5")

    add = parser.add_argument_group("layer level").add_argument
    add("--routing", nargs="+", choices=("uniform", "zipf"), default=["uniform", "zipf"])
    counts = {"nargs": "+", "type": positive, "metavar": "N"}
    add("--adapters", **counts, default=[SLOTS], help=f"in a batch (default: {SLOTS})")
    add("--tokens", **counts, default=[2**n for n in range(14)], help="default: 1, 2, 4 ... 8192")
    add = parser.add_argument_group("engine level").add_argument
    add("--layers", type=positive, metavar="N", help="default: as many as make 27 GiB of experts")

    add = parser.add_argument_group("results").add_argument
    add("--json", action="store_true", help="print JSON in place of tables")
    add("--output", type=Path, metavar="FILE", help="also save the JSON")
    add("--chart", type=Path, metavar="FILE", help=f"draw a chart ({', '.join(_CHART_TYPES)})")
    add("--load", type=Path, metavar="FILE", help="show saved results; needs no GPU")
    parser.set_defaults(run=run)


def _is_writable(path: Path) -> bool:
    try:
        # Saving renames a new file over the old, which would destroy a pipe or a device.
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            return False
    except OSError:
        return False
    return path.parent.is_dir() and os.access(path.parent, os.W_OK)


def _check_destinations(arguments: argparse.Namespace) -> None:
    """Before minutes of measuring, not after."""
    for path in filter(None, (arguments.output, arguments.chart)):
        if not _is_writable(path):
            raise SetupError(f"Cannot write {str(path)!r}. Name a file in a writable folder.")
    if arguments.chart and arguments.chart.suffix.lower() not in _CHART_TYPES:
        raise SetupError(f"--chart needs a name that ends in one of {', '.join(_CHART_TYPES)}.")
    if arguments.chart and not importlib.util.find_spec("matplotlib"):
        raise SetupError('--chart needs matplotlib. In the checkout, run: pip install ".[tools]"')


def _measure(arguments: argparse.Namespace) -> Results:
    compat.patch_module_for("vllm", compat.installed_version("vllm"))
    import torch

    if not torch.cuda.is_available() or settings.cpu_mode() is not settings.CpuMode.OFF:
        raise SetupError(
            "The benchmark needs an NVIDIA GPU, and MOELORA_CPU unset. "
            "Without one, `moelora demo` runs, and `moelora bench --load` shows saved results."
        )
    from moelora_plugin.bench import engine, layer, timing

    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is for results
    versions = compat.measured_versions()
    results = Results(torch.cuda.get_device_name(), versions)
    presets, ranks, repeats = arguments.preset, arguments.rank, arguments.repeats
    if arguments.level != "layer":  # first, while this process holds no GPU memory
        bandwidth = timing.bytes_per_microsecond()
        torch.cuda.empty_cache()
        results.engine = engine.run(presets[0], arguments.layers, ranks[0], repeats, bandwidth)
        _save(results, arguments.output)
    if arguments.level != "engine":
        grid = arguments.routing, arguments.adapters, arguments.tokens
        try:
            results.layer = layer.run(presets, ranks, *grid, repeats)
        except torch.OutOfMemoryError as error:
            raise SetupError("The GPU is out of memory. Lower --tokens or --rank.") from error
    return results


def _save(results: Results, path: Path | None) -> None:
    if path:
        atomic.write_text(path, results.to_json())


def run(arguments: argparse.Namespace) -> int:
    _check_destinations(arguments)
    results = Results.load(arguments.load) if arguments.load else _measure(arguments)
    _save(results, arguments.output)
    print(results.to_json() if arguments.json else report.render(results))
    if arguments.chart:
        from moelora_plugin.bench import chart

        chart.save(results, arguments.chart)
    faults = results.faults()
    for fault in faults:
        print(f"moelora: {fault}", file=sys.stderr)
    return 1 if faults else 0
