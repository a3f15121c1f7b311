"""Adapters on the host's real quantised experts, against float32 on the dequantised weights."""

import importlib
import pkgutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from layer_cases import Case, relative_error, tolerance
from test_kernels import MIXED
from test_stages import assign

from moelora_kernels.kernel_set import TORCH, TRITON
from moelora_kernels.moe.layer import GPT_OSS_SWIGLU, Activation, LayerShape
from moelora_kernels.moe.paths import GroupedPass
from moelora_plugin.commands.bench import timing
from moelora_plugin.commands.bench.weights import workload
from moelora_plugin.entry import apply_patches
from moelora_plugin.errors import SetupError
from moelora_plugin.pool.token_slots import TokenSlots
from moelora_plugin.tuning.plans import PlanTable

FP8 = ("fp8_tensor", "fp8_static", "fp8_channel", "fp8_block")
ON_MARLIN = [f"marlin_{name}" for name in ("mxfp4", "awq", "gptq4", "gptq8", "float8", "nvfp4")]
ON_HUMMING = [f"humming_{name}" for name in ("int4", "awq", "mxfp4", "nvfp4")]
# Rounding to e4m3 moves a value by 2.7% on average: in gate, in up, and in their product.
FP8_TOLERANCE = 0.07
INT8_TOLERANCE = 0.04
MAX_TOKENS = 2048


@pytest.fixture(autouse=True)
def fp8_without_a_gpu(monkeypatch):
    """The host's FP8 GEMMs run in the interpreter, but its ops that round to FP8 are CUDA."""
    apply_patches("vllm")
    if torch.cuda.is_available():
        return
    from vllm.model_executor.layers.fused_moe import utils

    def rounded(x, scale, per_token, block=None, is_scale_transposed=False):
        groups = x.float().view(len(x), -1, block[1] if block else x.shape[1])
        if scale is None:
            sizes = groups.abs().amax(2) if per_token or block else groups.abs().max().view(1)
            scale = sizes.clamp(min=1e-10) / 448
        values = (groups / scale[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn)
        return values.view(x.shape), scale

    def to_int8(x):
        scale = x.float().abs().amax(1, keepdim=True).clamp(min=1e-10) / 127
        return (x / scale).round().to(torch.int8), scale

    monkeypatch.setattr(utils, "_fp8_quantize", rounded)
    monkeypatch.setattr(utils, "per_token_quant_int8", to_int8)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)  # for stock's tiles


