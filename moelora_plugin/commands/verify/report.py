"""What `verify` found, as text and as JSON."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from moelora_plugin.commands.verify.comparison import Comparison
from moelora_plugin.settings import HOSTS
from moelora_plugin.terminal import printable, table


@dataclass(frozen=True)
class Report:
    host: str
    device: str
    dtype: str
    reference_dtype: str
    why_not_peft: str | None  # None if PEFT is the reference
    prompts: int
    tokens: int
    comparison: Comparison
    mean_logprob: dict[str, dict[str, float]]  # engine or reference, then base or adapted
    warnings: list[str]

    @property
    def passed(self) -> bool:
        return self.comparison.failure is None

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        fields |= fields.pop("comparison") | {
            "allowed": self.comparison.allowed,
            "reference": "merged" if self.why_not_peft else "peft",
            "failure": self.comparison.failure,
            "passed": self.passed,
        }
        return json.loads(json.dumps(fields), parse_constant=lambda _: None)  # JSON has no NaN

    def _verdict(self) -> str:
        if failure := self.comparison.failure:
            return f"FAILED: {failure}"
        if self.why_not_peft:
            return f"OK: this checks the engine, but not the reading: {self.why_not_peft}."
        return "OK: the engine applies the adapter as PEFT does."

    def as_text(self) -> str:
        found = self.comparison
        reference = "moelora's reading merged into transformers" if self.why_not_peft else "PEFT"
        facts = [
            ("engine", f"{HOSTS[self.host]} with moelora on {self.device}, {self.dtype}"),
            ("reference", f"{reference}, {self.reference_dtype}"),
            ("scored", f"{self.tokens} tokens in {self.prompts} prompts"),
        ]
        distances = [
            ("distance", f"{found.distance:.4f}", f"with the adapter; {found.allowed:.4f} allowed"),
            ("noise floor", f"{found.noise_floor:.4f}", "the base model alone"),
            ("adapter's effect", f"{found.effect:.4f}", f"{found.engine_effect:.4f} in the engine"),
        ]
        means = [
            (side, f"{mean['base']:.4f}", f"{mean['adapted']:.4f}")
            for side, mean in self.mean_logprob.items()
        ]
        lines = [*table(facts), "", *table(distances), ""]
        lines += [*table([("mean logprob", "base", "with the adapter"), *means]), ""]
        lines += [*(f"Warning: {sentence}" for sentence in self.warnings), self._verdict()]
        return "\n".join(map(printable, lines))
