"""Compile the kernels for a GPU that is not there, through a driver that launches nothing."""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from moelora_kernels.kernel_set import TRITON
from moelora_kernels.launch.direct import Launch
from moelora_kernels.launch.precompile import precompile
from moelora_kernels.launch.tiles import FusedPlan, GemvPlan
from moelora_kernels.linear import linear_path
from moelora_kernels.linear.layer import LinearLora, LinearShape, LinearWeights, TokenGroups
from moelora_kernels.moe.layer import (
    GPT_OSS_SWIGLU,
    Activation,
    BaseWeights,
    Fp8Rows,
    Fp8Scales,
    LayerShape,
    LoraLayer,
    Routing,
)
from moelora_kernels.moe.paths import begin_stages, compile_plan, run_fused, run_gemv
from moelora_plugin.tuning.linear_rule import linear_plan, own_gemm_plans
from moelora_plugin.tuning.plan_rule import gain_plan, moelora_kernel_plan
from moelora_plugin.tuning.query import H100, Card, PlanQuery

CARDS = {90: H100, 86: Card(shared_bytes=99 * 1024, has_tma=False)}


class _Driver:
    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class Recorder:
    """Notes each distinct kernel that a launch needs, and what would reach the driver."""

    def __init__(self, architecture):
        self.compiled, self.launches, self.parsed = {}, [], set()
        run = JITFunction.run

        def parse(function, *args, **kwargs):
            kernel = run(function, *args, **kwargs)
            if not isinstance(kernel, triton.FutureKernel):
                self.compiled[kernel.hash] = kernel
                self.parsed.add(kernel.name)
            return kernel

        def send(kernel, *arguments):
            assert arguments[4] is not None, f"{kernel.name} was launched before it was loaded"
            grid, values = arguments[:3], arguments[-len(kernel.src.fn.arg_names) :]
            self.launches.append((kernel.hash, grid, *map(_described, values)))

        def load(kernel):
            kernel.function = kernel.hash
            return partial(send, kernel)

        triton.runtime.driver.set_active(_Driver(architecture))
        JITFunction.run, CompiledKernel.run = parse, property(load)
        CompiledKernel._init_handles = lambda kernel: None

    def take(self):
        taken = self.launches, self.parsed
        self.launches, self.parsed = [], set()
        return taken


def _described(value):
    if hasattr(value, "block_shape"):  # a tensor descriptor
        return _described(value.base), value.block_shape
    return (value.dtype, value.shape, value.stride()) if isinstance(value, torch.Tensor) else value


def launch(plan, layer, base, slots, tokens):
    shape, new = layer.shape, partial(torch.empty, dtype=layer.shape.dtype)
    experts = torch.empty((tokens, shape.top_k), dtype=torch.int32)
    routing = Routing(experts, experts.float(), slots)
    x, hidden = new((tokens, shape.hidden)), new((routing.pairs, shape.width))
    rows = new((routing.pairs, shape.hidden))
    if isinstance(plan, FusedPlan):
        quantised = None
        if base.scales:  # the host may store the scales with the tokens side by side
            quantised = Fp8Rows(x.to(base.down.dtype), torch.empty(23, tokens).T)
        scratch = {"hidden": hidden, "rows": rows, "out": x}
        run_fused(TRITON, plan, layer, base, routing, x, **scratch, quantised_x=quantised)
    elif isinstance(plan, GemvPlan):
        run_gemv(TRITON, plan, layer, base, routing, x, x)
    else:
        stages = begin_stages(TRITON, plan, layer, routing, x)
        stages.activate(new((routing.pairs, 2 * shape.width)), hidden)
        stages.total(rows, x)


def launch_grouped(plan, layer, slots, tokens):
    shape, new = layer.shape, layer.arena.new_empty
    experts = torch.empty((tokens, shape.top_k), dtype=torch.int32)
    routing, x = Routing(experts, experts.float(), slots), new((tokens, shape.hidden))
    stages = begin_stages(TRITON, plan, layer, routing, x, is_grouped=True)
    stages.gather(rows := new((routing.pairs, shape.hidden)))
    stages.activate(new((routing.pairs, 2 * shape.width)), new((routing.pairs, shape.width)))
    stages.total(rows, x)


