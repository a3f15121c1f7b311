"""Decoding under SGLang's own torch.compile, which it would use only inside CUDA graphs."""

import logging

import torch
from torch._dynamo.utils import counters

logger = logging.getLogger("sglang.test")


def _hide_attention():
    """As an op, like a GPU's kernels. The torch form loops over the requests' lengths."""
    from sglang.srt.layers.radix_attention import RadixAttention

    host_forward, layers, current = RadixAttention.forward, {}, {}

    @torch.library.custom_op("test::attend", mutates_args=[])
    def attend(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, positions: torch.Tensor | None, key: str
    ) -> torch.Tensor:
        named = {} if positions is None else {"positions": positions}
        out = host_forward(layers[key], q.clone(), k.clone(), v, current["batch"], **named)
        return out.reshape(len(q), -1).contiguous()

    @attend.register_fake
    def _(q, k, v, positions, key):
        return q.new_empty((len(q), layers[key].tp_q_head_num * layers[key].v_head_dim))

    def forward(layer, q, k, v, batch, *arguments, **options):
        if torch.compiler.is_compiling():
            return attend(q, k, v, options.get("positions"), layer.key)
        return host_forward(layer, q, k, v, batch, *arguments, **options)

    def name_layers(model):
        for name, layer in model.named_modules():
            if isinstance(layer, RadixAttention):
                layer.key, layers[name] = name, layer

    RadixAttention.forward = forward
    return name_layers, current


def _count_ops():
    """Only compiled code looks a step up by its name."""
    from moelora_patches.sglang.layers import ops

    calls = []

    class Counting(dict):
        def __getitem__(self, name):
            calls.append(name)
            return super().__getitem__(name)

    ops._steps = Counting(ops._steps)
    return calls


def install():
    from sglang.srt.compilation.torch_compile_decoration import patch_model
    from sglang.srt.model_executor import model_runner
    from sglang.srt.runtime_context import get_parallel

    name_layers, current = _hide_attention()
    host_capture, traced = model_runner.ModelRunner.init_cuda_graphs, {}

    def compile_decoding(model):
        eager, calls = model.forward, _count_ops()

        def forward(input_ids, positions, batch, **options):
            if not batch.forward_mode.is_decode():
                return eager(input_ids, positions, batch, **options)
            model.forward, current["batch"], size = eager, batch, len(input_ids)
            calls.clear()
            with patch_model(model, True, size, get_parallel().tp_group) as compiled:
                output = traced.setdefault(size, compiled)(input_ids, positions, batch, **options)
            graphs = counters["stats"]["unique_graphs"]
            logger.info("Compiled step: %d graphs so far, %d of moelora's ops", graphs, len(calls))
            model.forward = forward
            return output

        model.forward = forward

    def init_cuda_graphs(runner, *arguments, **options):
        host_capture(runner, *arguments, **options)
        name_layers(runner.model)
        compile_decoding(runner.model)

    model_runner.ModelRunner.init_cuda_graphs = init_cuda_graphs
