"""An object in a process of its own, whose methods are called over a pipe."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import triton

from moelora_plugin.settings import EXPERT_BITS


class WorkerStoppedError(Exception):
    pass


def engine_variables(kind: str, cache: Path, pool_bytes: float | None) -> dict[str, str]:
    variables = {
        "MOELORA": str(int(kind == "moelora")),
        EXPERT_BITS: "16",
        # Engines that start together would write the same files of vLLM's compile cache.
        "VLLM_CACHE_ROOT": str(cache),
        # Or Inductor would move Triton's cache in there too, and every engine would start cold.
        "TRITON_CACHE_DIR": triton.knobs.cache.dir,
    }
    if pool_bytes:
        variables["MOELORA_POOL_GB"] = str(pool_bytes / 2**30)
    return variables


class Worker:
    """Runs `module`, which calls `serve`. With `has_group`, its children are stopped with it."""

    def __init__(
        self, module: str, log: Path, variables: Mapping[str, str], has_group: bool = False
    ) -> None:
        self.log, self._has_group = log, has_group
        self.pipe, theirs = multiprocessing.Pipe()
        with log.open("wb") as output, theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, str(theirs.fileno())],
                env={**os.environ, **variables},
                pass_fds=[theirs.fileno()],
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0 if has_group else None,
            )

    def ask(self, method: str, *arguments: object) -> None:
        with contextlib.suppress(ConnectionError):  # `answer` reports it, with the log
            self.pipe.send((method, arguments))

    def answer(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            raise WorkerStoppedError(self.log.read_text(errors="replace")[-6000:]) from None

    def call(self, method: str, *arguments: object) -> Any:
        self.ask(method, *arguments)
        return self.answer()

    def stop(self) -> None:
        if self._has_group and self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()


def serve(target: object) -> None:
    """Until a method raises, which leaves its traceback in the log."""
    with Connection(int(sys.argv[1])) as pipe:
        os.register_at_fork(after_in_child=pipe.close)  # or a child would hide that we stopped
        while True:
            method, arguments = pipe.recv()
            try:
                pipe.send(getattr(target, method)(*arguments))
            except Exception:
                # Before the pipe closes, and with no wait for the threads of a broken engine.
                sys.excepthook(*sys.exc_info())
                sys.stderr.flush()
                os._exit(1)
