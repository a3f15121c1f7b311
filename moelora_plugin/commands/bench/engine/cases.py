"""The traffic that the engine benchmark sends."""

import random
from dataclasses import dataclass
from typing import Literal

from moelora_plugin.commands.bench.presets import SLOTS, TOKEN_IDS

MAX_LENGTH = 4608
_LONGEST = 4  # times the median, for lengths that vary


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int
    adapter: int


@dataclass(frozen=True)
class Case:
    name: str
    figure: Literal["step", "first token", "total"]
    requests: int
    clients: int
    prompt: int  # the median, as is `new_tokens`
    new_tokens: int
    sigma: float = 0  # of the lengths' logarithms
    adapters: Literal["in turn", "zipf", "one"] = "in turn"

    def repeats(self, usual: int) -> int:
        """One client's turn is short, and shows every delay of the CPU."""
        return usual * (3 if self.clients == 1 else 1)

    def draw(self, seed: int) -> list[Request]:
        pick = random.Random(seed)

        def length(median: int) -> int:
            return max(1, round(median * min(_LONGEST, pick.lognormvariate(0, self.sigma))))

        adapters = {
            "in turn": [number % SLOTS for number in range(self.requests)],
            "zipf": pick.choices(
                range(SLOTS), [1 / n for n in range(1, SLOTS + 1)], k=self.requests
            ),
            "one": [0] * self.requests,
        }
        return [
            Request(
                pick.choices(range(TOKEN_IDS), k=length(self.prompt)), length(self.new_tokens), one
            )
            for one in adapters[self.adapters]
        ]


CASES = (
    *(Case(f"decode, batch {size}", "step", size, size, 32, 81) for size in (1, 8, 32, 128)),
    *(Case(f"first token, {size} tokens", "first token", 8, 1, size, 1) for size in (300, 1500)),
    Case("prefill, 64 x 1024", "total", 64, 64, 1024, 1),
    Case("chat", "total", 160, 48, 900, 54, sigma=0.5, adapters="zipf"),
    Case("rollout", "total", 256, 256, 256, 96, adapters="one"),
)