class Quantised:
    """The host's layer in one weight format, with our context on it."""

    def __init__(self, name, device, *, top_k=2, width=384, weight_on_input=False, **conversion):
        from quantised_layers import FORMATS

        from moelora_patches.vllm.drivers.bare_layer import BareLayer
        from moelora_patches.vllm.layers import support
        from moelora_patches.vllm.layers.stages import ExpertContext

        on_gpu, is_gpt_oss = device.type == "cuda", name.endswith("mxfp4")
        shape = LayerShape(
            *((8, top_k, 512, width) if on_gpu else (3, top_k, 256, 128)),
            torch.bfloat16
            if "fp4" in name or (on_gpu and name in (*FP8, "int8", "humming_int4"))
            else torch.float16,
            GPT_OSS_SWIGLU if is_gpt_oss else Activation(),
            weight_on_input,
            name if name == "fp8_block" else "fp8" if name in FP8 else "packed",
            unweighted_rows=name in ON_HUMMING,
        )
        case = Case.make(shape, MIXED, device, bias=is_gpt_oss)
        # Or a scale read from the wrong expert or block would be nearly right.
        for weight in (case.base.gate_up, case.base.down):
            sizes = 0.4 + torch.rand(len(weight), *(n // 128 for n in weight.shape[1:]))
            weight *= sizes.repeat_interleave(128, 1).repeat_interleave(128, 2).to(weight)
        held, exact = FORMATS[name](case.base, **conversion)
        activation = "swigluoai" if is_gpt_oss else "silu"
        self.layer = BareLayer(
            case.base, top_k, activation, weight_on_input=weight_on_input, quantised=held
        )
        self.case, self.slots = replace(case, base=exact), TokenSlots(MAX_TOKENS, device)
        self.limit = FP8_TOLERANCE if name in FP8 else 1.5 * tolerance(shape.dtype)
        self.limit = INT8_TOLERANCE if name == "int8" else self.limit

        experts = self.layer.experts
        support.check_experts(experts, weight_on_input)
        assert support.weight_kind(experts) == shape.weights
        sizes = support.served_backend(type(experts)).padded_sizes(
            experts, held.gate_up, held.down, shape.activation.gated
        )
        assert sizes == (shape.hidden, shape.width)
        plans = PlanTable(shape, case.layer.max_down_rank, MAX_TOKENS, device)
        kernels = TRITON if on_gpu else TORCH  # the twins save the interpreter's time
        experts.set_lora_context(ExpertContext(case.layer, self.slots, plans, kernels))

    def check(self, out, x, routing):
        expected = self.case.reference(x, routing)
        error = relative_error(out, expected)
        moved = relative_error(self.case.reference(x, routing, adapted=False), expected)
        print(f"{len(x)} tokens: error {error:.4f}; the adapters move the output by {moved:.2f}")
        assert error < self.limit
        assert moved > max(0.3, 5 * self.limit)
        token_errors = (out.float() - expected).norm(dim=1)
        assert (token_errors <= 3 * self.limit * expected.norm(dim=1)).all()

    def check_each_size(self):
        on_gpu = self.case.device.type == "cuda"
        x, routing = self.case.batch(6)
        base = self.case.reference(x, routing, adapted=False)
        if on_gpu:  # with no adapter, block FP8 takes an op that only CUDA has
            assert relative_error(self.layer(x, routing), base) < self.limit
        for tokens in (1, 7, 33, 130, 600, MAX_TOKENS) if on_gpu else (2, 24):
            x, routing = self.case.batch(tokens, padding=2 * (tokens > 8))
            assign(self.slots, routing)
            self.check(self.layer(x, routing), x, routing)


@pytest.mark.parametrize("name", [*FP8, "int8", "triton_int4"])
def test_on_triton(device, name):
    Quantised(name, device).check_each_size()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_MARLIN)
def test_on_marlin(name):
    Quantised(name, torch.device("cuda")).check_each_size()


@pytest.mark.parametrize("name", [*FP8, "int8"])
def test_tokens_that_the_host_quantises_after_it_has_gathered_them(device, name, mocker):
    """As under data parallelism, where the input that it keeps holds only this rank's tokens."""
    hosted = Quantised(name, device)
    experts = hosted.layer.experts
    experts.moe_config.moe_parallel_config.dp_size = 2
    assert experts.expects_unquantized_inputs
    context = experts._lora_context
    context.gathered = mocker.Mock(take=lambda: hosted.slots.slots)
    mocker.patch.object(type(context), "original_hidden_states", mocker.PropertyMock())
    for tokens in (2, 24):
        x, routing = hosted.case.batch(tokens)
        assign(hosted.slots, routing)
        hosted.check(hosted.layer(x, routing), x, routing)


@pytest.mark.parametrize("tokens", [6, 64])
def test_fp8_with_the_router_weight_on_the_input(device, tokens):
    hosted = Quantised("fp8_channel", device, top_k=1, weight_on_input=True)
    x, routing = hosted.case.batch(tokens)
    routing.weights.uniform_(0.2, 0.6)
    assign(hosted.slots, routing)
    hosted.check(hosted.layer(x, routing), x * routing.weights.to(x.dtype), routing)


def check_an_expert_map(hosted, tokens=8):
    from vllm.v1.worker.workspace import current_workspace_manager

    shape, device = hosted.case.shape, hosted.case.device
    x, local = hosted.case.batch(tokens)
    assign(hosted.slots, local)
    # This rank holds the even experts, and each token's first choice lives elsewhere.
    numbers = torch.arange(2 * shape.experts, dtype=torch.int32, device=device)
    expert_map = torch.where(numbers % 2 == 0, numbers // 2, -1)
    everywhere = 2 * local.experts
    everywhere[:, 0] += 1
    local.experts[:, 0] = -1
    # What an earlier layer left in the rows of those pairs must not reach a scale.
    current_workspace_manager().get_simultaneous(((1 << 20,), shape.dtype))[0].fill_(6e4)
    hosted.check(hosted.layer(x, replace(local, experts=everywhere), expert_map), x, local)


def test_fp8_with_an_expert_map(device):
    check_an_expert_map(Quantised("fp8_tensor", device))


@pytest.mark.gpu
def test_marlin_mxfp4_with_an_expert_map():
    check_an_expert_map(Quantised("marlin_mxfp4", torch.device("cuda")))


@pytest.fixture
def in_a_step():
    """Humming asks the step for the number of tokens on other ranks."""
    pytest.importorskip("humming")
    from vllm.forward_context import ForwardContext, override_forward_context

    with override_forward_context(ForwardContext({}, {}, {})):
        yield


@pytest.mark.gpu
@pytest.mark.usefixtures("in_a_step")
@pytest.mark.parametrize("name", ON_HUMMING)
class TestOnHumming:
    """From 385 tokens, these run its grouped GEMM."""

    @pytest.fixture
    def hosted(self, name):
        return Quantised(name, torch.device("cuda"), width=640 if name.endswith("mxfp4") else 512)

    def test_each_size(self, hosted, name):
        experts = hosted.layer.experts
        assert experts._moelora_backend.is_mxfp4(experts) == name.endswith("mxfp4")
        hosted.check_each_size()

    def test_large_batches_are_grouped_even_with_no_adapter(self, hosted, mocker):
        gather = mocker.spy(GroupedPass, "gather")
        for tokens, calls in ((384, 0), (385, 1)):
            x, routing = hosted.case.batch(tokens)
            base = hosted.case.reference(x, routing, adapted=False)
            assert relative_error(hosted.layer(x, routing), base) < hosted.limit
            assert gather.call_count == calls

    @pytest.mark.parametrize("tokens", [8, 300, 900])
    def test_an_expert_map(self, hosted, tokens):
        hosted.layer.experts.global_num_experts = 2 * hosted.case.shape.experts
        check_an_expert_map(hosted, tokens)

    @pytest.mark.parametrize("tokens", [4, 300, 900])
    def test_a_cuda_graph_serves_later_batches_and_adapters(self, hosted, tokens):
        outputs = []
        x, routing = hosted.case.batch(tokens)
        assign(hosted.slots, routing)
        graph = timing.capture([lambda: outputs.append(hosted.layer(x, routing))])
        hosted.case.load(0, 5, "fused")
        later_x, later = hosted.case.batch(tokens, padding=1)
        x.copy_(later_x)
        routing.experts.copy_(later.experts)
        routing.weights.copy_(later.weights)
        assign(hosted.slots, later)
        graph.replay()
        hosted.check(outputs[-1], x, later)


@pytest.mark.gpu
@pytest.mark.usefixtures("in_a_step")
def test_humming_keeps_16_bit_activations_whatever_the_checkpoint_says():
    from vllm.model_executor.layers.quantization.utils import humming, quant_utils

    in_fp8 = humming.humming_moe_input_schema(quant_utils.kFp8Dynamic128Sym)
    Quantised("humming_mxfp4", torch.device("cuda"), input_schema=in_fp8).check_each_size()


def test_the_delta_comes_from_unquantised_activations(device):
    """With base weights of zero, FP8 rounding has no other way in."""
    hosted = Quantised("fp8_channel", device)
    for weight in (hosted.layer.weights.gate_up, hosted.layer.weights.down):
        weight.view(torch.uint8).zero_()
    hosted.case.base.gate_up.zero_()
    hosted.case.base.down.zero_()
    for tokens in (4, 64):
        x, routing = hosted.case.batch(tokens)
        assign(hosted.slots, routing)
        error = relative_error(hosted.layer(x, routing), hosted.case.reference(x, routing))
        assert error < tolerance(x.dtype)


@pytest.mark.parametrize("base_format", ["bf16", "fp8"])
def test_the_layer_benchmark_agrees_with_stock_under_a_higher_rank_limit(device, base_format):
    from moelora_patches.vllm.drivers.bench.layer import Contenders, as_served

    shape = as_served(LayerShape(3, 2, 128, 64, torch.float16), base_format)
    torch.manual_seed(0)
    base = workload.random_base(shape, device, bias=False)
    contenders = Contenders(
        shape, base, workload.random_adapter(shape, 8, device), 3, 4, max_rank=32
    )
    contenders.assign([1, 2])
    batch = workload.random_batch(shape, 2, contenders.token_slots.slots, "uniform")
    plain, stock, ours = (layer(*batch).float() for layer in contenders.layers.values())
    assert contenders.context.layer.max_down_rank == 32
    assert relative_error(ours, stock) < (FP8_TOLERANCE if base_format == "fp8" else 4e-3)
    assert relative_error(plain, stock) > 0.5


def backends_with_lora():
    from vllm.model_executor.layers.fused_moe import experts, modular_kernel

    for module in pkgutil.iter_modules(experts.__path__):
        importlib.import_module(f"{experts.__name__}.{module.name}")
    found = [modular_kernel.FusedMoEExperts]
    for backend in found:
        found += backend.__subclasses__()
    return {backend for backend in found if backend.supports_lora()}


def test_each_backend_with_lora_is_served_or_refused_by_name():
    from moelora_patches.vllm.layers.support import served_backend

    served, refused = set(), set()
    for backend in backends_with_lora():
        try:
            served_backend(backend)
            served.add(backend.__name__)
        except SetupError as error:
            assert f"backend {backend.__name__}." in str(error)
            refused.add(backend.__name__)
    assert served == {
        "TritonExperts",
        "TritonWNA16Experts",
        "MarlinExperts",
        "HummingIndexedExperts",
    }
    assert {"UnfusedOAITritonExperts", "Int4EmulationTritonExperts", "XPUExperts"} <= refused


def test_on_blackwell_triton_is_chosen_unless_the_user_asks_for_trtllm(device, mocker):
    from vllm.model_executor.layers.fused_moe.experts.trtllm_lora_moe import TrtLlmBf16LoRAExperts
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import (
        select_unquantized_moe_backend,
    )

    experts = Quantised("fp8_tensor", device).layer.experts
    for backend in (TrtLlmBf16LoRAExperts, type(experts)):  # as on Blackwell
        mocker.patch.object(backend, "is_supported_config", return_value=(True, None))
    config = experts.moe_config
    config.is_lora_enabled = True
    for config.moe_backend in ("auto", "triton"):
        assert select_unquantized_moe_backend(config)[1] is type(experts)
    config.moe_backend = "flashinfer_trtllm"
    assert select_unquantized_moe_backend(config)[1] is TrtLlmBf16LoRAExperts


def test_other_number_formats_and_marlin_with_the_weight_on_the_input_are_refused(device):
    from vllm.model_executor.layers.fused_moe import config as configs
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    from moelora_patches.vllm.layers import support

    moe_config = Quantised("fp8_tensor", device).layer.experts.moe_config
    scale = torch.ones(1, device=device)
    int8 = configs.int8_w8a8_moe_quant_config(scale, scale, None, None)
    with pytest.raises(SetupError, match="int8 activations on TritonExperts"):
        support.check_experts(TritonExperts(moe_config, int8), False)
    marlin = MarlinExperts(moe_config, configs.int4_w4a16_moe_quant_config(scale, scale))
    with pytest.raises(SetupError, match="MarlinExperts with the router weight on the input"):
        support.check_experts(marlin, True)
    routed = SimpleNamespace(quant_method=OwnKernel())
    runner = SimpleNamespace(routed_experts=routed, moe_config=moe_config)
    with pytest.raises(SetupError, match="OwnKernel runs without a modular kernel"):
        support.check_supported(runner)


class OwnKernel:
    """A third party's quantisation method."""

    moe_kernel = None
