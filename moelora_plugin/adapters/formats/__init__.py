"""The built-in readers of expert LoRA layouts."""

from moelora_plugin.adapters.formats.by_projection import PerExpert, Stacked
from moelora_plugin.adapters.formats.peft_fused import PeftFused
from moelora_plugin.adapters.reading import ExpertFormat
from moelora_plugin.hookspecs import hookimpl


@hookimpl
def moelora_adapter_formats() -> list[ExpertFormat]:
    return [PerExpert(), Stacked(), PeftFused()]
