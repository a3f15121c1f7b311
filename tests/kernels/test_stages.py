"""Our decorators on vLLM's real modular kernel, for what no tiny model's config reaches."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from layer_cases import Case, relative_error, tolerance
from test_kernels import FUSED, MIXED, STAGED, small_shape

from moelora_kernels.kernel_set import TRITON
from moelora_plugin.entry import apply_patches
from moelora_plugin.pool.token_slots import TokenSlots

each_path = pytest.mark.parametrize("plan", [STAGED, FUSED], ids=["staged", "fused"])
HOST_ACTIVATIONS = {
    "silu": {},
    "gelu": {},
    "gelu_tanh": {},
    "swigluoai": {},
    "swigluoai_uninterleave": {"swiglu_limit": 1.0, "swiglu_alpha": 1.5, "swiglu_beta": 0.5},
    "swiglustep": {"swiglu_limit": 0.5},
    "situ": {"activation_situ_beta": 0.7, "activation_situ_linear_beta": 1.3},
    "relu2_no_mul": {},
    "gelu_no_mul": {},
}


def hosted_case(case, plans, activation="silu", *, max_tokens=64, **config):
    """The host's layer with our context on it, and that context's token slots."""
    apply_patches("vllm")
    from moelora_patches.vllm.drivers.bare_layer import BareLayer
    from moelora_patches.vllm.layers.stages import ExpertContext

    shape, slots = case.shape, TokenSlots(max_tokens, case.device)
    layer = BareLayer(
        case.base, shape.top_k, activation, weight_on_input=shape.weight_on_input, **config
    )
    layer.experts.set_lora_context(ExpertContext(case.layer, slots, plans, TRITON))
    return layer, slots


def hosted(device, plan, activation="silu", *, top_k=2, weight_on_input=False, **config):
    from vllm.model_executor.layers.fused_moe import activation as host

    from moelora_patches.vllm.layers.support import describe_activation

    names = {"swiglu_limit": "clamp_limit", "swiglu_alpha": "alpha", "swiglu_beta": "beta"}
    settings = host.ApplyMoEActivationConfig(**{names.get(k, k): v for k, v in config.items()})
    described = describe_activation(host.MoEActivation.from_str(activation), settings)
    shape = small_shape(device, activation=described, top_k=top_k, weight_on_input=weight_on_input)
    case = Case.make(shape, MIXED, device, bias=True)
    return case, *hosted_case(case, defaultdict(lambda: plan), activation, **config)


def assign(slots, routing):
    slot_count = len(MIXED)
    ids = [slot + 1 if slot < slot_count else 0 for slot in routing.slots.tolist()]
    slots.update(ids, list(range(1, slot_count + 1)))


@each_path
@pytest.mark.parametrize("activation", HOST_ACTIVATIONS)
@pytest.mark.slow
def test_each_host_activation(device, plan, activation):
    case, layer, slots = hosted(device, plan, activation, **HOST_ACTIVATIONS[activation])
    x, routing = case.batch(6)
    x *= 4  # far enough to meet GPT-OSS's clamp
    # With no adapter, the host's own activation runs: our reading of it must agree.
    base = case.reference(x, routing, adapted=False)
    assert relative_error(layer(x, routing), base) < tolerance(x.dtype)
    assign(slots, routing)
    case.check(layer(x, routing), x, routing)


@each_path
def test_router_weight_on_input(device, plan):
    case, layer, slots = hosted(device, plan, top_k=1, weight_on_input=True)
    x, routing = case.batch(6)
    routing.weights.uniform_(0.2, 0.6)
    assign(slots, routing)
    case.check(layer(x, routing), x * routing.weights.to(x.dtype), routing)


@each_path
def test_expert_map_and_padding(device, plan):
    case, layer, slots = hosted(device, plan)
    x, local = case.batch(8, padding=2)
    assign(slots, local)
    # This rank holds the even experts, and each token's first choice lives elsewhere.
    expert_map = torch.tensor([0, -1, 1, -1, 2, -1, 3, -1, 4, -1], dtype=torch.int32, device=device)
    everywhere = torch.where(local.experts >= 0, 2 * local.experts, -1)
    everywhere[:-2, 0] += 1
    local.experts[:, 0] = -1
    case.check(layer(x, replace(local, experts=everywhere), expert_map), x, local)


def test_no_tokens(device):
    case, layer, slots = hosted(device, STAGED)
    slots.update([1], [1])
    assert layer(*case.batch(0)).shape == (0, case.shape.hidden)


def test_a_host_that_skips_a_stage_is_an_error(device, mocker):
    case, layer, slots = hosted(device, STAGED)
    x, routing = case.batch(2)
    assign(slots, routing)
    mocker.patch.object(layer.experts, "_finalize_expert_output")
    with pytest.raises(RuntimeError, match="would drop the adapters"):
        layer(x, routing)
