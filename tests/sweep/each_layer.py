"""In place of a forward that needs a GPU: one that calls each linear and expert layer once.

It shows a wrong name or layout. It cannot show a layer that the real forward leaves out.
"""

import torch
from stand_ins import give, norm, project, take
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner


def _layers(module):
    """Each with its LoRA wrapper, if it has one."""
    layer = module.base_layer if isinstance(module, BaseLayerWithLoRA) else module
    # vLLM keeps a convolution's weight in a linear layer.
    if isinstance(layer, MoERunner) or (isinstance(layer, LinearBase) and layer.weight.ndim == 2):
        yield module, layer
    else:
        for child in module.children():
            yield from _layers(child)


def _call(module, layer, hidden):
    if isinstance(layer, LinearBase):
        rows = project(hidden, layer.input_size).to(layer.params_dtype)
        is_grouped = hasattr(module, "grouped_forward") and module is not layer
        return module.apply(rows) if is_grouped else module(rows)
    config = layer.moe_config

    def select_experts(hidden_states, router_logits, *_, **__):
        chosen = router_logits.float().sigmoid().topk(config.experts_per_token)
        return chosen.values, chosen.indices.int()

    layer.router.select_experts = select_experts
    layer._maybe_add_zero_expert_output = lambda result: result  # LongCat's router would set it
    logits = project(hidden, config.num_experts) if layer.gate is None else hidden
    takes_hidden = layer.gate is not None or layer.routed_input_transform is not None
    width = hidden.shape[1] if takes_hidden else config.hidden_dim
    return module(hidden_states=project(hidden, width), router_logits=logits)


def _forward(model, input_ids, positions, inputs_embeds=None, **_):
    hidden = norm(model.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds)
    for module, layer in dict(_layers(model)).items():
        outputs = _call(module, layer, hidden)
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        take(*(one for one in outputs if torch.is_tensor(one) and one.ndim > 1))
    return hidden + give(hidden.shape[1])


def install():
    host_load = StandaloneCPUModelRunner.load_model

    def load_model(runner, *args, **options):
        host_load(runner, *args, **options)
        type(runner.model).forward = _forward

    StandaloneCPUModelRunner.load_model = load_model
