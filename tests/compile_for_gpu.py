"""Compile the kernels for a GPU that is not there, through a driver that launches nothing."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from moelora_kernels.layer import GPT_OSS_SWIGLU, BaseWeights, LayerShape, LoraLayer, Routing
from moelora_kernels.paths import TRITON, begin_stages, compile_plan, run_fused
from moelora_kernels.tiles import FusedPlan
from moelora_plugin.plan_rule import moelora_kernel_plan
from moelora_plugin.plans import H100, Card, PlanQuery

CARDS = {90: H100, 86: Card(shared_bytes=99 * 1024, has_tma=False)}


class _Driver:
    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def record_compilations(architecture=90):
    """Returns a dict that fills with each distinct kernel that a launch needs."""
    compiled, run = {}, JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(_Driver(architecture))
    JITFunction.run = compile_only
    return compiled


def launch(plan, layer, base, slots, tokens):
    shape, new = layer.shape, base.down.new_empty
    experts = torch.empty((tokens, shape.top_k), dtype=torch.int32)
    routing = Routing(experts, experts.float(), slots)
    x, hidden = new((tokens, shape.hidden)), new((routing.pairs, shape.width))
    rows = new((routing.pairs, shape.hidden))
    if isinstance(plan, FusedPlan):
        run_fused(TRITON, plan, layer, base, routing, x, hidden=hidden, rows=rows, out=x)
    else:
        stages = begin_stages(TRITON, plan, layer, routing, x)
        stages.activate(new((routing.pairs, 2 * shape.width)), hidden)
        stages.total(rows, x)


def main(architecture):
    compiled, card = record_compilations(architecture), CARDS[architecture]
    shape = LayerShape(32, 4, 2880, 1408, torch.bfloat16, GPT_OSS_SWIGLU)
    sizes = [(32, 2816, 2880), (32, 2880, 1408), (32, 2816), (32, 2880)]
    base = BaseWeights(*(torch.empty(size, dtype=shape.dtype) for size in sizes))
    table = torch.zeros((8, 32, 3, 4), dtype=torch.int64)
    layer = LoraLayer(shape, torch.empty(64, dtype=shape.dtype), table, 32, 16)
    slots = torch.empty(256, dtype=torch.int32)
    for bucket in (1, 64, 8192):
        plan = moelora_kernel_plan(PlanQuery(shape, bucket, 16, card))
        compile_plan(plan, layer, base, slots)
        warm = set(compiled)
        for tokens in (1, 2, 16, 33, 256):
            launch(plan, layer, base, slots, tokens)
        assert set(compiled) == warm, f"{plan} compiles again after its warm-up"
    assert len({kernel.name for kernel in compiled.values()}) == 7
    for kernel in compiled.values():
        assert kernel.metadata.shared <= card.shared_bytes, f"{kernel.name} needs too much memory"
        ptx = kernel.asm["ptx"]
        assert "ld.global.v4" in ptx or "cp.async.cg" in ptx, f"{kernel.name} lost its wide loads"


if __name__ == "__main__":
    main(int(sys.argv[1]))
