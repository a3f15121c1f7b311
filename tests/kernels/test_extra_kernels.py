"""Vectors, embeddings, norms and absorbed attention, in Triton and in torch, on a real pool."""

import random

import pytest
import torch
from layer_cases import relative_error, tolerance
from linear_kernel_cases import LinearCase
from test_kernels import small_shape

from moelora_kernels.kernel_set import TORCH, TRITON
from moelora_kernels.linear.layer import LinearShape
from moelora_plugin.adapters.canonical import Extras, LinearFactors
from moelora_plugin.adapters.shards.linear_shard import LinearShard, Slice, Slicing
from moelora_plugin.adapters.shards.packing import pack
from moelora_plugin.pool.arena import Pool
from moelora_plugin.pool.binding import Bindings
from moelora_plugin.pool.head_context import LogitsContext
from moelora_plugin.pool.linear_context import LinearContext
from moelora_plugin.pool.token_contexts import EmbeddingContext, NormContext
from moelora_plugin.pool.token_slots import TokenSlots

pytestmark = pytest.mark.parametrize("kernels", [TRITON, TORCH], ids=["triton", "torch"])
TOKENS = 13


class Layer:
    """A host's layer, with adapters 1, 2, ... and base taking turns in the batch."""

    adds_bias = True

    def __init__(self, shard, kind, adapters, kernels, device, weight=None, bias=None):
        self.weight, self._bias, shards = weight, bias, {"layer": shard}
        pool = Pool(shards, len(adapters), 2**16, shard.dtype, device)
        for slot, linears in enumerate(adapters):
            pool.place(slot, pack({}, shards, shard.dtype, linears=linears))
        slots = TokenSlots(TOKENS, device, len(adapters))
        self.turns = torch.arange(TOKENS, device=device) % (len(adapters) + 1)
        slots.update(self.turns.tolist(), range(1, len(adapters) + 1))
        self.bindings = Bindings(pool, slots, kernels)
        self.bindings.bind_linear("layer", self, Slicing(shard), 20, kind)

    def bind(self, context):
        self.context, context.base = context, self

    def multiply(self, x):
        return x @ self.weight.T

    def bias(self):
        return self._bias

    def sum_over_inputs(self, partial):
        return partial

    def check(self, out, each, dtype):
        """`each` has the whole output for base and for each adapter."""
        expected = torch.stack(each).to(out.device)[self.turns, range(TOKENS)]
        assert relative_error(each[0].to(out.device), expected) > 0.1
        errors = (out - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1).add(1e-9)
        assert errors.max() < 2 * tolerance(dtype)


def factors(rank, inputs, outputs, **extras):
    a, b = torch.randn(rank, inputs) / inputs**0.5, torch.randn(outputs, rank) / 3
    return LinearFactors(a, b, 0.7, "layer", extras=Extras(**extras))


@pytest.mark.parametrize("has_bias_inside", [True, False])
@pytest.mark.parametrize("seed", range(2))
def test_dora_biases_and_a_whole_weight(kernels, device, seed, has_bias_inside):
    torch.manual_seed(seed)
    dtype, pick = small_shape(device).dtype, random.Random(seed)
    inputs, outputs = pick.randint(3, 70), pick.randint(3, 70)
    order = tuple(pick.sample(range(outputs), outputs))  # as the host holds the rows
    weight, bias = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs)
    vector, whole = torch.rand(outputs) + 0.5, torch.randn_like(weight) / inputs**0.5
    dora = factors(5, inputs, outputs, magnitude=vector, bias=-bias)
    biased = factors(20, inputs, outputs, lora_bias=vector)
    others = factors(0, inputs, outputs, bias=vector), factors(0, inputs, outputs, weight=whole)
    adapters = [{"layer": one} for one in (dora, biased, *others, factors(3, inputs, outputs))]
    shard = LinearShard(range(inputs), (Slice(outputs, order),), (), dtype, takes_weight=True)
    held = [one[list(order)].to(device, dtype) for one in (weight, bias)]
    layer = Layer(shard, LinearContext, adapters, kernels, device, *held)
    layer.context.has_bias_inside = has_bias_inside
    layer.bindings.derive(range(len(adapters)))

    x = torch.randn(TOKENS, inputs)
    out = layer.multiply(given := x.to(device, dtype)) + held[1] * has_bias_inside
    layer.context.finish(None, given, out)
    first, second, *_, last = (weight + 0.7 * one["layer"].b @ one["layer"].a for one in adapters)
    first = first * (vector / first.norm(dim=1))[:, None]
    wanted = [(weight, bias), (first, -bias), (second, bias + 0.7 * vector), (weight, vector)]
    each = [(x @ w.T + b)[:, list(order)] for w, b in (*wanted, (whole, bias), (last, bias))]
    layer.check(out + held[1] * (not has_bias_inside), each, dtype)


