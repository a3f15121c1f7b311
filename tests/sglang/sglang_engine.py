"""`sglang.Engine` in another process: it ends its caller on a crash, and all children at exit."""

import contextlib
import os
import pickle
import socket
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path


class Engine:
    def __init__(self, connection, log):
        self._connection, self.log, self.label = connection, log, "SGLang"

    def call(self, method, **options):
        from launching import TIMEOUT_SECONDS, tail

        try:
            # Plainly: multiprocessing would share a tensor's memory.
            self._connection.send_bytes(pickle.dumps((method, options)))
            assert self._connection.poll(TIMEOUT_SECONDS), tail(self.log)
            answer = self._connection.recv()
        except (EOFError, OSError) as error:
            raise ConnectionError(f"the engine is gone:\n{tail(self.log)}") from error
        if isinstance(answer, RuntimeError):
            raise answer
        return answer

    def generate(self, cases):
        answers = self.call("generate", **scored_request(cases))
        return [(answer["output_ids"], top_logprobs(answer["meta_info"])) for answer in answers]


def scored_request(cases):
    from parity import NEW_TOKENS, TOP_LOGPROBS

    return {
        "input_ids": [case.prompt for case in cases],
        "lora_path": [case.adapter for case in cases],
        "sampling_params": {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True},
        "return_logprob": True,
        "logprob_start_len": 0,
        "top_logprobs_num": TOP_LOGPROBS,
    }


def top_logprobs(facts):
    steps = [*facts["input_top_logprobs"], *facts["output_top_logprobs"]]
    return [{token: value for value, token, _ in step} for step in steps if step]


def options_and_variables(model, folder, mode="torch", ranks=1):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = {
        "model_path": str(model),
        "device": "cpu",
        "dtype": "float16",
        "attention_backend": "torch_native",
        "disable_decode_cuda_graph": True,
        "disable_prefill_cuda_graph": True,
        "skip_tokenizer_init": True,
        "max_total_tokens": 2048,
        "context_length": 192,
        "max_running_requests": 8,
        "log_level": "info",
        "host": "127.0.0.1",
        "nccl_port": port,  # with this and a store in a file, nothing listens beyond loopback
    }
    search_path = [str(Path(__file__).with_name("cpu_host")), os.environ.get("PYTHONPATH")]
    ours = {
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "SGLANG_USE_CPU_ENGINE": "1",
        # Or it wants a NUMA node for each rank.
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join(["0"] * ranks),
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder / 'store'}",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCHDYNAMO_DISABLE": "1",
        "TRITON_INTERPRET": str(int(mode == "interpret")),
    }
    return options, ours


@contextlib.contextmanager
def start(model, folder, mode="torch", variables=(), **overrides):
    from launching import end, launch

    ranks = overrides.get("tp_size", 1) * overrides.get("pp_size", 1)
    options, ours = options_and_variables(model, folder, mode, ranks)
    connection, theirs = Pipe()
    with theirs:
        process = launch(
            *([__file__, str(theirs.fileno())], mode, folder / "engine.log"),
            ours | dict(variables),
            pass_fds=[theirs.fileno()],
        )
    try:
        engine = Engine(connection, folder / "engine.log")
        engine.call("start", **options | overrides)
        yield engine
    finally:
        connection.close()
        end(process)


def obey(connection):
    import sglang

    options = connection.recv()[1]
    if options["device"] == "cuda" and "dllm_algorithm" in options:
        from sglang.srt.dllm.algorithm import get_algorithm_cls

        # Or CUDA graphs bring in FlashInfer, whose heads are larger than the toys'.
        get_algorithm_cls(options["dllm_algorithm"]).supported_attention_backends = ("triton",)
    engine = sglang.Engine(**options)
    connection.send(None)
    with contextlib.suppress(EOFError):
        while True:
            method, options = connection.recv()
            try:
                answer = getattr(engine, method)(**options)
            except Exception as error:
                answer = RuntimeError(repr(error))
            if hasattr(answer, "success"):  # its class is not for the tests' process to import
                answer = answer.success, getattr(answer, "error_message", "")
            connection.send(answer)


if __name__ == "__main__":
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    obey(Connection(descriptor))
