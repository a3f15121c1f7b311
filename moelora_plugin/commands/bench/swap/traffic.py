"""Seeded requests over many adapters, of which a few are popular."""

import random
from dataclasses import dataclass

from moelora_plugin.commands.bench.engine.cases import Request
from moelora_plugin.commands.bench.presets import TOKEN_IDS


@dataclass(frozen=True)
class Traffic:
    adapters: int = 64
    ranks: tuple[int, ...] = (8, 16, 32, 64)
    clients: int = 128  # each sends its next request when the last is answered
    requests: int = 384
    prompt: int = 64
    new_tokens: tuple[int, int] = (32, 96)  # the least and the most

    @property
    def longest(self) -> int:
        return self.prompt + self.new_tokens[1]

    @property
    def adapter_ranks(self) -> list[int]:
        return [self.ranks[index % len(self.ranks)] for index in range(self.adapters)]

    def draw(self, seed: int) -> list[Request]:
        """The n-th adapter has weight 1/n. The seed also orders them, so no rank is favoured."""
        pick = random.Random(seed)
        order = pick.sample(range(self.adapters), self.adapters)
        weights = [1 / place for place in range(1, self.adapters + 1)]
        tokens = range(TOKEN_IDS)
        return [
            Request(pick.choices(tokens, k=self.prompt), pick.randint(*self.new_tokens), adapter)
            for adapter in pick.choices(order, weights, k=self.requests)
        ]
