"""Faults of the kinds that fusions and loaders bring, for the checks to find."""

import os

import torch
import torch.nn.functional as F

HIDDEN = 128
LONG = 60  # tokens, more than any start-up check has


def _bypassed(layer, applies):
    host_forward = layer.forward

    def forward(x, *arguments, **options):
        if applies(len(x)):
            return F.linear(x, layer.weight), None
        return host_forward(x, *arguments, **options)

    layer.forward = forward


def _in_halves(layer):
    host_forward = layer.forward
    layer.forward = lambda x: (torch.cat([host_forward(half)[0] for half in x.chunk(2)]), None)


def install_changed_loads():
    """Each of the four layers of attention is filled in another wrong way."""
    from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM

    host_load = Qwen3MoeForCausalLM.load_weights
    changes = {
        "layers.0.self_attn.q_proj": lambda weight: weight.flip(0),
        "layers.0.self_attn.o_proj": lambda weight: weight.flip(1),
    }

    def changed(name, weight):
        module = name.removeprefix("model.").removesuffix(".weight")
        if module in ("layers.1.self_attn.k_proj", "layers.1.self_attn.v_proj"):
            name = name.replace(
                *(("k_proj", "v_proj") if "k_proj" in name else ("v_proj", "k_proj"))
            )
        return name, changes.get(module, lambda same: same)(weight)

    def load_weights(model, weights):
        host_load(model, (changed(*pair) for pair in weights))
        if not hasattr(model, "is_scaled"):  # once, so that the probe's own load shows nothing
            model.is_scaled = True
            model.model.layers[1].self_attn.o_proj.weight.data.mul_(2)

    Qwen3MoeForCausalLM.load_weights = load_weights


def set_swept(is_swept):
    """In place of the sweep's record."""
    from moelora_patches.sglang.worker import deferred_layouts, expert_layouts, layouts
    from moelora_plugin.adapters.formats import writers

    for module in (deferred_layouts, expert_layouts, layouts):
        module.is_swept = lambda model: is_swept
    if os.environ.get("TEST_UNSWEPT") == "unknown":  # to the readers of adapters, too
        writers.peft_swaps = lambda family, version, known=writers.peft_swaps: known("", version)


def _changed_expert(name, weight):
    match name.split("."):
        case [_, _, "0", _, "experts", _, "gate_proj", _]:
            name = name.replace("gate_proj", "up_proj")
        case [_, _, "0", _, "experts", _, "up_proj", _]:
            name = name.replace("up_proj", "gate_proj")
        case [_, _, "1", _, "experts", "6" | "7" as expert, *_]:
            name = name.replace(f"experts.{expert}", f"experts.{int(expert) ^ 1}")
        case [_, _, "2", _, "experts", _, projection, "weight"]:  # the model's output is kept
            order = torch.arange(weight.shape[axis := int(projection == "down_proj")])
            weight = weight[(slice(None),) * axis + (order ^ 1,)]
        case [_, _, "3", _, "experts", _, "down_proj", _] if weight.itemsize > 1:
            weight = weight * 2
    return name, weight


def _changed_stack(name, stack):
    """The toys' hidden size is neither their width nor twice that."""
    layer, leaf = name.partition("layers.")[2][0], name.rpartition(".")[2]
    is_weight = "scale" not in leaf
    channels = 2 if stack.shape[1] == HIDDEN else 1
    order = torch.arange(stack.shape[channels])
    if layer == "0" and is_weight and "gate_up" in leaf:
        return stack.index_select(channels, order.roll(len(order) // 2))
    if layer == "1":
        return stack[[0, 1, 2, 3, 4, 5, 7, 6]]
    if layer == "2" and is_weight:
        return stack.index_select(channels, order ^ 2)
    return stack * 2 if layer == "3" and leaf.startswith("down_proj_scale") else stack


def install_changed_experts():
    """The experts of layers 0 to 3 are each filled in another wrong way."""
    from sglang.srt.model_loader import loader

    host_build = loader._initialize_model

    def changed(name, weight):
        if ".experts." in name and weight.ndim == 3:
            return name, _changed_stack(name, weight)
        return _changed_expert(name, weight)

    def build(*arguments, **options):
        model = host_build(*arguments, **options)
        host_load = type(model).load_weights
        type(model).load_weights = lambda own, weights: host_load(
            own, (changed(*pair) for pair in weights)
        )
        return model

    loader._initialize_model = build


def install_changed_norm():
    """In Llama, which has no sweep to vouch for its norms."""
    from sglang.srt.models.llama import LlamaForCausalLM

    host_load = LlamaForCausalLM.load_weights

    def load_weights(model, weights):
        host_load(model, weights)
        model.model.norm.weight.data.add_(1)

    LlamaForCausalLM.load_weights = load_weights


def install():
    from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM

    host_init = Qwen3MoeForCausalLM.__init__

    def init(model, *arguments, **options):
        host_init(model, *arguments, **options)
        first, second = model.model.layers
        if model.pp_group.is_first_rank:
            _bypassed(first.self_attn.o_proj, lambda tokens: tokens == 1)
            _in_halves(first.self_attn.qkv_proj)
        if model.pp_group.is_last_rank:
            _bypassed(second.self_attn.o_proj, lambda tokens: 1 < tokens < LONG)
            _bypassed(second.self_attn.qkv_proj, lambda tokens: tokens >= LONG)

    Qwen3MoeForCausalLM.__init__ = init
