"""Storage that hangs, for real: an open waits while another process holds a write lease."""

import contextlib
import subprocess
import sys

_HOLDER = """
import fcntl, os, signal, sys
signal.signal(signal.SIGIO, lambda *_: os.write(1, b"asked\\n"))
for path in sys.argv[1:]:
    fcntl.fcntl(os.open(path, os.O_RDWR), fcntl.F_SETLEASE, fcntl.F_WRLCK)
os.write(1, b"held\\n")
sys.stdin.read()
"""


@contextlib.contextmanager
def hanging(*paths):
    """Gives a function that waits until someone hangs. Linux ends the hang after 45 s."""
    command = [sys.executable, "-S", "-c", _HOLDER, *paths]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        yield holder.stdout.readline
