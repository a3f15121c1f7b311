"""Changes to vLLM's Llama 4 that would each make an adapter silently wrong."""

import torch

UNCALLED = "model.layers.0.self_attn.o_proj"
IN_PIECES = "model.layers.1.self_attn.o_proj"
SCALED_IN_THE_LOAD = "model.layers.0.feed_forward.shared_expert.down_proj"
CHANGED_AFTER_THE_LOAD = "model.layers.1.feed_forward.shared_expert.down_proj"


class _Around(torch.nn.Module):
    """Keeps a layer where LoRA wraps it, and calls it in its own way."""

    def __init__(self, owner, call):
        super().__init__()
        self.call = lambda x: call(owner._modules["o_proj"], x)

    def forward(self, x):
        return self.call(x), None


def _by_its_weight(layer, x):
    return x @ getattr(layer, "base_layer", layer).weight.T


def _row_by_row(layer, x):
    return torch.cat([layer(row)[0] for row in x.split(1)])


def break_llama4():
    """The base model computes what it did, apart from two weights of twice the size."""
    from vllm.model_executor.models.llama4 import Llama4ForCausalLM

    from moelora_plugin.adapters.shards.linear_shard import Slice

    # As if moelora took B's rows in the file's order.
    Slice.take = lambda self, b: b[sorted(self.rows)]
    build, load = Llama4ForCausalLM.__init__, Llama4ForCausalLM.load_weights

    def __init__(self, *, vllm_config, prefix=""):
        build(self, vllm_config=vllm_config, prefix=prefix)
        for layer, call in zip(self.model.layers, (_by_its_weight, _row_by_row), strict=True):
            attention = layer.self_attn
            around, forward = _Around(attention, call), attention.forward

            def with_it(*arguments, attention=attention, around=around, forward=forward, **named):
                vars(attention)["o_proj"] = around
                try:
                    return forward(*arguments, **named)
                finally:
                    del vars(attention)["o_proj"]

            attention.forward = with_it

    def load_weights(self, weights):
        loaded = load(self, ((n, 2 * w if SCALED_IN_THE_LOAD in n else w) for n, w in weights))
        weight = self.get_submodule(CHANGED_AFTER_THE_LOAD).weight
        weight.data = 2 * weight.data.contiguous()
        return loaded

    Llama4ForCausalLM.__init__, Llama4ForCausalLM.load_weights = __init__, load_weights
