"""The `moelora bench` command."""

import argparse
import importlib.util
import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from moelora_plugin import atomic, compat, settings
from moelora_plugin.commands.arguments import positive
from moelora_plugin.commands.bench import report
from moelora_plugin.commands.bench.engine import scenarios
from moelora_plugin.commands.bench.presets import BASE_FORMATS, HOST_PRESETS, PEERS, SLOTS
from moelora_plugin.commands.bench.results import Results
from moelora_plugin.errors import SetupError

_RANKS = (1, 8, 16, 32, 64, 128, 256)  # those that vLLM accepts as --max-lora-rank
_CHART_TYPES = (".png", ".svg", ".pdf")
_ONLY_ON_VLLM = ("gpt-oss", "int4", "tuned")  # how those scenarios' names begin

_EXAMPLES = """examples:
  moelora bench --output results.json --chart results.png
  moelora bench layer --preset gpt-oss-20b --rank 16 64 --routing zipf
  moelora bench layer --host sglang --preset qwen3-30b-a3b llada2-mini
  moelora bench engine --scenario attention max-rank-64 fp8 --no-stock max-rank-64
  moelora bench swap --output swap.json
  moelora bench --load results.json
"""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="time base, stock LoRA and moelora side by side on a GPU",
        description="Time base, stock LoRA and moelora side by side, on random weights.\n"
        "Exits with 1 if moelora's results differ from stock's, or a scenario fails.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "level",
        nargs="?",
        choices=("layer", "engine", "all", "swap"),
        default="all",
        help="default: all, which is layer and engine",
    )
    add("--host", choices=HOST_PRESETS, default="vllm", help="default: vllm")
    add("--peer", choices=PEERS, help=f"SGLang's runner to time as stock (default: {PEERS[0]})")
    presets = list(dict.fromkeys(name for own in HOST_PRESETS.values() for name in own))
    add(
        "--preset",
        nargs="+",
        choices=presets,
        metavar="NAME",
        help=f"of {', '.join(presets)} (default: all of the host's); the engine takes the first",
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
    add("--repeats", type=positive, default=3, metavar="N", help="default: 3")

    add = parser.add_argument_group("layer level").add_argument
    add("--routing", nargs="+", choices=("uniform", "zipf"), default=["uniform", "zipf"])
    counts = {"nargs": "+", "type": positive, "metavar": "N"}
    add("--adapters", **counts, default=[SLOTS], help=f"in a batch (default: {SLOTS})")
    add("--tokens", **counts, default=[2**n for n in range(14)], help="default: 1, 2, 4 ... 8192")
    add("--slots", type=positive, metavar="N", help=f"default: {SLOTS}, or the most --adapters")
    add("--max-rank", type=int, choices=_RANKS, metavar="N", help="the rank limit; default: --rank")
    add("--base", choices=BASE_FORMATS, default="bf16", help="the experts' format (default: bf16)")

    add = parser.add_argument_group("engine level").add_argument
    names: dict[str, Any] = {"choices": scenarios.DESCRIPTIONS, "metavar": "NAME"}
    known = "; ".join(f"{name}: {text}" for name, text in scenarios.DESCRIPTIONS.items())
    add("--scenario", nargs="+", **names, default=["experts"], help=f"default: experts. {known}")
    add("--no-stock", nargs="*", **names, help="leave stock out of these scenarios, or of all")
    add("--tuned-folder", type=Path, metavar="FOLDER", help="the tuned scenarios' vLLM configs")
    add("--layers", type=positive, metavar="N", help="default: as many as make 27 GiB of experts")

    about = "Many adapters in little memory. Also reads --preset, --layers and --repeats."
    add = parser.add_argument_group("swap level", about).add_argument
    add("--zipf-layers", type=positive, metavar="N", help="for throughput; default: --layers / 3")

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


def _check_host(arguments: argparse.Namespace) -> None:
    known = HOST_PRESETS[arguments.host]
    if stray := [name for name in arguments.preset or () if name not in known]:
        raise SetupError(
            f"--host {arguments.host} has no preset {stray[0]}. Choose from {', '.join(known)}."
        )
    if arguments.host == "vllm":
        if arguments.peer:
            raise SetupError("--peer names one of SGLang's runners. Add --host sglang.")
    elif stray := [one for one in arguments.scenario if one.startswith(_ONLY_ON_VLLM)]:
        raise SetupError(f"The scenario {stray[0]} is only for vLLM. Leave it out.")
    elif arguments.base != "bf16":
        raise SetupError("The benchmark has no quantised experts on SGLang. Leave out --base.")


def _check_choices(arguments: argparse.Namespace) -> None:
    _check_host(arguments)
    if arguments.slots and arguments.slots < max(arguments.adapters):
        raise SetupError("--slots is below --adapters. Give each adapter a slot.")
    if arguments.max_rank and arguments.max_rank < max(arguments.rank):
        raise SetupError("--max-rank is below --rank. Raise it, or leave it out.")
    layer_only = arguments.slots or arguments.max_rank or arguments.base != "bf16"
    if arguments.level == "swap":
        chooses_engines = arguments.scenario != ["experts"] or arguments.no_stock is not None
        if layer_only or chooses_engines or arguments.rank != [16] or arguments.chart:
            raise SetupError(
                "The swap level sets its own ranks, slots and engines, and has no chart. "
                "It reads --preset, --layers, --zipf-layers and --repeats."
            )
    elif arguments.zipf_layers:
        raise SetupError("--zipf-layers is for the swap level. Run `moelora bench swap`.")
    if layer_only and arguments.level == "engine":
        raise SetupError("--slots, --max-rank and --base are for the layer level. Use --scenario.")
    if stray := set(arguments.no_stock or ()) - set(arguments.scenario):
        raise SetupError(f"--no-stock names {min(stray)}, which is not run. Add it to --scenario.")
    is_tuned = any(name.startswith("tuned") for name in arguments.scenario)
    if is_tuned and not (arguments.tuned_folder and os.path.isdir(arguments.tuned_folder)):
        raise SetupError(
            "Give --tuned-folder the folder of vLLM configs that `moelora tune` names."
        )
    if arguments.tuned_folder and not is_tuned:
        raise SetupError("No scenario reads --tuned-folder. Add tuned-base or tuned-all.")


def _measure(arguments: argparse.Namespace) -> Results:
    host = arguments.host
    first = (
        "1.0" if host == "sglang" else "0.36" if arguments.level in ("engine", "all") else "0.35"
    )
    compat.require_since(host, first, f"`moelora bench {arguments.level}`")
    import torch

    if not torch.cuda.is_available() or settings.cpu_mode() is not settings.CpuMode.OFF:
        raise SetupError(
            "The benchmark needs an NVIDIA GPU, and MOELORA_CPU unset. "
            "Without one, `moelora demo` runs, and `moelora bench --load` shows saved results."
        )
    from moelora_plugin.commands.bench import layer, timing
    from moelora_plugin.commands.bench.engine import comparison

    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is for results
    versions = compat.measured_versions(host)
    results = Results(torch.cuda.get_device_name(), versions)
    presets = arguments.preset or list(HOST_PRESETS[host])
    ranks, repeats = arguments.rank, arguments.repeats
    save = partial(_save, results, arguments.output)
    peer = arguments.peer or PEERS[0] if host == "sglang" else None
    if arguments.level == "swap":
        from moelora_plugin.commands.bench.swap import plan, steps

        planned = plan.standard(presets[0], arguments.layers, arguments.zipf_layers, repeats)
        steps.run(replace(planned, peer=peer), torch.device("cuda"), results, save)
        return results
    if arguments.level != "layer":  # first, while this process holds no GPU memory
        bandwidth = timing.bytes_per_microsecond()
        torch.cuda.empty_cache()
        no_stock = arguments.scenario if arguments.no_stock == [] else arguments.no_stock or []
        pairings = scenarios.pairings(
            arguments.scenario,
            no_stock,
            presets[0],
            arguments.layers,
            ranks[0],
            arguments.tuned_folder,
            peer,
        )
        free_bytes, _ = torch.cuda.mem_get_info()
        comparison.run(pairings, repeats, bandwidth, free_bytes, results, save)
    if arguments.level != "engine":
        grid = arguments.routing, arguments.adapters, arguments.tokens
        rows = layer.run(
            presets,
            ranks,
            *grid,
            repeats,
            slot_count=arguments.slots,
            max_rank=arguments.max_rank,
            base_format=arguments.base,
            peer=peer,
        )
        try:
            # SGLang keeps a workspace for each stream, so its warm-ups and captures share one.
            with torch.cuda.stream(torch.cuda.Stream()) if peer else nullcontext():
                for row in rows:
                    results.layer.append(row)
                    save()
        except torch.OutOfMemoryError as error:
            raise SetupError("The GPU is out of memory. Lower --tokens or --rank.") from error
    return results


def _save(results: Results, path: Path | None) -> None:
    if path:
        atomic.write_text(path, results.to_json())


def run(arguments: argparse.Namespace) -> int:
    _check_destinations(arguments)
    _check_choices(arguments)
    results = Results.load(arguments.load) if arguments.load else _measure(arguments)
    if arguments.chart and results.swap and not (results.layer or results.engine_runs):
        raise SetupError("The swap level has no chart. Leave out --chart.")
    _save(results, arguments.output)
    print(results.to_json() if arguments.json else report.render(results))
    if arguments.chart:
        from moelora_plugin.commands.bench import chart

        chart.save(results, arguments.chart)
    faults = results.faults()
    for fault in faults:
        print(f"moelora: {fault}", file=sys.stderr)
    return 1 if faults else 0
