"""Runs the sweep, and merges each family's result into those in moelora_plugin/compat."""

import argparse
import gc
import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import msgspec
from catalogue import recipes

from moelora_plugin import compat
from moelora_plugin.compat import sweep_result
from moelora_plugin.compat.sweep_result import Family, Run

RESULTS = Path(__file__).parents[2] / "moelora_plugin" / "compat"
_VARIABLES = {
    "MOELORA": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_DEVICE_VARIABLES = {
    # The Triton kernels that a model has of its own then run in the interpreter.
    "cpu": {"MOELORA_CPU": "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
    "gpu": {"MOELORA_CPU": "0", "TRITON_INTERPRET": "0", "VLLM_TRITON_FORCE_FIRST_CONFIG": "1"},
}


def variables(device):
    return _VARIABLES | _DEVICE_VARIABLES[device]


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="keys of families.yaml (default: all)")
    parser.add_argument("--host", choices=sweep_result.FILES, default="vllm")
    parser.add_argument("--device", choices=_DEVICE_VARIABLES, default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="families at a time")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each family")
    parser.add_argument("--out", type=Path, help="folder for each family's result and log")
    parser.add_argument("--resume", action="store_true", help="skip those that passed in --out")
    parser.add_argument("--merge", action="store_true", help="run nothing: only merge --out")
    parser.add_argument("--result", type=Path, help="the file to merge into")
    return parser.parse_args()


def _failed(host, error):
    return Run(compat.installed_version(host), error=error)


def _child(host, recipe, device, path):
    path.with_suffix(".log").unlink(missing_ok=True)
    with path.with_suffix(".log").open("a") as log:  # engines may append too
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    # vLLM collects ten times for each engine, which would take most of a family's time.
    gc.disable()
    gc.collect = lambda *_: 0
    try:
        import one_family

        with tempfile.TemporaryDirectory() as folder:
            run = one_family.run(host, recipe, device, Path(folder))
    except Exception as error:
        traceback.print_exc()
        run = _failed(host, f"{type(error).__name__}: {error}"[:400])
    path.write_bytes(msgspec.json.encode(run))
    sys.stdout.flush()
    os._exit(0)


def _touch_the_gpu():
    import torch

    torch.zeros(1, device="cuda")


def _processes(host, device):
    """Forking spares each family the imports, unless one of them has started CUDA."""
    import one_family  # noqa: F401

    importlib.import_module(f"on_{host}").preload(device)
    forking = multiprocessing.get_context("fork")
    if device == "cpu":
        return forking
    (probe := forking.Process(target=_touch_the_gpu)).start()
    probe.join()
    return multiprocessing.get_context("spawn") if probe.exitcode else forking


def _read(path):
    return msgspec.json.decode(path.read_bytes(), type=Run)


def _describe(run):
    counts = Counter(one.outcome for one in run.targets.values())
    text = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    failed = " ".join(run.named("wrong") + run.named("no effect"))
    return run.error or f"{text}: {failed}".removesuffix(": ") or run.note


def _run(waiting, paths, arguments):
    host, device = arguments.host, arguments.device
    context, running = _processes(host, device), {}
    while waiting or running:
        while waiting and len(running) < arguments.jobs:
            key, recipe = waiting.pop(0)
            paths[key].unlink(missing_ok=True)
            process = context.Process(target=_child, args=(host, recipe, device, paths[key]))
            process.start()
            running[key] = process, time.monotonic()
        wait([process.sentinel for process, _ in running.values()], timeout=1)
        for key, (process, start) in list(running.items()):
            seconds = time.monotonic() - start
            if process.is_alive() and seconds < arguments.timeout:
                continue
            process.kill()
            process.join()
            del running[key]
            if not paths[key].exists():
                run = _failed(host, f"Ended with status {process.exitcode} after {seconds:.0f} s")
                paths[key].write_bytes(msgspec.json.encode(run))
            print(f"{key} ({seconds:.0f} s): {_describe(_read(paths[key]))}", flush=True)


def _on_one_line(match):
    return msgspec.json.format(match[0], indent=0)


def _merge(runs, host, device, path):
    before = sweep_result.decode(path.read_bytes()) if path.exists() else {}
    after = {}
    for key, recipe in recipes("cpu", host).items():
        own = before[key].runs if key in before else {}
        own = own | ({device: runs[key]} if key in runs else {})
        if own:
            names = [recipe.architecture, *recipe.also]
            after[key] = Family(recipe.name, names, dict(sorted(own.items())))
    text = msgspec.json.format(msgspec.json.encode(after).decode(), indent=1)
    # A line for each target.
    path.write_text(re.sub(r'\{\s*"outcome".*?\n *\}', _on_one_line, text, flags=re.DOTALL) + "\n")


def main():
    arguments = _arguments()
    known = recipes(arguments.device, arguments.host)
    if unknown := set(arguments.families) - set(known):
        sys.exit(f"families.yaml has no {arguments.device} entry for {', '.join(sorted(unknown))}.")
    os.environ.update(variables(arguments.device))
    out = arguments.out or Path(tempfile.mkdtemp(prefix="moelora-sweep-"))
    out.mkdir(parents=True, exist_ok=True)
    print(f"Logs are in {out}", flush=True)
    paths = {key: out / f"{key}-{arguments.device}.json" for key in arguments.families or known}
    waiting = [
        (key, known[key])
        for key, path in paths.items()
        if not (arguments.resume and path.exists() and _read(path).passed)
    ]
    if waiting and not arguments.merge:
        _run(waiting, paths, arguments)
    runs = {key: _read(path) for key, path in paths.items() if path.exists()}
    result = arguments.result or RESULTS / sweep_result.FILES[arguments.host]
    _merge(runs, arguments.host, arguments.device, result)
    return not all(run.passed for run in runs.values())


if __name__ == "__main__":
    sys.exit(main())