def launch_linear(layer, bucket, tokens, offset=0):
    plan, groups = linear_plan(layer, bucket), TokenGroups(*torch.empty(2, 256).int())
    x = layer.arena.new_empty(offset + tokens * 2880)[offset:].view(tokens, -1)
    out = layer.arena.new_empty((tokens, 5120))
    shrunk = linear_path.new_shrunk(layer, plan, x)
    linear_path.shrink(TRITON, plan, layer, groups, x, shrunk)
    linear_path.expand(TRITON, plan, layer, groups, shrunk, out)


def launch_own_gemm(arena, table, tokens):
    layer = LinearLora(LinearShape(2048, (4096, 512, 512), arena.dtype), arena, table, 32)
    x, groups = arena.new_empty((tokens, 2048)), TokenGroups(*torch.empty(2, 256).int())
    plain, scales = arena.new_empty((5120, 2048)), torch.empty(40, 16)
    for weights in (LinearWeights(plain), LinearWeights(plain.to(torch.float8_e4m3fn), scales)):
        plan = own_gemm_plans(layer, weights.scales is not None)[0]
        linear_path.multiply(TRITON, plan, layer, groups, x, weights, None)


def launch_others(arena, table, slots, tokens):
    """An embedding, a head, a norm, DoRA on experts, and both sides of latent attention."""

    def layer(inputs, outputs):
        return LinearLora(LinearShape(inputs, (outputs,), arena.dtype), arena, table, 128)

    out, groups = arena.new_empty((tokens, 2880)), TokenGroups(*torch.empty(2, 256).int())
    TRITON.embed_tokens(layer(25136, 2880), slots, slots[:tokens], 25136, out)
    TRITON.replace_logits(layer(2880, 25136), groups, out, None, arena.new_empty((tokens, 25136)))
    TRITON.scale_tokens(layer(0, 2880), slots, out)
    experts = LoraLayer(LayerShape(32, 1, 2880, 1440, arena.dtype), arena, table, 32, 16)
    for down in (False, True):
        TRITON.scale_pairs(experts, Routing(slots[:tokens, None], out, slots), out, down)
    latent, head = arena.new_empty((tokens, 16, 512)), arena.new_empty((tokens, 16, 128))
    TRITON.absorb_tokens(layer(512, 16 * 256), groups, head, latent, True)
    TRITON.absorb_tokens(layer(512, 16 * 256), groups, latent, head, False)


def machine_code(kernel):
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", binary.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def overlaps_its_dots(code):
    """Short of registers, ptxas waits for each tensor-core step, and loses a fifth."""
    steps = len(re.findall(r"[HQ]GMMA\.", code))
    return steps == 0 or code.count("WARPGROUP.DEPBAR") < steps


def waits_for_its_registers(code):
    """A tensor-core step that reads registers must end before its loop refills them."""
    from_registers = r"[HQ]GMMA\S* R\d+, R\d+"
    tails = [re.split(from_registers, block)[1:] for block in code.split(" BRA ")]
    return all("WARPGROUP.DEPBAR.LE gsb0, 0x0" in tail[-1] for tail in tails if tail)


