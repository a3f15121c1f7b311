"""Which experts vLLM's own oracles pick under LoRA, as on a Hopper card."""

from types import SimpleNamespace

import pytest
import torch

from moelora_patches.vllm.layers.backends import humming
from moelora_plugin.entry import apply_patches
from moelora_plugin.errors import SetupError

HUMMING, MARLIN = "HummingIndexedExperts", "MarlinExperts"


@pytest.fixture
def config(mocker):
    pytest.importorskip("humming")
    apply_patches("vllm")
    from vllm.model_executor.layers.fused_moe import config as configs
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.fused_humming_moe import HummingExpertsBase
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
    from vllm.model_executor.layers.quantization.utils.humming import priority
    from vllm.platforms import current_platform

    mocker.patch.object(current_platform, "is_cpu", return_value=False)
    mocker.patch.object(priority, "prefers_humming", return_value=True)
    for backend in (HummingExpertsBase, MarlinExperts):
        mocker.patch.object(backend, "_supports_current_device", return_value=True)
    mocker.patch("vllm.utils.humming.process_input")
    mocker.patch.object(humming, "torch")
    humming._build_error.cache_clear()
    yield configs.FusedMoEConfig(
        num_experts=8,
        experts_per_token=2,
        hidden_dim=512,
        intermediate_size=256,
        num_local_experts=8,
        num_logical_experts=8,
        activation=MoEActivation.SILU,
        device="cpu",
        routing_method=configs.RoutingMethodType.Renormalize,
        moe_parallel_config=configs.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=torch.bfloat16,
        is_lora_enabled=True,
    )
    humming._build_error.cache_clear()


def picked(config, weights="int4"):
    from vllm.model_executor.layers.fused_moe.oracle import int_wna16, mxfp4, nvfp4
    from vllm.model_executor.layers.quantization.utils import quant_utils as keys

    if select := {
        "mxfp4": mxfp4.select_deepseek_v4_mxfp4_moe_backend,
        "gpt_oss": mxfp4.select_mxfp4_moe_backend,
    }.get(weights):
        backend, experts = select(config)
        mxfp4._validate_mxfp4_experts_config(experts, config, backend)  # as after loading
    elif weights == "nvfp4":
        _, experts = nvfp4.select_nvfp4_moe_backend(config, keys.kNvfp4Static, keys.kNvfp4Dynamic)
    else:
        key, bits = {"int4": (keys.kInt4Static, 4), "int8": (keys.kInt8Static, 8)}[weights]
        layout = int_wna16.WNA16WeightFormat(bits, 128)
        _, experts = int_wna16.select_wna16_moe_backend(config, key, layout, False, False)
    return experts.__name__


@pytest.mark.parametrize("weights", ["int4", "mxfp4", "gpt_oss", "nvfp4"])
def test_humming_is_kept_for_4_bit_weights(config, weights):
    assert picked(config, weights) == HUMMING


def test_other_weights_stay_on_marlin(config):
    assert picked(config, "int8") == MARLIN
    config.is_lora_enabled = False
    assert picked(config, "int8") == HUMMING


def test_expert_parallelism_takes_the_indexed_gemm_only_under_lora(config):
    config.moe_parallel_config.use_ep = True
    assert picked(config) == HUMMING
    config.is_lora_enabled = False
    assert picked(config) == "HummingGroupedExperts"


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("VLLM_HUMMING_MOE_GEMM_TYPE", "grouped"),
        ("VLLM_HUMMING_INPUT_QUANT_CONFIG", '{"dtype": "int8"}'),
        ("VLLM_STRICT_QUANT_SCHEME", "1"),
    ],
)
def test_settings_that_we_do_not_serve_on_humming_give_marlin(config, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert picked(config) == MARLIN


@pytest.mark.parametrize("case", ["top_1", "trained_in_fp8", "data_parallel", "step", "float16"])
def test_layers_that_we_do_not_serve_on_humming_give_marlin(config, case):
    from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic

    setattr(
        *{
            "top_1": (config, "experts_per_token", 1),
            "trained_in_fp8": (config, "qat_activation_key", kMxfp8Dynamic),
            "data_parallel": (config.moe_parallel_config, "dp_size", 2),
            "step": (config, "activation", type(config.activation).SWIGLUSTEP),
            "float16": (config, "in_dtype", torch.float16),
        }[case]
    )
    assert picked(config, "mxfp4") == MARLIN


def test_without_humming_marlin_serves(config, mocker):
    from vllm.model_executor.layers.fused_moe.experts.fused_humming_moe import HummingExpertsBase

    mocker.patch.object(HummingExpertsBase, "_supports_current_device", return_value=False)
    assert picked(config) == MARLIN


def test_a_humming_that_cannot_compile_gives_marlin_and_one_line(config, mocker):
    from moelora_patches.vllm.layers.backends.selection import logger

    mocker.patch("vllm.utils.humming.process_input", side_effect=RuntimeError("no NVRTC"))
    info = mocker.patch.object(logger, "info")
    assert [picked(config), picked(config)] == [MARLIN, MARLIN]
    ((line, *values),) = [call.args for call in info.call_args_list]
    assert line % tuple(values) == (
        "moelora passes over Humming for the experts: it cannot compile here ('no NVRTC')."
    )


@pytest.mark.parametrize(("bits", "rotation"), [(8, 1), (16, 32)])
def test_rounded_or_rotated_inputs_that_get_past_the_choice_are_refused(config, bits, rotation):
    from vllm.model_executor.layers.fused_moe.experts.fused_humming_moe import HummingIndexedExperts

    from moelora_patches.vllm.layers import support

    experts = object.__new__(HummingIndexedExperts)
    experts.humming_configs = {"w2": SimpleNamespace(a_dtype=SimpleNamespace(num_bits=bits))}
    experts.quant_config = SimpleNamespace(
        w1_hadamard_block_size=1,
        w2_hadamard_block_size=rotation,
        weight_quant_dtype="uint4",
        quant_dtype=None,
    )
    with pytest.raises(SetupError, match=f"on {HUMMING}"):
        support.check_experts(experts, False)
