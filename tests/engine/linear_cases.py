"""Our classes on the host's real linear layers, beside PEFT's layers with the same weights.

Each rank of the current tensor-parallel group builds the same whole weights, and checks its share.
"""

import functools
from dataclasses import dataclass

import torch
from peft import LoraConfig, inject_adapter_in_model

from moelora_patches.vllm.versions.release import since
from moelora_plugin.adapters.canonical import LinearFactors
from moelora_plugin.adapters.ranks import RankLimits
from moelora_plugin.adapters.shards.packing import largest_adapter, pack
from moelora_plugin.pool.arena import Pool
from moelora_plugin.pool.token_slots import TokenSlots

INPUTS, MAX_RANK, TOLERANCE = 64, 8, 3e-3
RANKS = (MAX_RANK, 1, 3)  # of each slot's adapter; the last adapts only the layer's last module
_QKV = {"head_size": 16, "total_num_heads": 4}
_FOUR = {"output_sizes": [16, 16, 32, 8]}


@dataclass(frozen=True)
class Kind:
    ours: str
    host: str
    options: dict
    modules: dict  # the trainer's, with their outputs
    parts: tuple = ()  # what the host merges, if not just `modules`
    host_shards: tuple = ()  # the id and size of each piece that the host's loader takes


def _column(**options):
    options = {"output_size": 48, **options}
    return Kind("ColumnParallelLinear", "ColumnParallelLinear", options, {"whole": 48})


def _row(**options):
    options = {"output_size": 48, **options}
    return Kind("RowParallelLinear", "RowParallelLinear", options, {"whole": 48})


def _merged(ours, options, **modules):
    shards = tuple(enumerate(options["output_sizes"]))
    return Kind(ours, "MergedColumnParallelLinear", options, modules, host_shards=shards)


def _qkv(ours, keys, modules, parts=(), v_head_size=16):
    options = {**_QKV, "total_num_kv_heads": keys, "v_head_size": v_head_size}
    shards = ("q", 64), ("k", 16 * keys), ("v", v_head_size * keys)
    return Kind(ours, "QKVParallelLinear", options, modules, parts, shards)


_MERGED, _VARIABLE = "MergedColumnParallelLinear", "MergedColumnParallelLinearVariableSlice"
KINDS = {
    "column": _column(),
    "column, gathered": _column(gather_output=True),
    "column, not parallel": _column(disable_tp=True),
    "merged": _merged(_MERGED, {"output_sizes": [32, 16]}, gate=32, up=16),
    "merged, padded": _merged(_MERGED, {"output_sizes": [32, 4], "padding_size": 4}, a=32, b=4),
    "merged, one tensor": _merged("ColumnParallelLinear", {"output_sizes": [32, 16]}, whole=48),
    "merged, a part over three slices": _merged(_MERGED, _FOUR, qkv=64, z=8),
    "variable, one tensor": _merged(_VARIABLE, _FOUR, whole=72),
    "variable, four tensors": _merged(_VARIABLE, _FOUR, a=16, b=16, c=32, d=8),
    "qkv, one tensor": _qkv("QKVParallelLinear", 1, {"whole": 96}),
    "qkv": _qkv("MergedQKVParallelLinear", 2, {"q": 64, "k": 32, "v": 16}, v_head_size=8),
    "qkv, one kv head": _qkv("MergedQKVParallelLinear", 1, {"q": 64, "k": 16, "v": 16}),
    "qkv, trained whole": _qkv("MergedQKVParallelLinear", 1, {"whole": 96}, ("q", "k", "v")),
    "qkv, v is k": _qkv("MergedQKVParallelLinear", 2, {"q": 64, "k": 32}, ("q", "k", "k")),
    "row": _row(),
    "row, whole input": _row(input_is_parallel=False),
    "row, not reduced": _row(reduce_results=False, bias=False),
    "replicated": Kind("ReplicatedLinear", "ReplicatedLinear", {"output_size": 1}, {"whole": 1}),
    "router": Kind(
        "ReplicatedLinear",
        "GateLinear",
        {"output_size": 8, "out_dtype": torch.float32, "bias": False},
        {"whole": 8},
    ),
}
for _kind, _first in (("router", "0.17"), ("merged, padded", "0.35")):
    if not since(_first):
        del KINDS[_kind]


def _trained(kind):
    """PEFT's model, with an adapter for each slot."""
    has_bias = kind.options.get("bias", True)
    model = torch.nn.ModuleDict(
        {name: torch.nn.Linear(INPUTS, size, has_bias) for name, size in kind.modules.items()}
    )
    for slot, rank in enumerate(RANKS):
        targets = list(kind.modules)[-1 if slot == len(RANKS) - 1 else 0 :]
        config = LoraConfig(r=rank, lora_alpha=2.5, target_modules=targets, use_rslora=True)
        config.init_lora_weights = False
        inject_adapter_in_model(config, model, str(slot))
        vars(model).pop("peft_config")  # or PEFT warns of the next
    return model.half().float().eval().requires_grad_(False)


def _host_layer(kind, modules, device):
    from vllm.model_executor.layers import linear

    if kind.host == "GateLinear":
        from vllm.model_executor.layers.fused_moe.router import gate_linear as linear

    host_class = getattr(linear, kind.host)
    with torch.device(device):
        layer = host_class(INPUTS, params_dtype=torch.float16, **kind.options)
    for name, parameter in layer.named_parameters():
        whole = torch.cat([getattr(module.base_layer, name) for module in modules]).half()
        if not kind.host_shards:
            parameter.weight_loader(parameter, whole)
        first = 0
        for shard, size in kind.host_shards:
            parameter.weight_loader(parameter, whole[first : first + size], shard)
            first += size
    return layer