def main(architecture):
    recorder, card = Recorder(architecture), CARDS[architecture]
    compiled = recorder.compiled
    shape = LayerShape(32, 4, 2880, 1408, torch.bfloat16, GPT_OSS_SWIGLU)
    sizes = [(32, 2816, 2880), (32, 2880, 1408), (32, 2816), (32, 2880)]
    base = BaseWeights(*(torch.empty(size, dtype=shape.dtype) for size in sizes))
    scales = Fp8Scales(torch.empty(32, 22, 23), torch.empty(32, 23, 11), (128, 128))
    fp8 = [torch.empty(size, dtype=torch.float8_e4m3fn) for size in sizes[:2]]
    arena, table = torch.empty(64, dtype=shape.dtype), torch.zeros((8, 32, 3, 4), dtype=torch.int64)
    slots = torch.empty(256, dtype=torch.int32)
    cases = [(shape, bucket, base) for bucket in (1, 64, 8192)]
    packed = [replace(shape, weights="packed", unweighted_rows=one) for one in (False, True)]
    cases += [(one, bucket, None) for one in packed for bucket in (1, 8192)]
    if architecture >= 89:
        cases.append((replace(shape, weights="fp8_block"), 64, BaseWeights(*fp8, scales=scales)))
        # With gate and up in halves, a short tile takes its weights through registers.
        in_halves = replace(shape, weights="fp8", activation=Activation())
        by_channel = Fp8Scales(torch.empty(32, 2816, 1), torch.empty(32, 2880, 1), (1, 2**30))
        cases.append((in_halves, 16, BaseWeights(*fp8, scales=by_channel)))
    if architecture == 90:
        from moelora_kernels.moe.hopper import gemm

        gemm._programs = lambda device: 132
        whole = [
            torch.empty(size, dtype=fp8[0].dtype) for size in [(32, 512, 1024), (32, 1024, 256)]
        ]
        blocks = Fp8Scales(torch.empty(32, 4, 8), torch.empty(32, 8, 2), (128, 128))
        situ = Activation("situ", limit=25.0, alpha=4.0)
        persistent = LayerShape(32, 4, 1024, 256, shape.dtype, situ, weights="fp8_block")
        cases.append((persistent, 8192, BaseWeights(*whole, scales=blocks)))
        cases.append((shape, 8192, BaseWeights(base.gate_up, base.down)))
    in_8_bits = replace(shape, int8_factors=True)
    cases += [(in_8_bits, 1, base), (in_8_bits, 64, base)]
    jobs = []
    for layer_shape, bucket, weights in cases:
        factors = arena.view(torch.int8) if layer_shape.int8_factors else arena
        layer = LoraLayer(layer_shape, factors, table, 32, 16)
        jobs.append((moelora_kernel_plan(PlanQuery(layer.shape, bucket, 16, card)), layer, weights))
    with_gains = LoraLayer(shape, arena, table, 32, 16, has_gains=True)
    jobs += [(gain_plan(PlanQuery(shape, n, 16, card)), with_gains, base) for n in (64, 8192)]
    for _ in range(2):  # the second time, every kernel is at hand, but none is loaded
        precompile(lambda job=job: compile_plan(*job, slots) for job in jobs)
        assert not recorder.take()[0], "a kernel ran on what the one before it had not written"
    for job in jobs:
        compile_plan(*job, slots)
    assert recorder.take()[0]
    linears = LinearLora(LinearShape(2880, (4096, 512, 512), shape.dtype), arena, table, 32)
    for bucket in (1, 8192):
        launch_linear(linears, bucket, 1)
    launch_others(arena, table, slots, 1)
    plan = moelora_kernel_plan(PlanQuery(packed[1], 8192, 16, card))
    grouped = partial(launch_grouped, plan, LoraLayer(packed[1], arena, table, 32, 16), slots)
    grouped(1)
    if card.is_hopper:
        launch_own_gemm(arena, table, 1)

    def serve():
        recorder.take()
        for tokens in (1, 2, 16, 33, 256):
            for job in jobs:
                launch(*job, slots, tokens)
            for bucket in (1, 8192):
                launch_linear(linears, bucket, tokens)
            launch_others(arena, table, slots, tokens)
            grouped(tokens)
            if card.is_hopper:
                launch_own_gemm(arena, table, tokens)
        return recorder.take()

    warm = set(compiled)
    with Launch.through_triton():
        expected, _ = serve()
    launches, parsed = serve()
    assert launches == expected, "a direct launch differs from Triton's"
    assert not parsed & {"_gemm", "_sort_pairs", "_shrink_rows", "_shrink_tokens", "_expand_tokens"}
    assert not [compiled[key].name for key in compiled.keys() - warm], "compiled after the warm-up"
    assert len({kernel.name for kernel in compiled.values()}) == 18 + 2 * (architecture == 90)
    for kernel in compiled.values():
        assert kernel.metadata.shared <= card.shared_bytes, f"{kernel.name} needs too much memory"
        ptx = kernel.asm["ptx"]
        is_wide = "ld.global.v4" in ptx or "cp.async.cg" in ptx
        assert is_wide, f"{kernel.name} lost its wide loads"
        code = machine_code(kernel)
        assert not kernel.name.startswith("_gemm") or overlaps_its_dots(code)
        assert waits_for_its_registers(code), f"{kernel.name} overwrites registers in use"

    launch_linear(linears, 1, 16, offset=1)
    assert recorder.launches[0][0] not in warm, "an unaligned input met the aligned kernel"


if __name__ == "__main__":
    main(int(sys.argv[1]))
