"""The distances between two sets of scores, and the rule that they must meet."""

import math
from dataclasses import dataclass

import torch

from moelora_plugin.commands.verify.engine import Scores

_KEPT = 0.9  # of the tokens; rounding sends a few to other experts, which moves them far
_NOISE_MARGIN = 3
_SHARE_OF_EFFECT = 0.02  # a strong adapter makes the model more sensitive to rounding
_LEAST_EFFECT = 1e-3


def _distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    differences = (ours - theirs).abs().sort().values
    if not differences.isfinite().all():
        return math.nan
    return float(differences[: math.ceil(_KEPT * len(differences))].mean())


@dataclass(frozen=True)
class Comparison:
    distance: float  # engine from reference, with the adapter
    noise_floor: float  # engine from reference, without it
    effect: float  # reference with the adapter from reference without
    engine_effect: float

    @classmethod
    def of(cls, engine: Scores, reference: Scores) -> "Comparison":
        return cls(
            _distance(engine.adapted, reference.adapted),
            _distance(engine.base, reference.base),
            _distance(reference.adapted, reference.base),
            _distance(engine.adapted, engine.base),
        )

    @property
    def allowed(self) -> float:
        """An engine that ignores the adapter is about `effect` away, so never over half of it."""
        rounding = _NOISE_MARGIN * self.noise_floor + _SHARE_OF_EFFECT * self.effect
        return min(rounding, self.effect / 2)

    @property
    def failure(self) -> str | None:
        if math.isnan(self.distance + self.noise_floor + self.effect):
            return "Some logprobs are not finite. If the dtype is float16, try --dtype bfloat16."
        if self.effect < max(_NOISE_MARGIN * self.noise_floor, _LEAST_EFFECT):
            return (
                "The adapter moves the output too little to tell it from rounding. Check that it "
                "was trained, give --prompts text like its training data, or use a finer --dtype."
            )
        if self.distance > self.allowed:
            return "The engine does not apply the adapter as the reference does."
        return None
