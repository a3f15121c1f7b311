"""The stored results of the sweep, which tests/sweep writes."""

from importlib import resources
from typing import Literal

import msgspec

# "no effect": accepted, but merging it hardly moves the output.
Outcome = Literal["right", "refused", "no effect", "wrong"]
# How much of the model ran. docs/families.md explains each.
Method = Literal["whole", "stand-ins", "each layer", "not run"]
TOGETHER = "all together"
FILES = {"vllm": "sweep_result.json", "sglang": "sglang_sweep_result.json"}


class _Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Target(_Record, frozen=True):
    """Distances between logprobs."""

    outcome: Outcome
    distance: float | None = None  # from the same engine on the merged checkpoint
    from_peft: float | None = None
    effect: float | None = None  # of the merged checkpoint from the base
    cause: str = ""


class Run(_Record, frozen=True):
    release: str  # of the host
    method: Method = "not run"
    model_class: str = ""
    targets: dict[str, Target] = {}
    note: str = ""
    error: str = ""  # why the run did not finish

    @property
    def passed(self) -> bool:
        if self.error or self.named("wrong") or self.named("no effect"):
            return False
        return self.method == "not run" or TOGETHER in self.named("right")

    def named(self, outcome: Outcome) -> list[str]:
        return [name for name, one in self.targets.items() if one.outcome == outcome]


class Family(_Record, frozen=True):
    name: str
    architectures: list[str]  # the first one ran
    runs: dict[str, Run]  # by device


def decode(text: bytes) -> dict[str, Family]:
    return msgspec.json.decode(text, type=dict[str, Family])


def load(host: str = "vllm") -> dict[str, Family]:
    return decode(resources.files("moelora_plugin.compat").joinpath(FILES[host]).read_bytes())