@functools.cache
def _other_method(plain):
    return type("OtherMethod", (plain,), {})


class LinearCase:
    def __init__(
        self, name, kernels, device="cpu", *, is_fully_sharded=False, max_tokens=64, is_plain=True
    ):
        """Unless it `is_plain`, the layer's method is unknown to us, as a quantised one is."""
        from vllm.config.lora import LoRAConfig
        from vllm.lora.utils import from_layer

        from moelora_kernels.linear.layer import LinearLora
        from moelora_patches.vllm.layers.linear.ops import LinearContext
        from moelora_patches.vllm.layers.linear.slicing import slice_layer

        torch.manual_seed(0)
        self.kind, self.device = KINDS[name], torch.device(device)
        kind, model = self.kind, _trained(self.kind)
        parts = kind.parts or tuple(kind.modules)
        self.modules = [model[part] for part in (["whole"] if "whole" in model else parts)]
        self.base = _host_layer(kind, self.modules, device)
        if not is_plain:
            self.base.quant_method.__class__ = _other_method(type(self.base.quant_method))
        config = LoRAConfig(
            max_lora_rank=MAX_RANK, max_loras=len(RANKS), fully_sharded_loras=is_fully_sharded
        )
        self.layer = from_layer(self.base, len(RANKS), config, list(parts))
        assert type(self.layer).__module__.startswith("moelora_patches.")
        assert type(self.layer).__name__ == f"{kind.ours}WithLoRA"

        self.slicing = slice_layer(self.base, parts if len(parts) > 1 else (), is_fully_sharded)
        shards = {"whole": self.slicing.shard}
        elements = len(RANKS) * largest_adapter(shards, RankLimits(0, 0), MAX_RANK)
        self.pool = Pool(shards, len(RANKS), elements, torch.float16, self.device)
        for slot in map(str, range(len(RANKS))):
            linears = {
                part: LinearFactors(
                    one.lora_A[slot].weight, one.lora_B[slot].weight, one.scaling[slot], part
                )
                for part, one in model.items()
                if slot in one.lora_A
            }
            self.pool.place(int(slot), pack({}, shards, torch.float16, linears=linears))
        self.token_slots = TokenSlots(max_tokens, self.device, len(RANKS))
        lora = LinearLora(
            shards["whole"].shape, self.pool.arena, self.pool.tables["whole"], MAX_RANK
        )
        self.context = LinearContext(lora, self.slicing, self.token_slots, kernels)
        self.layer.bind(self.context)

    def batch(self, tokens, slots=(0, 1, 2, -1)):
        """A whole input. Its tokens take turns with `slots`, where -1 is the base model."""
        self._slots = torch.tensor(slots).repeat(tokens)[:tokens]
        self.token_slots.update((self._slots + 1).tolist(), range(1, len(RANKS) + 1))
        return torch.randn(tokens, INPUTS).half().to(self.device)

    def own_input(self, x):
        is_cut = getattr(self.base, "input_is_parallel", False)
        return x.chunk(self.base.tp_size, -1)[self.base.tp_rank] if is_cut else x

    def _peft(self, x, slot):
        for module in self.modules:
            module.set_adapter([] if slot < 0 else str(slot), inference_mode=True)
        return torch.cat([module(x) for module in self.modules], 1)

    def _own_output(self, whole):
        """Which outputs this rank holds is found from the host's weights, not from our slicing."""
        if self.kind.host == "RowParallelLinear" or getattr(self.base, "gather_output", False):
            return whole
        weights = torch.cat([module.base_layer.weight for module in self.modules])
        same = (self.base.weight.float().cpu()[:, None] == weights).all(2)
        return whole[:, same.int().argmax(1)] * same.any(1)  # padding matches no row

    def check(self, out, x):
        from vllm.distributed import tensor_model_parallel_all_reduce

        if not getattr(self.base, "reduce_results", True):
            out = tensor_model_parallel_all_reduce(out)
        x, out = x.float().cpu(), out.float().cpu()
        by_slot = torch.stack([self._own_output(self._peft(x, s)) for s in (*range(3), -1)])
        base, expected = by_slot[-1], by_slot[self._slots, torch.arange(len(x))]
        assert (out - expected).abs().max() < TOLERANCE * expected.abs().max()
        for slot in set(self._slots.tolist()) - {-1}:
            moved = (out - base)[self._slots == slot].abs().max()
            assert moved > 10 * TOLERANCE * expected.abs().max()


def check_every_kind(worker):
    """In an engine's worker. Returns the kinds whose ranks each hold a part of both factors."""
    from vllm.config import set_current_vllm_config

    from moelora_kernels.kernel_set import TORCH

    cut = []
    with set_current_vllm_config(worker.vllm_config), torch.no_grad():
        for name in KINDS:
            for is_fully_sharded in (False, True):
                if is_fully_sharded and name.startswith("variable"):  # the host has no such form
                    continue
                case = LinearCase(name, TORCH, is_fully_sharded=is_fully_sharded)
                x = case.batch(24)
                try:
                    case.check(case.layer(case.own_input(x))[0], x)
                except AssertionError as error:
                    raise AssertionError(f"{name}, {is_fully_sharded=}") from error
                cut += [name] if case.slicing.is_reduced else []
    return cut
