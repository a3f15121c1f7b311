"""One MoE layer three times over, on the same weights: base, stock LoRA and moelora."""

from dataclasses import replace

import torch
from torch.nn.functional import pad
from vllm.config.lora import LoRAConfig
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext
from vllm.model_executor.layers.fused_moe.oracle import mxfp4

from moelora_kernels.kernel_set import TRITON
from moelora_kernels.moe.layer import BaseWeights, LayerShape, LoraLayer
from moelora_patches.vllm.drivers.bare_layer import BareLayer
from moelora_patches.vllm.drivers.host_weights import as_fp8, as_mxfp4
from moelora_patches.vllm.layers.stages import ExpertContext
from moelora_plugin.adapters.canonical import Factors, stacked
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.adapters.shards.packing import pack
from moelora_plugin.entry import apply_patches
from moelora_plugin.pool.arena import Pool
from moelora_plugin.pool.token_slots import TokenSlots
from moelora_plugin.tuning.plans import PlanTable


def as_served(shape: LayerShape, base_format: str) -> LayerShape:
    """With the weights and the padding that an engine would give it."""
    if base_format == "mxfp4":
        hidden, width = mxfp4.mxfp4_round_up_hidden_size_and_intermediate_size(
            mxfp4.Mxfp4MoeBackend.MARLIN, shape.hidden, shape.width
        )
        return replace(shape, hidden=hidden, width=width, weights="packed")
    return replace(shape, weights="fp8") if base_format == "fp8" else shape


def _stock_context(
    shape: LayerShape, adapter: list[Factors], slots: int, max_rank: int, punica: PunicaWrapperGPU
) -> MoELoRAContext:
    (*first_a, down_a), (*first_b, down_b) = (
        [pad(stacked(one.a), (0, 0, 0, max_rank - one.rank)) for one in adapter],
        [pad(stacked(one.b), (0, max_rank - one.rank)) for one in adapter],
    )
    if shape.activation.interleaved:
        # Stock's own best form for GPT-OSS: one slice, whose gate and up share an A.
        first_a, first_b = first_a[:1], [torch.stack(first_b, 2).flatten(1, 2)]

    def in_each_slot(factors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(factor.repeat(slots, 1, 1, 1) for factor in factors)

    return MoELoRAContext(
        w13_lora_a_stacked=in_each_slot(first_a),
        w13_lora_b_stacked=in_each_slot(first_b),
        w2_lora_a_stacked=in_each_slot([down_a]),
        w2_lora_b_stacked=in_each_slot([down_b]),
        adapter_enabled=torch.tensor([1] * slots + [0], dtype=torch.int32, device=down_a.device),
        max_loras=slots,
        top_k=shape.top_k,
        w13_num_slices=len(first_a),
        fully_sharded=False,
        tp_rank=0,
        tp_size=1,
        local_num_experts=shape.experts,
        punica_wrapper=punica,
        use_tuned_config=False,
    )


class Contenders:
    """Every slot holds its own copy of `adapter`. `base` is quantised as `shape.weights` says."""

    def __init__(
        self,
        shape: LayerShape,
        base: BaseWeights,
        adapter: list[Factors],
        slots: int,
        max_tokens: int,
        *,
        max_rank: int | None = None,
    ) -> None:
        apply_patches("vllm")
        device, rank = base.down.device, max_rank or adapter[0].rank
        activation = "swigluoai" if shape.activation.interleaved else "silu"
        quantised = None
        if shape.weights != "plain":  # FP8 as --quantization fp8 makes it
            quantised, _ = as_fp8(base, "tensor") if shape.weights == "fp8" else as_mxfp4(base)
        self.layers = {
            name: BareLayer(base, shape.top_k, activation, quantised=quantised)
            for name in ("base", "stock", "moelora")
        }
        self._slot_adapters = list(range(1, slots + 1))

        config = LoRAConfig(max_loras=slots, max_lora_rank=rank)
        self._punica = PunicaWrapperGPU(max_tokens, max_tokens, device, lora_config=config)
        stock = _stock_context(shape, adapter, slots, rank, self._punica)
        self.layers["stock"].experts.set_lora_context(stock)

        shards = {"moe": ExpertShard.whole(shape)}
        packed = pack({"moe": adapter}, shards, shape.dtype)
        pool = Pool(shards, slots, slots * len(packed.data), shape.dtype, device)
        for slot in range(slots):
            pool.place(slot, packed)
        self.token_slots = TokenSlots(max_tokens, device)
        # The rank limits that an engine started with --max-lora-rank alone has.
        layer = LoraLayer(shape, pool.arena, pool.tables["moe"], 2 * rank, rank)
        plans = PlanTable(shape, rank, max_tokens, device)
        self.context = ExpertContext(layer, self.token_slots, plans, TRITON)
        self.layers["moelora"].experts.set_lora_context(self.context)

    def assign(self, token_adapters: list[int]) -> None:
        self.token_slots.update(token_adapters, self._slot_adapters)
        mapping = LoRAMapping(tuple(token_adapters), tuple(token_adapters[:1]), is_prefill=True)
        self._punica.update_metadata(mapping, self._slot_adapters, len(self._slot_adapters) + 1, 1)
