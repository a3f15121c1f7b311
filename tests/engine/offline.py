"""`vllm.LLM` in another process, driven from a test."""

import contextlib
import socket
from multiprocessing import Pipe
from pathlib import Path

from launching import TIMEOUT_SECONDS, announcements, end, engine_options, launch, tail
from parity import NEW_TOKENS, TOP_LOGPROBS


class EngineError(Exception):
    """An exception that the engine raised, with its type and message."""

    def __init__(self, message, log):
        super().__init__(message)
        self.log = log  # which has the cause, if another worker raised it


class Launcher:
    """Starts engines of one mode. Importing vLLM takes longer than starting a tiny engine."""

    def __init__(self, mode, folder):
        self.mode = mode
        self.log = folder / "imports.log"
        self.control, theirs = socket.socketpair()
        with theirs:
            self.process = launch(
                [Path(__file__).with_name("engine_process.py"), str(theirs.fileno())],
                mode,
                self.log,
                # With no engine process in between, one call's requests are one batch.
                {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
                pass_fds=[theirs.fileno()],
            )

    @contextlib.contextmanager
    def engine(self, model, label, log, selected, **overrides):
        ours, theirs = Pipe()
        with theirs, log.open("w") as output:
            socket.send_fds(self.control, [b"."], [theirs.fileno(), output.fileno()])
        engine = Engine(ours, f"{label}, {self.mode}, offline", log, self.log)
        try:
            options = engine_options(self.mode, **overrides)
            engine.result = engine.call("start", selected, model=model, **options)
            yield engine
        except Exception:
            print(tail(log))
            raise
        finally:
            with ours, contextlib.suppress(OSError, EngineError):
                engine.call("stop")

    def close(self):
        self.control.close()
        end(self.process)


class Engine:
    def __init__(self, connection, label, log, import_log):
        self.label = label
        self.log = log
        self._import_log = import_log
        self._connection = connection
        self._numbers = {}

    def call(self, command, *args, **kwargs):
        """Runs a method of `engine_process.Commands`."""
        try:
            self._connection.send((command, args, kwargs))
            if not self._connection.poll(TIMEOUT_SECONDS):
                self._connection.close()
                raise TimeoutError(f"no answer to {command}")
            succeeded, value = self._connection.recv()
        except (EOFError, OSError) as error:
            logs = f"{tail(self._import_log)}\n{tail(self.log)}"
            raise ConnectionError(f"the engine is gone:\n{logs}") from error
        if not succeeded:
            raise EngineError(value, self.log.read_text(errors="replace"))
        return value

    def number(self, name):
        return self._numbers.setdefault(name, len(self._numbers) + 1)

    def add(self, name, path, **options):
        return self.call("add_lora", name, self.number(name), str(path), **options)

    def remove(self, name):
        return self.call("on_engine", "remove_lora", self.number(name))

    def pin(self, name):
        return self.call("on_engine", "pin_lora", self.number(name))

    def loaded(self):
        names = {number: name for name, number in self._numbers.items()}
        return {names.get(number, number) for number in self.call("on_engine", "list_loras")}

    def generate(self, cases, prompt_logprobs=TOP_LOGPROBS):
        return self.call(
            "generate",
            [case.prompt for case in cases],
            [c.adapter and (c.adapter, self.number(c.adapter), c.path) for c in cases],
            temperature=0,
            max_tokens=NEW_TOKENS,
            ignore_eos=True,
            logprobs=TOP_LOGPROBS,
            prompt_logprobs=prompt_logprobs,
        )

    def outcomes(self, cases, **options):
        """Each case's tokens, or the reason for which it failed."""
        adapters = [c.adapter and (c.adapter, self.number(c.adapter), c.path) for c in cases]
        return self.call("outcomes", [case.prompt for case in cases], adapters, **options)

    def moe_layer_classes(self):
        return {name for worker in self.call("on_workers", "moe_layer_classes") for name in worker}

    def assert_moelora_serves(self, class_name="FusedMoEWithLoRA"):
        (layer_class,) = self.moe_layer_classes()
        assert layer_class.startswith("moelora_patches.")
        assert layer_class.endswith(f".{class_name}")
        assert announcements(self.log)
