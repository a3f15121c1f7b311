"""What a reader of one layout gets, and what it gives back."""

from dataclasses import dataclass, field
from typing import Protocol

from moelora_plugin.adapters.canonical import ExpertGeometry, Factors
from moelora_plugin.adapters.config.peft_config import PeftConfig
from moelora_plugin.adapters.tensor_keys import SavedModule


@dataclass
class Findings:
    """What the readers took a file to be, and why. Each sentence is kept once."""

    layouts: dict[str, list[str]] = field(default_factory=dict)  # with the evidence for each
    warnings: list[str] = field(default_factory=list)  # from other packages' readers

    def layout(self, name: str, *evidence: str) -> None:
        self.layouts[name] = list(dict.fromkeys([*self.layouts.get(name, ()), *evidence]))

    def warn(self, sentence: str) -> None:
        if sentence not in self.warnings:
            self.warnings.append(sentence)


@dataclass(frozen=True)
class Context:
    geometry: ExpertGeometry
    config: PeftConfig
    findings: Findings


class ExpertFormat(Protocol):
    def claims(self, module: SavedModule) -> bool: ...

    def read(self, modules: list[SavedModule], context: Context) -> list[Factors]:
        """The factors of one layer, from all of its modules that this format claims."""
