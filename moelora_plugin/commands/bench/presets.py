"""The shapes that the benchmark knows."""

from dataclasses import dataclass
from typing import Literal

SLOTS = 8
TOKEN_IDS = 3000  # within the vocabulary at any depth
BASE_FORMATS = ("bf16", "fp8", "mxfp4")
PEERS = ("lora_triton", "lora_cutedsl", "triton")  # SGLang's MoE runners that have LoRA in bf16


@dataclass(frozen=True)
class Preset:
    experts: int
    top_k: int
    hidden: int
    width: int
    gpt_oss_style: bool = False  # interleaved, clamped SwiGLU, with biases
    routed_scale: float = 1.0  # SGLang applies it inside the layer, and vLLM outside

    @property
    def engine_layers(self) -> int:
        """As many as weigh what 24 Qwen3-30B-A3B layers do, so that two engines fit in 80 GB."""
        return max(1, 24 * 128 * 2048 * 768 // (self.experts * self.hidden * self.width))

    def adapter_elements(self, rank: int) -> int:
        """Of one expert. GPT-OSS trains gate and up as one projection, with one A."""
        return rank * ((2 if self.gpt_oss_style else 3) * self.hidden + 3 * self.width)


PRESETS = {
    "qwen3-30b-a3b": Preset(128, 8, 2048, 768),
    "qwen3.5-35b-a3b": Preset(256, 8, 2048, 512),
    "gpt-oss-20b": Preset(32, 4, 2880, 2880, gpt_oss_style=True),
    "mixtral-8x7b": Preset(8, 2, 4096, 14336),
    "deepseek-v3-shard": Preset(256, 8, 7168, 256),  # one of eight tensor-parallel ranks
}
SGLANG_PRESETS = {name: one for name, one in PRESETS.items() if not one.gpt_oss_style} | {
    "llada2-mini": Preset(256, 8, 2048, 512, routed_scale=2.5)
}
HOST_PRESETS = {"vllm": PRESETS, "sglang": SGLANG_PRESETS}


@dataclass(frozen=True)
class Trunk:
    """The rest of a model, around its experts."""

    family: Literal["qwen3_moe", "gpt_oss"]
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    depth: int


QWEN3_TRUNK = Trunk("qwen3_moe", 32, 4, 128, 151936, 48)
GPT_OSS_TRUNK = Trunk("gpt_oss", 64, 8, 64, 201088, 24)


@dataclass(frozen=True)
class Model:
    name: str  # of the preset
    preset: Preset
    layers: int
    trunk: Trunk = QWEN3_TRUNK
    base: str = "bf16"  # one of BASE_FORMATS, "block-fp8" or "int4"

    @property
    def vocabulary(self) -> int:
        """Scaled with the depth, so that the head keeps its share of a step."""
        return self.trunk.vocabulary * self.layers // self.trunk.depth // 64 * 64

    @property
    def attention_sizes(self) -> dict[str, tuple[int, int]]:
        """Inputs and outputs, by projection."""
        hidden, trunk = self.preset.hidden, self.trunk
        queries, keys = trunk.heads * trunk.head_size, trunk.kv_heads * trunk.head_size
        return {
            "q_proj": (hidden, queries),
            "k_proj": (hidden, keys),
            "v_proj": (hidden, keys),
            "o_proj": (queries, hidden),
        }

    def attention_elements(self, rank: int) -> int:
        """Of an adapter, in one layer."""
        return rank * sum(map(sum, self.attention_sizes.values()))
