"""The built-in readers of expert LoRA layouts."""

from moelora_plugin.adapters.formats.interface import ExpertFormat
from moelora_plugin.adapters.formats.peft_fused import PeftFused
from moelora_plugin.adapters.formats.per_expert import PerExpert, UnslothPerExpert
from moelora_plugin.adapters.formats.stacked import SharedBesideIndexed, Stacked
from moelora_plugin.hookspecs import hookimpl


@hookimpl(trylast=True)
def moelora_adapter_formats() -> list[ExpertFormat]:
    return [PerExpert(), UnslothPerExpert(), Stacked(), SharedBesideIndexed(), PeftFused()]
