"""Our linear classes with no engine: against PEFT, under torch.compile and in CUDA graphs."""

import re
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch
from linear_cases import INPUTS, KINDS, LinearCase

from moelora_kernels.kernel_set import TORCH, TRITON
from moelora_plugin.entry import apply_patches
from moelora_plugin.tuning.linear_rule import BATCH_SIZES, OWN_GEMM_SIZES

# The first as vLLM sets it. The cache would hide a change to an op's tags.
INDUCTOR_OPTIONS = {"enable_auto_functionalized_v2": False, "fx_graph_cache": False}


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    apply_patches("vllm")
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config

    store = f"file://{tmp_path_factory.mktemp('rank') / 'store'}"
    with set_current_vllm_config(VllmConfig()), torch.no_grad():
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


either_gemm = pytest.mark.parametrize("is_plain", [True, False], ids=["our_gemm", "host_gemm"])


@either_gemm
@pytest.mark.parametrize("kind", KINDS)
def test_each_class_matches_peft(device, kind, is_plain):
    case = LinearCase(kind, TRITON, device, is_plain=is_plain)
    x = case.batch(24)
    out, _ = case.layer(x)
    assert out.dtype == case.base(x)[0].dtype
    case.check(out, x)


@pytest.mark.parametrize("layout", ["3d", "window", "transposed"])
@either_gemm
def test_inputs_in_other_layouts(device, layout, is_plain):
    case = LinearCase("qkv", TRITON, device, is_plain=is_plain)
    x = case.batch(12)
    given = {
        "3d": x[None],
        "window": torch.cat([x, x], 1)[:, INPUTS:],
        "transposed": x.T.contiguous().T,
    }[layout]
    out, _ = case.layer(given)
    assert out.shape[:-1] == given.shape[:-1]
    case.check(out.view(len(x), -1), x)


def test_a_batch_with_no_adapter_launches_nothing():
    case = LinearCase("qkv", None)  # with no kernels to launch
    case.context.needs_compiling = False
    x = case.batch(5, slots=[-1])
    assert torch.equal(case.layer(x)[0], case.base(x)[0])


@pytest.fixture
def launches_only(monkeypatch):
    """On a GPU, each call is first made once more, only to compile."""
    monkeypatch.setattr("moelora_plugin.pool.linear_context.precompile", lambda calls: None)


def test_the_first_call_launches_every_plan_and_changes_nothing(device, launches_only):
    from moelora_plugin.tuning.linear_rule import linear_plan

    launch = mock.Mock(wraps=TRITON.expand_tokens)
    case = LinearCase("qkv", replace(TRITON, expand_tokens=launch), device, is_plain=False)
    case.context.needs_compiling, x = True, case.batch(8)
    for _ in range(2):
        case.check(case.layer(x)[0], x)
    plans = [linear_plan(launch.call_args.args[0], size) for size in (*BATCH_SIZES, 8, 8)]
    assert [call.args[-1] for call in launch.call_args_list] == plans


def test_small_batches_take_our_gemm_which_the_first_call_compiles(device, launches_only):
    launch = mock.Mock(wraps=TRITON.multiply_tokens)
    case = LinearCase("qkv", replace(TRITON, multiply_tokens=launch), device, max_tokens=200)
    case.context.needs_compiling = True
    for tokens, launches in ((8, len(OWN_GEMM_SIZES)), (8, 1), (128, 1), (129, 0)):
        launch.reset_mock()
        x = case.batch(tokens)
        case.check(case.layer(x)[0], x)
        assert launch.call_count == launches


def test_the_expand_does_not_trust_a_shrink_of_another_copy(device):
    case = LinearCase("qkv", TRITON, device)
    x, handle = case.batch(8), case.context.handle
    overwritten = torch.zeros_like(x)
    (tip,), (out, _) = torch.ops.moelora.shrink(handle, overwritten), case.base(x)
    torch.ops.moelora.expand(handle, tip, x, out)
    case.check(out, x)


@pytest.mark.parametrize("is_reordered", [False, True])
def test_a_part_keeps_the_hosts_slices_unless_its_rows_are_reordered(is_reordered):
    """So that q, k and v, trained apart, each have the engine's whole rank."""
    from moelora_patches.layout_probe.placement import Placement, Source
    from moelora_patches.vllm.worker.checks.layouts import Layout, Linear
    from moelora_patches.vllm.worker.checks.linear_shards import LinearShards
    from moelora_patches.vllm.worker.stock_weights import describe

    case, parts = LinearCase("merged, a part over three slices", TORCH), ["x.qkv", "x.z"]
    sizes = tuple(case.base.output_sizes)
    outputs = [sum(sizes[:3]), sizes[3]]
    runs = [
        (Source(part, size, INPUTS), torch.arange(size).roll(int(is_reordered)))
        for part, size in zip(parts, outputs, strict=True)
    ]
    shards, layout = LinearShards(), Layout(Placement(runs, torch.arange(INPUTS)))
    shards.add_pooled(Linear("x.qkvz", case.base, parts), layout, False)
    assert not shards.faults
    _, first, second = describe("x.qkvz", case.layer, parts, shards.slicings["x.qkvz"])
    assert [first.outputs, second.outputs] == outputs
    assert first.slices == (tuple(outputs) if is_reordered else sizes)


def wrapper_module(base):
    from vllm.config.lora import LoRAConfig
    from vllm.lora.utils import from_layer

    return type(from_layer(base, 1, LoRAConfig(lora_dtype=torch.float16), [])).__module__