@pytest.mark.parametrize("own", [range(24), range(8, 19)], ids=["whole", "one rank's"])
def test_embedding(kernels, device, own):
    torch.manual_seed(0)
    dtype, size, ids = small_shape(device).dtype, 1030, torch.randint(6, 21, (TOKENS,))
    weight, other, some = torch.randn(24, size), torch.randn(24, size), ids[::2].unique()
    adapters = [
        factors(18, 24, size),
        factors(0, 24, size, weight=other[:15]),  # cut short
        factors(2, 24, size, weight=other[some], tokens=some),
    ]
    shard = LinearShard(own, (Slice(size, range(size)),), (), dtype, tokens=own)
    layer = Layer(shard, EmbeddingContext, [{"layer": one} for one in adapters], kernels, device)
    is_own = ((ids >= own.start) & (ids < own.stop))[:, None]
    out = (weight[ids] * is_own).to(device, dtype)
    layer.context.add(ids.to(device, torch.int32), out)
    bases = weight, torch.cat([other[:15], weight[15:]]), weight.index_copy(0, some, other[some])
    changed = [base + 0.7 * (one.b @ one.a).T for base, one in zip(bases, adapters, strict=True)]
    layer.check(out, [one[ids] * is_own for one in (weight, *changed)], dtype)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_heads_replaced_rows(kernels, device, has_bias):
    torch.manual_seed(0)
    dtype, own, some = small_shape(device).dtype, range(10, 150), torch.arange(1, 160, 2)
    (weight, other), x = torch.randn(2, 160, 40) / 6, torch.randn(TOKENS, 40)
    bias = torch.randn(len(own)) * has_bias
    extras = {"weight": other}, {"weight": other[some], "tokens": some}, {"weight": other[:146]}
    adapters = [*({"layer": factors(0, 40, 160, **one)} for one in extras), {}]
    shard = LinearShard(range(40), (Slice(160, own),), (), dtype, tokens=own)
    layer = Layer(shard, LogitsContext, adapters, kernels, device)
    weights = weight, other, weight.index_copy(0, some, other[some]), other, weight
    each = [x @ one[10:150].T + bias for one in weights]
    padded = torch.nn.functional.pad(each[0], (0, 4), value=3).to(device, dtype)
    layer.context.replace_rows(x.to(device, dtype), padded, bias.to(padded) if has_bias else None)
    assert (padded[:, -4:] == 3).all() and (padded[layer.turns == 3, 136:140] < -9000).all()
    layer.check(padded[:, :136], [one[:, :136] for one in each], dtype)


@pytest.mark.parametrize(("offset", "heads"), [(0.0, ()), (1.0, (30,))])
def test_norm(kernels, device, offset, heads):
    torch.manual_seed(0)
    dtype, (base, trained) = small_shape(device).dtype, torch.rand(2, 36) + 0.5
    adapters = [{"layer": factors(0, 0, 36, weight=trained)}, {}]
    layer = Layer(LinearShard.whole(0, 36, dtype), NormContext, adapters, kernels, device)
    layer.context.module, layer.context.offset = torch.nn.RMSNorm(36), offset
    layer.context.module.weight.data = base.to(device)
    layer.bindings.derive([0, 1])
    normed = torch.randn(TOKENS, *heads, 36)
    each = [normed * (offset + weight) for weight in (base, trained, base)]
    out = each[0].to(device, dtype)
    layer.context.scale(out)
    layer.check(out, each, dtype)


@pytest.mark.parametrize("is_query", [True, False])
@pytest.mark.parametrize("decoded", [9, 70])
def test_absorbed_attention_takes_the_batchs_first_tokens(kernels, device, is_query, decoded):
    dtype, heads, latent, key, value = small_shape(device).dtype, 3, 136, 24, 40
    shape = LinearShape(latent, (heads * (key + value),), dtype)
    case = LinearCase.make(shape, [(5,), (0,), (70,)], device)
    case.batch(90)
    sizes = (key, latent) if is_query else (latent, value)
    # Head-major, and inside wider rows, as the host has them.
    x, out = (torch.randn(heads, decoded, n + 8, device=device).to(dtype) for n in sizes)
    before, (x, window) = out.clone(), (one.transpose(0, 1)[..., :-8] for one in (x, out))
    expected, slots = window.float().clone(), case.token_slots.slots[:decoded]
    for (slot, _), (a, b, scale) in case.factors.items():
        change = (scale * b.float() @ a.float()).view(heads, key + value, latent)
        change = change[:, :key] if is_query else change[:, key:].mT
        expected[slots == slot] += torch.einsum("thk,hkn->thn", x[slots == slot].float(), change)
    assert relative_error(window, expected) > 0.1
    kernels.absorb_tokens(case.layer, case.token_slots.groups, x, window, is_query)
    assert relative_error(window, expected) < tolerance(dtype)
    assert torch.equal(out[..., -8:], before[..., -8:])
