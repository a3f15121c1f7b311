"""`vllm serve` on a loopback port, driven from a test."""

import contextlib
import copy
import http.client
import json
import socket
import time
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from launching import (
    FORKED_RANKS,
    TIMEOUT_SECONDS,
    announcements,
    end,
    engine_options,
    launch,
    tail,
)
from parity import NEW_TOKENS, TOP_LOGPROBS
from prometheus_client.parser import text_string_to_metric_families

_VLLM_SERVE = "-m", "vllm.entrypoints.cli.main", "serve"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def serve(toy, mode, adapters, folder, variables=(), program=_VLLM_SERVE, **overrides):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = engine_options(
        mode, host="127.0.0.1", port=port, served_model_name="base", **overrides
    )
    arguments = [*program, toy.path, *_flags(options)]
    if adapters:
        arguments += ["--lora-modules", *(f"{name}={toy.adapter_path(name)}" for name in adapters)]
    log = folder / "server.log"
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", **FORKED_RANKS, **dict(variables)}
    process = launch(arguments, mode, log, variables)
    server = Server(port, f"{toy.family}, {mode}, serve", log, process.pid)
    try:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not server.is_healthy():
            assert process.poll() is None and time.monotonic() < deadline, tail(server.log)
            time.sleep(0.5)
        yield server
    finally:
        end(process)


def _flags(options):
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"


class Server:
    replaces_in_place = True  # or an unloaded name may come back, with its last weights

    def __init__(self, port, label, log, pid):
        self.port = port
        self.pid = pid
        self.label = label
        self.log = log
        self._url = f"http://127.0.0.1:{port}"
        self._headers = {"Content-Type": "application/json"}

    def on_rank(self, rank):
        """A client whose requests all go to one data-parallel rank."""
        client = copy.copy(self)
        client.label = f"{self.label}, rank {rank}"
        client._headers = self._headers | {"X-data-parallel-rank": str(rank)}
        return client

    def request(self, route, **body):
        """(status, text). Posts when there is a body."""
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self._url + route, data, self._headers)
        try:
            with _DIRECT.open(request, timeout=TIMEOUT_SECONDS) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    @contextlib.contextmanager
    def hanging_up(self, route, **body):
        """Posts without awaiting the answer, and closes the connection after the block."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as client:
            client.request("POST", route, json.dumps(body), self._headers)
            yield client

    def long_request(self, model, prompt, is_streamed):
        body = {"model": model, "prompt": prompt, "max_tokens": 100, "ignore_eos": True}
        return self.hanging_up("/v1/completions", stream=is_streamed, **body)

    def is_healthy(self):
        try:
            return self.request("/health")[0] == 200
        except OSError:
            return False

    def models(self):
        return {model["id"] for model in json.loads(self.request("/v1/models")[1])["data"]}

    def load(self, name, path, **options):
        return self.request("/v1/load_lora_adapter", lora_name=name, lora_path=str(path), **options)

    def replace(self, name, path):
        return self.load(name, path, load_inplace=True)

    def unload(self, name):
        return self.request("/v1/unload_lora_adapter", lora_name=name)

    def metrics(self):
        """By name, summed over labels."""
        totals = Counter()
        for family in text_string_to_metric_families(self.request("/metrics")[1]):
            for sample in family.samples:
                totals[sample.name] += sample.value
        return dict(totals)

    def generate(self, cases):
        with ThreadPoolExecutor(len(cases)) as clients:
            return list(clients.map(self._complete, cases))

    def is_gone(self, status, text):
        """Older hosts look the name up twice, and answer 400 if it goes in between."""
        return status == 404 or (status == 400 and "does not exist" in text)

    def complete(self, model, prompt, **options):
        """(status, the tokens and their logprobs, or else the error's text)"""
        status, answers = self.choices(model, prompt, **options)
        return status, answers[0] if status == 200 else answers

    def choices(self, model, prompt, **options):
        """As `complete`, with an answer for each prompt and sample."""
        status, text = self.request(
            "/v1/completions",
            model=model,
            prompt=prompt,
            max_tokens=NEW_TOKENS,
            ignore_eos=True,
            logprobs=TOP_LOGPROBS,
            return_tokens_as_token_ids=True,
            **{"temperature": 0} | options,
        )
        return status, list(map(_answer, json.loads(text)["choices"])) if status == 200 else text

    def _complete(self, case):
        status, answer = self.complete(
            case.adapter or "base", case.prompt, prompt_logprobs=TOP_LOGPROBS
        )
        assert status == 200, f"{answer}\n{tail(self.log)}"
        return answer

    def assert_moelora_serves(self):
        assert len(announcements(self.log)) == 1, tail(self.log)


def _token_id(token):
    return int(token.removeprefix("token_id:"))


def _answer(choice):
    prompt = [
        {int(token): entry["logprob"] for token, entry in step.items()}
        for step in (choice.get("prompt_logprobs") or [])[1:]
    ]
    generated = [
        {_token_id(token): logprob for token, logprob in step.items()}
        for step in choice["logprobs"]["top_logprobs"]
    ]
    return list(map(_token_id, choice["logprobs"]["tokens"])), prompt + generated
