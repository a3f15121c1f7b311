"""Tests of real vLLM engines, each in a process of its own."""

import contextlib
import functools

import pytest
import torch
from hosts import workarounds
from offline import Launcher
from parity import Toy


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    """toys(family) gives that family's tiny model."""
    # Threads only slow tensors this small, above all when test workers share the cores.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield functools.cache(lambda family: Toy(family, tmp_path_factory.mktemp(family)))
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def launchers(tmp_path_factory):
    """launchers(mode) gives the launcher of that mode's engines."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def launcher(mode):
            folder = tmp_path_factory.mktemp(mode)
            return stack.enter_context(contextlib.closing(Launcher(mode, folder)))

        yield launcher


@pytest.fixture(scope="session")
def start(launchers, tmp_path_factory):
    """`with start(toy, mode, **options) as engine` runs an offline engine."""

    def start_engine(toy, mode, selected=True, **options):
        log = tmp_path_factory.mktemp("engine") / "engine.log"
        options = workarounds(toy.family) | options
        return launchers(mode).engine(toy.path, toy.family, log, selected, **options)

    return start_engine
