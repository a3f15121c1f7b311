"""What the demo found, as text and as JSON."""

from dataclasses import asdict, dataclass
from typing import Any

from moelora_plugin.settings import HOSTS

TOLERANCE = 0.02


@dataclass(frozen=True)
class Answer:
    model: str
    prompt: str
    output: str
    distance: float  # the largest difference from PEFT's logprobs


@dataclass(frozen=True)
class Report:
    device: str
    moe_layers: int
    moelora_layers: int
    answers: list[Answer]
    host: str = "vllm"

    @property
    def served_by_moelora(self) -> bool:
        return 0 < self.moelora_layers == self.moe_layers

    @property
    def passed(self) -> bool:
        return self.served_by_moelora and all(a.distance <= TOLERANCE for a in self.answers)

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"tolerance": TOLERANCE, "passed": self.passed}

    def as_text(self) -> str:
        rows = [
            f"  {answer.model:8}{answer.prompt:10}{answer.output:10}{answer.distance:.4f}"
            for answer in self.answers
        ]
        return "\n".join(
            [
                f"One batch through {HOSTS[self.host]} on {self.device}:",
                "",
                f"  {'model':8}{'prompt':10}{'output':10}distance from PEFT",
                *rows,
                "",
                self._verdict(),
            ]
        )

    def _verdict(self) -> str:
        served = f"moelora served {self.moelora_layers} of {self.moe_layers} MoE layers"
        if not self.served_by_moelora:
            return f"FAILED: {served}. If {self.host.upper()}_PLUGINS is set, add moelora to it."
        if not self.passed:
            return f"FAILED: {served}, but logprobs are over {TOLERANCE} from float32 PEFT."
        return f"OK: {served}, and logprobs are within {TOLERANCE} of float32 PEFT."
