"""`sglang serve` on a loopback port, behind the client that drives vLLM's server."""

import contextlib
import json
import socket
import sysconfig
import time
from pathlib import Path

from launching import TIMEOUT_SECONDS, end, launch, tail
from parity import NEW_TOKENS, TOP_LOGPROBS
from server import Server
from sglang_engine import options_and_variables, scored_request, top_logprobs

_ADMIN_KEY = "of-this-test"  # from 1.0, SGLang loads and unloads only with one
_GONE = ("never been loaded", "not loaded", "Failed to implicitly load")


def _request(model, prompt, tokens):
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    adapter = None if model == "base" else model
    return {"input_ids": prompt, "lora_path": adapter, "sampling_params": sampling}


def _answer(answer):
    return answer["output_ids"], top_logprobs(answer["meta_info"])


class SglangServer(Server):
    replaces_in_place = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._headers["Authorization"] = f"Bearer {_ADMIN_KEY}"

    def generate(self, cases):
        status, text = self.request("/generate", **scored_request(cases))
        assert status == 200, text
        return list(map(_answer, json.loads(text)))

    def complete(self, model, prompt):
        scores = {"return_logprob": True, "top_logprobs_num": TOP_LOGPROBS}
        status, text = self.request("/generate", **_request(model, prompt, NEW_TOKENS), **scores)
        return status, _answer(json.loads(text)) if status == 200 else text

    def long_request(self, model, prompt, is_streamed, tokens=100):
        return self.hanging_up("/generate", stream=is_streamed, **_request(model, prompt, tokens))

    def is_gone(self, status, text):
        return status == 400 and any(words in text for words in _GONE)

    def load(self, name, path, **options):
        return self.request("/load_lora_adapter", lora_name=name, lora_path=str(path), **options)

    def replace(self, name, path):
        """In between, a request may bring the old one back."""
        for _ in range(50):
            self.unload(name)
            status, text = self.load(name, path)
            if "already loaded" not in text and "incomplete unload" not in text:
                break
        return status, text

    def unload(self, name):
        return self.request("/unload_lora_adapter", lora_name=name)


@contextlib.contextmanager
def serve(toy, folder, *flags, **variables):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options, ours = options_and_variables(toy.path, folder)
    command = Path(sysconfig.get_path("scripts"), "sglang")
    arguments = [command, "serve", "--port", str(port), "--admin-api-key", _ADMIN_KEY]
    for name, value in options.items():
        arguments += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    arguments += flags  # last, so that they win
    process = launch(arguments, "torch", log := folder / "server.log", ours | variables)
    try:
        server = SglangServer(port, "sglang serve", log, process.pid)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not server.is_healthy():
            assert process.poll() is None and time.monotonic() < deadline, tail(log)
            time.sleep(0.5)
        yield server
    finally:
        end(process)
