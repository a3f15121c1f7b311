"""SGLang's CPU engine, forked from a server, and its logprobs for one fixed batch."""

import os
import re
import sys
import tempfile
from multiprocessing import Pipe, forkserver, get_context
from pathlib import Path

import from_parameters
import torch
from judging import VOCABULARY, batch
from safetensors.torch import load_file
from tiny_config import MAX_LENGTH

from moelora_plugin.errors import AdapterError
from moelora_plugin.settings import OPT_IN

_TESTS = Path(__file__).parents[1]
_BIAS = 100
_VARIABLES = {OPT_IN: "1", "TEST_LINEAR_ATTENTION": "1", "TEST_TORCH_ATTENTION": "1"}
_OPTIONS = {
    "dtype": "float32",
    "context_length": MAX_LENGTH,
    "attention_backend": "triton",
    "disable_radix_cache": True,
    # Too few for the prompts, so that steps mix prefills, their later chunks, and decoding.
    "chunked_prefill_size": 32,
    "enable_mixed_chunk": True,
}


def preload(device):
    """Starts the fork server, which the processes of all families share."""
    assert device == "cpu", "the sweep of SGLang runs on the CPU"
    folders = [str(_TESTS / name) for name in ("sglang/cpu_host", "sglang", "engine", "sweep")]
    sys.path[:0] = folders  # the first has a module of the same name as the last
    from sglang_engine import options_and_variables

    ours = options_and_variables("", Path(), "interpret")[1] | _VARIABLES
    os.environ.update(ours, PYTHONPATH=os.pathsep.join([*folders, ours["PYTHONPATH"]]))
    forkserver.set_forkserver_preload(["sglang_forks"])
    forkserver.ensure_running()
    forkserver._forkserver.ensure_running = lambda: None  # only its parent may wait for it


def _serve(*arguments):
    import sglang_forks

    sglang_forks.serve(*arguments)


def prepare(recipe, device):
    """Its stand-ins are the same for all families."""


def lora_options(recipe, embeddings=None):
    """On two ranks, so that each layer's shards are judged too."""
    return {"tp_size": 2, "enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]}


def _table(request, facts):
    steps = [*facts["input_token_ids_logprobs"][1:], *facts["output_token_ids_logprobs"]]
    table = torch.tensor([[value for value, *_ in step] for step in steps])
    table[-len(request.forced) :, request.forced[0]] -= _BIAS  # SGLang reports them with the bias
    return table.log_softmax(1)


class FromParameters(from_parameters.FromParameters):
    def __init__(self, recipe, folder):
        super().__init__(recipe, folder)
        recipe.variables["TEST_FROM_PARAMETERS"] = recipe.model_type
        Engine(recipe, "cpu", self.base).stop()  # on one rank, which has each weight whole
        self._weights = load_file(self.base / "model.safetensors")


class Engine:
    def __init__(self, recipe, device, checkpoint, **options):
        import sglang_engine

        options |= recipe.engine
        folder = Path(tempfile.mkdtemp(dir=checkpoint.parent))
        usual, variables = sglang_engine.options_and_variables(
            checkpoint, folder, "interpret", options.get("tp_size", 1)
        )
        (connection, theirs), (lifeline, self._lifeline) = Pipe(), Pipe(duplex=False)
        log = Path(os.readlink("/proc/self/fd/1"))
        arguments = theirs, lifeline, log, variables | recipe.variables
        get_context("forkserver").Process(target=_serve, args=arguments).start()
        theirs.close()
        self._engine = sglang_engine.Engine(connection, log)
        self._engine.call("start", **usual | _OPTIONS | options)
        self._count, self._batch = 0, batch(device)

    def model_class(self):
        return re.search(r"Load weight end.*? type=(\w+)", self._engine.log.read_text())[1]

    def add(self, folder):
        self._count += 1
        name = f"adapter-{self._count}"
        is_loaded, cause = self._engine.call(
            "load_lora_adapter", lora_name=name, lora_path=str(folder)
        )
        if not is_loaded:
            raise AdapterError(cause)
        return name

    def reload(self, checkpoint):
        is_loaded, cause, _ = self._engine.call(
            "update_weights_from_disk", model_path=str(checkpoint)
        )
        assert is_loaded, cause

    def logprobs(self, adapter=None):
        """For each request of the batch, [positions, vocabulary]."""
        answers = self._engine.call(
            "generate",
            input_ids=[one.prompt for one in self._batch],
            lora_path=adapter and [adapter if one.is_adapted else None for one in self._batch],
            sampling_params=[
                {
                    "temperature": 0,
                    "max_new_tokens": len(one.forced),
                    "ignore_eos": True,
                    "logit_bias": {str(one.forced[0]): _BIAS},
                }
                for one in self._batch
            ],
            return_logprob=True,
            logprob_start_len=0,
            token_ids_logprob=list(range(VOCABULARY)),
        )
        assert [one["output_ids"] for one in answers] == [one.forced for one in self._batch]
        return [
            _table(*pair)
            for pair in zip(self._batch, (a["meta_info"] for a in answers), strict=True)
        ]

    def stop(self):
        self._lifeline.close()
