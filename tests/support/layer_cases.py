"""Random MoE layers with adapters, and a float32 reference that shares no code with the kernels."""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
import torch.nn.functional as F

from moelora_kernels.launch.tiles import FusedPlan, GemvPlan
from moelora_kernels.moe.layer import (
    BaseWeights,
    Fp8Rows,
    Fp8Scales,
    LayerShape,
    LoraLayer,
    Routing,
)
from moelora_kernels.moe.paths import begin_stages, run_fused, run_gemv
from moelora_kernels.table import Target
from moelora_plugin.adapters.canonical import Factors
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.adapters.shards.packing import pack
from moelora_plugin.pool.arena import Pool

FP8_TOLERANCE = 0.07  # both GEMMs round their inputs to three bits, which the reference does not
FP8_BLOCKS = {
    "tensor": (2**30, 2**30),
    "channel": (1, 2**30),
    "block": (32, 32),
    "narrow": (16, 32),
}


def uneven(weights):
    """Sizes that differ by expert, row and column, so that a misplaced scale shows."""
    for axis, size in enumerate(weights.shape):
        factor = 1 + 0.6 * torch.sin(torch.arange(size, device=weights.device) * 7 / size)
        weights = weights * factor.view(-1, *[1] * (2 - axis))
    return weights


def to_fp8(matrices, rows, columns):
    """Values, a scale for each block of rows x columns, and what the two stand for."""
    block = tuple(map(min, (rows, columns), matrices.shape[-2:]))
    scales = F.max_pool2d(matrices.float().abs()[None], block, ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    spread = spread[..., : matrices.shape[-2], : matrices.shape[-1]]
    values = (matrices / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


def two_to_a_byte(codes):
    codes = codes.flatten(2).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def round_to_int4(weight, group):
    """As compressed-tensors holds [experts, outputs, inputs]: values, scales, and the exact."""
    groups = weight.unflatten(2, (-1, group))
    scales = groups.abs().amax(3, keepdim=True) / 8
    codes = (groups / scales).round().clamp(-8, 7)
    exact = (codes.float() * scales).flatten(2)
    return two_to_a_byte(codes + 8).view(torch.int32), scales[..., 0], exact


def tolerance(dtype):
    return {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}[dtype]


def relative_error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


def draw(*size, dtype):
    return (torch.randn(*size) * size[-1] ** -0.5).to(dtype)


def random_adapter(shape, rank, style, dtype):
    """`separate` and `fused` as PEFT trains them, `shared` outer factors, or `uneven`."""

    def factors(target, experts, rank, a=None):
        inputs, outputs = (shape.hidden, shape.width)[:: -1 if target is Target.DOWN else 1]
        shared_a = style == "shared" and target is not Target.DOWN
        shared_b = style == "shared" and target is Target.DOWN
        if a is None:
            a = draw(1 if shared_a else len(experts), rank, inputs, dtype=dtype)
        b = draw(1 if shared_b else len(experts), outputs, rank, dtype=dtype)
        return Factors(target, experts, a, b, 0.5 + float(torch.rand(())), target.name)

    targets = list(Target) if shape.activation.gated else [Target.UP, Target.DOWN]
    if style == "uneven":
        return [
            factors(target, (expert,), int(torch.randint(1, rank + 1, ())))
            for target in targets
            for expert in range(shape.experts)
            if torch.rand(()) < 0.7
        ]
    experts = range(shape.experts)
    adapter = [factors(target, experts, rank) for target in targets]
    if style == "fused" and shape.activation.gated:
        adapter[1] = factors(Target.UP, experts, rank, adapter[0].a)
    return adapter


def reference_activation(activation, gate_up):
    if not activation.gated:
        gate, up = gate_up, None
    elif activation.interleaved:
        gate, up = gate_up[:, 0::2], gate_up[:, 1::2]
    else:
        gate, up = gate_up.chunk(2, 1)
    if activation.function == "situ":
        gate = activation.alpha * (gate / activation.alpha).tanh() * gate.sigmoid()
        return gate * (
            activation.limit * (up / activation.limit).tanh() if activation.limit else up
        )
    if activation.function == "silu_step":
        return F.silu(gate).clamp(max=activation.limit) * up.clamp(
            -activation.limit, activation.limit
        )
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    value = {
        "silu": lambda: F.silu(activation.alpha * gate) / activation.alpha,
        "gelu": lambda: F.gelu(gate),
        "gelu_tanh": lambda: F.gelu(gate, approximate="tanh"),
        "relu2": lambda: F.relu(gate) ** 2,
    }[activation.function]()
    return value if up is None else value * (up + activation.beta)


@dataclass
class Case:
    shape: LayerShape
    base: BaseWeights
    adapters: dict[int, list[Factors]]  # by slot
    pool: Pool
    layer: LoraLayer
    device: torch.device
    fp8_base: BaseWeights | None = None  # of which `base` is then the dequantised form
    fp8_block: tuple[int, int] | None = None

    @classmethod
    def make(cls, shape, adapters, device, *, bias=False, lora_dtype=None, seed=0):
        """`adapters` is a (rank, style) for each slot, or None for an empty one."""
        torch.manual_seed(seed)
        lora_dtype = lora_dtype or shape.dtype
        first = shape.width * shape.activation.inputs
        sizes = [(shape.experts, first, shape.hidden), (shape.experts, shape.hidden, shape.width)]
        weights = [torch.randn(size, device=device) * size[2] ** -0.5 for size in sizes]
        if bias:
            weights += [torch.randn(size[:2], device=device) for size in sizes]
        ranks = [spec[0] for spec in adapters if spec]
        elements = sum(ranks) * 3 * shape.experts * (shape.hidden + shape.width)
        pool = Pool(cls.shards(shape), len(adapters), elements, lora_dtype, device)
        pool.arena.fill_(torch.nan)
        layer = LoraLayer(shape, pool.arenas["moe"], pool.tables["moe"], max(ranks), max(ranks))
        base = BaseWeights(*(weight.to(shape.dtype) for weight in weights))
        case = cls(shape, base, {}, pool, layer, device)
        for slot, spec in enumerate(adapters):
            if spec:
                case.load(slot, *spec)
        return case

    def in_fp8(self, block):
        """`block` is the outputs and inputs that share a scale."""
        values, scales, restored = zip(
            *(to_fp8(uneven(weight), *block) for weight in (self.base.gate_up, self.base.down)),
            strict=True,
        )
        gate_up, down = values
        fp8 = replace(self.base, gate_up=gate_up, down=down, scales=Fp8Scales(*scales, block))
        gate_up, down = restored
        base = replace(self.base, gate_up=gate_up, down=down)
        return replace(self, base=base, fp8_base=fp8, fp8_block=block)

    @staticmethod
    def shards(shape):
        return {"moe": ExpertShard.whole(shape)}

    def load(self, slot, rank, style):
        dtype = self.pool.arena.dtype
        self.adapters[slot] = random_adapter(self.shape, rank, style, dtype)
        self.pool.release(slot)
        self.pool.place(slot, pack({"moe": self.adapters[slot]}, self.shards(self.shape), dtype))

    def batch(self, tokens, *, skew=0.0, padding=0):
        """Every slot and base in turn, shuffled. Padding tokens have no expert and a stale slot."""
        shape = self.shape
        logits = torch.randn(tokens, shape.experts) - skew * torch.arange(shape.experts)
        weights, experts = logits.topk(shape.top_k)
        slots = (torch.arange(tokens) + 1) % (self.layer.slots + 1) - 1
        slots = slots[torch.randperm(tokens)]
        if padding:
            experts[-padding:], slots[-padding:] = -1, 12345
        routing = Routing(
            experts.int().to(self.device),
            weights.softmax(1).to(self.device),
            slots.int().to(self.device),
        )
        return torch.randn(tokens, shape.hidden).to(self.device, shape.dtype), routing

    def _merged(self, slot, expert):
        gate_up = self.base.gate_up[expert].to(torch.float32, copy=True)
        down = self.base.down[expert].to(torch.float32, copy=True)
        width, activation = self.shape.width, self.shape.activation
        if activation.interleaved:
            parts = [gate_up[0::2], gate_up[1::2], down]
        else:
            parts = [gate_up[:width], gate_up[-width:], down]
        for factors in self.adapters.get(slot, []):
            if expert in factors.experts:
                at = factors.experts.index(expert)
                a, b = (f[at % len(f)].to(self.device).float() for f in (factors.a, factors.b))
                weight = parts[factors.target]
                weight += factors.scale * b @ a
                if factors.magnitudes:
                    weight *= (factors.magnitudes[at].to(weight) / weight.norm(dim=1))[:, None]
        return gate_up, down

    def reference(self, x, routing, *, adapted=True):
        out = torch.zeros_like(x, dtype=torch.float32)
        slots = routing.slots[: len(x), None].expand_as(routing.experts)
        chosen = torch.stack([slots, routing.experts], 2).flatten(0, 1)
        for slot, expert in chosen.unique(dim=0).tolist() if len(x) else []:
            if expert < 0:
                continue
            token, choice = ((slots == slot) & (routing.experts == expert)).nonzero().T
            gate_up, down = self._merged(slot if adapted else -1, expert)
            y = x[token].float() @ gate_up.T
            if self.base.gate_up_bias is not None:
                y += self.base.gate_up_bias[expert]
            y = reference_activation(self.shape.activation, y) @ down.T
            if self.base.down_bias is not None:
                y += self.base.down_bias[expert]
            if not self.shape.weight_on_input:
                y *= routing.weights[token, choice, None]
            out.index_add_(0, token, y)
        return out

    def _host_gemm(self, rows, routing, weights, bias):
        """What a host's GEMM leaves: anything at all in the rows of unrouted pairs."""
        out = rows.new_full((len(rows), weights.shape[1]), torch.nan)
        experts = routing.experts.flatten()
        for expert in experts[experts >= 0].unique().tolist():
            mine = experts == expert
            out[mine] = F.linear(
                rows[mine], weights[expert].to(rows.dtype), None if bias is None else bias[expert]
            )
        return out

    def run(self, kernels, plan, x, routing, has_gains=False):
        shape, base, layer = self.shape, self.base, replace(self.layer, has_gains=has_gains)
        out, hidden, rows = (
            x.new_full(size, torch.nan)
            for size in (x.shape, (routing.pairs, shape.width), (routing.pairs, shape.hidden))
        )
        if isinstance(plan, GemvPlan):
            run_gemv(kernels, plan, layer, self.fp8_base or base, routing, x, out)
            return out
        if isinstance(plan, FusedPlan):
            scratch = {"hidden": hidden, "rows": rows, "out": out}
            if self.fp8_base:
                base, (_, columns) = self.fp8_base, self.fp8_block
                rows_alike = len(x) if self.fp8_block[0] > 10**6 else 1
                scratch["quantised_x"] = Fp8Rows(*to_fp8(x, rows_alike, columns)[:2])
            run_fused(kernels, plan, layer, base, routing, x, **scratch)
            return out
        stages = begin_stages(kernels, plan, layer, routing, x)
        inputs = x.repeat_interleave(shape.top_k, 0)
        stages.activate(self._host_gemm(inputs, routing, base.gate_up, base.gate_up_bias), hidden)
        rows = self._host_gemm(hidden, routing, base.down, base.down_bias)
        if not (shape.weight_on_input or shape.unweighted_rows):
            rows *= routing.weights.view(-1, 1)
        stages.total(rows, out)
        return out

    def run_grouped(self, kernels, plan, x, routing):
        """With a host that knows each expert's rows only by their bounds."""
        shape, base = self.shape, self.base
        out, inputs, hidden = (
            x.new_full(size, torch.nan)
            for size in (x.shape, (routing.pairs, shape.hidden), (routing.pairs, shape.width))
        )
        stages = begin_stages(kernels, plan, self.layer, routing, x, is_grouped=True)
        experts = torch.full((routing.pairs,), -1, device=x.device)
        for expert, (first, end) in enumerate(pairwise(stages.gather(inputs).tolist())):
            experts[first:end] = expert
        by_row = replace(routing, experts=experts)
        stages.activate(self._host_gemm(inputs, by_row, base.gate_up, base.gate_up_bias), hidden)
        stages.total(self._host_gemm(hidden, by_row, base.down, base.down_bias), out)
        return out

    def check(self, out, x, routing):
        expected, limit = self.reference(x, routing), tolerance(self.shape.dtype)
        limit = FP8_TOLERANCE if self.fp8_base else limit
        assert relative_error(self.reference(x, routing, adapted=False), expected) > max(
            0.1, 6 * limit
        )
        error = relative_error(out, expected)
        assert error < limit
        # A single wrong token would vanish in the norm of a large batch.
        token_errors = (out.float() - expected).norm(dim=1)
        assert (token_errors <= 3 * limit * expected.norm(dim=1)).all()
        return error
