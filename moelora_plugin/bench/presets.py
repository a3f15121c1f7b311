"""The shapes that the benchmark knows."""

from dataclasses import dataclass

SLOTS = 8


@dataclass(frozen=True)
class Preset:
    experts: int
    top_k: int
    hidden: int
    width: int
    gpt_oss_style: bool = False  # interleaved, clamped SwiGLU, with biases

    @property
    def engine_layers(self) -> int:
        """As many as weigh what 24 Qwen3-30B-A3B layers do, so that two engines fit in 80 GB."""
        return max(1, 24 * 128 * 2048 * 768 // (self.experts * self.hidden * self.width))

    def adapter_elements(self, rank: int) -> int:
        """Of one expert. GPT-OSS trains gate and up as one projection, with one A."""
        return rank * ((2 if self.gpt_oss_style else 3) * self.hidden + 3 * self.width)


PRESETS = {
    "qwen3-30b-a3b": Preset(128, 8, 2048, 768),
    "gpt-oss-20b": Preset(32, 4, 2880, 2880, gpt_oss_style=True),
    "mixtral-8x7b": Preset(8, 2, 4096, 14336),
    "deepseek-v3-shard": Preset(256, 8, 7168, 256),  # one of eight tensor-parallel ranks
}