def test_latent_attention_gets_no_layer_that_works_in_each_step():
    base = LinearCase("column", TORCH).base
    base.is_mla_kv_b_proj = True
    assert wrapper_module(base).startswith("moelora_patches.")


@pytest.mark.parametrize("kind", KINDS)
def test_each_class_is_traced_whole(device, kind, monkeypatch):
    case = LinearCase(kind, TRITON if device.type == "cuda" else TORCH, device)
    # Dynamo looks behind caches, and before torch 2.14 it may fail on a version lookup.
    monkeypatch.delattr("moelora_plugin.compat.is_since")
    torch.compiler.reset()
    x, traced = case.batch(8), torch.compile(case.layer, fullgraph=True, backend="eager")
    case.check(traced(x)[0], x)


def compiled(case, x):
    """The layer's one graph, between other ops as in a model, and the code that Inductor wrote."""
    from torch._inductor.utils import run_and_get_code

    if not x.is_cuda and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")

    def forward(layer, x):
        return layer(x.neg())[0].neg()

    torch.compiler.reset()
    function = torch.compile(forward, fullgraph=True, options=INDUCTOR_OPTIONS)
    torch._dynamo.mark_dynamic(x, x.ndim - 2)
    _, (code,) = run_and_get_code(function, case.layer, x)
    return lambda x, layer=case.layer: -function(layer, -x), code


def test_a_compiled_layer_whose_gemm_returns_a_window(device, monkeypatch):
    """As quantised GEMMs do that pad their outputs, and which need a GPU."""

    def padded_gemm(layer, x, bias):
        return (x @ layer.weight.repeat(2, 1).T)[:, : len(bias)].add_(bias)

    case = LinearCase("qkv", TRITON, device, is_plain=False)
    monkeypatch.setattr(case.base.quant_method, "apply", padded_gemm)
    x = case.batch(8)
    case.check(compiled(case, x)[0](x), x)


@torch.library.custom_op("moelora_test::gemm_into", mutates_args=["out"])
def gemm_into(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> None:
    torch.addmm(bias, x, weight.T, out=out)


def test_the_shrink_starts_before_a_gemm_that_writes_its_argument(device, monkeypatch):
    """As the host's FP8 GEMM does, which needs a GPU."""

    def gemm(layer, x, bias):
        gemm_into(out := x.new_empty((x.shape[0], len(bias))), x, layer.weight, bias)
        return out

    case = LinearCase("qkv", TRITON, device, is_plain=False)
    monkeypatch.setattr(case.base.quant_method, "apply", gemm)
    x = case.batch(8)
    function, code = compiled(case, x)
    case.check(function(x), x)
    calls = re.findall(r"^[^#\n]*torch\.ops\.moelora\w*\.(\w+)\.default\(", code, re.M)
    assert calls == ["shrink", "gemm_into", "expand"]


@pytest.mark.parametrize("dimensions", [2, 3])
@either_gemm
def test_one_compiled_graph_serves_every_batch_and_every_like_layer(device, dimensions, is_plain):
    kernels, tokens = TRITON if device.type == "cuda" else TORCH, BATCH_SIZES[-2] + 1
    first, second = (
        LinearCase("qkv", kernels, device, max_tokens=tokens, is_plain=is_plain) for _ in range(2)
    )

    def shaped(x):
        return x if dimensions == 2 else x[None]

    function, code = compiled(first, shaped(first.batch(8, slots=[-1])))
    steps = re.findall(r"^ +(?:\w+ = )?([\w.]+)\(.*buf", code[code.index("def call") :], re.M)
    steps = [step for step in steps if not re.match("assert|reinterpret", step)]
    ours = ["moelora.linear"] if is_plain else ["moelora.shrink", "mm$", "moelora.expand"]
    expected = ("fused.*neg", *ours, "fused.*neg")
    assert len(steps) == len(expected) and all(map(re.search, expected, steps)), code
    if not is_plain:
        inputs = [re.search(rf"{op}\(.*", code)[0] for op in ("shrink.default", "expand.default")]
        (x_buffer,) = re.findall(r"buf\d+", inputs[0])
        assert x_buffer in inputs[1], "x must live until the expand has joined the side stream"

    with torch.compiler.set_stance("fail_on_recompile"):
        for case, count, slots in (
            (first, 8, (0, 1, 2, -1)),
            (second, BATCH_SIZES[0] + 1, (2, 0)),
            (first, tokens, (1, -1)),
            (first, 3, (-1,)),
        ):
            x = case.batch(count, slots)
            case.check(function(shaped(x), case.layer).view(count, -1), x)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, BATCH_SIZES[0] + 1, BATCH_SIZES[-2] + 1])
@pytest.mark.parametrize("kind", ["qkv", "row", "router"])
@either_gemm
def test_a_cuda_graph_follows_the_batch(kind, tokens, is_plain):
    case = LinearCase(kind, TRITON, "cuda", max_tokens=tokens, is_plain=is_plain)
    x = case.batch(tokens, slots=[0])
    # The host runs most routers uncompiled.
    function = (lambda x: case.layer(x)[0]) if kind == "router" else compiled(case, x)[0]
    function(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = function(x)
    for slots in ((0, 1, 2, -1), (2, 1), (-1,)):
        x.copy_(case.batch(tokens, slots))
        graph.replay()
        case.check(out, x)
