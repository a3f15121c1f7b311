"""vLLM's torch LoRA for linear layers, made to agree with its Triton kernels before 0.34."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class TorchPunicaWrapper(PunicaWrapperCPU):
    """Before 0.33 the inherited methods read slot -1, which means no adapter, as the last slot."""

    def add_shrink(self, y: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        super().add_shrink(y, *args, **kwargs)
        for shrunk in y:
            shrunk[self.token_lora_indices < 0] = 0

    def add_lora_embedding(self, y: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> None:
        x = x.masked_fill(self.token_lora_indices[:, None] < 0, 0)
        super().add_lora_embedding(y, x, *args, **kwargs)

    def add_lora_logits(
        self, y: Tensor, x: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float, **kwargs: Any
    ) -> None:
        # Model Runner V1 maps only the sampled rows, even when it asks for a prompt's logits.
        for row, slot in enumerate(self.sampler_indices[: len(x)].tolist()):
            if slot >= 0:
                delta = lora_b[slot, 0].float() @ (lora_a[slot, 0].float() @ x[row].float())
                width = min(len(delta), y.shape[-1])
                y[row, :width] += scale * delta[:width]
