"""An object in a process of its own, whose methods are called over a pipe."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


class WorkerStoppedError(Exception):
    pass


class Worker:
    """Runs `module`, which calls `serve`."""

    def __init__(self, module: str, log: Path, variables: Mapping[str, str]) -> None:
        self.log = log
        self.pipe, theirs = multiprocessing.Pipe()
        with log.open("wb") as output, theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, str(theirs.fileno())],
                env={**os.environ, **variables},
                pass_fds=[theirs.fileno()],
                stdout=output,
                stderr=subprocess.STDOUT,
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
        self.process.kill()
        self.process.wait()


def serve(target: object) -> None:
    """Until a method raises, which leaves its traceback in the log."""
    with Connection(int(sys.argv[1])) as pipe:
        while True:
            method, arguments = pipe.recv()
            try:
                pipe.send(getattr(target, method)(*arguments))
            except Exception:
                # Before the pipe closes, and with no wait for the threads of a broken engine.
                sys.excepthook(*sys.exc_info())
                sys.stderr.flush()
                os._exit(1)
