"""Hand an adapter's own tensors to PEFT, where PEFT gives them the meaning that they have."""

import copy
import warnings
from importlib.metadata import version
from typing import Any

from packaging.version import Version
from peft import LoraConfig, PeftModel, set_peft_model_state_dict

from moelora_plugin.adapters.formats.writers import peft_swaps
from moelora_plugin.adapters.loading import Adapter
from moelora_plugin.adapters.storage.files import SavedAdapter
from moelora_plugin.commands.config_model import ConfigModel
from moelora_plugin.terminal import cause


def with_peft(model: Any, saved: SavedAdapter) -> Any:
    """Changes `model`. Raises unless PEFT finds a place for each factor, and fills each place."""
    with warnings.catch_warnings(action="ignore"):  # on unknown fields and layer types
        fields = copy.deepcopy(saved.fields) | {"peft_type": "LORA", "lora_dropout": 0.0}
        adapted = PeftModel(model, LoraConfig.from_peft_type(**fields))
        result = set_peft_model_state_dict(adapted, dict(saved.tensors))
    if result.unexpected_keys:
        raise ValueError(f"it has no place for {result.unexpected_keys[0]}")
    if missing := [key for key in result.missing_keys if ".lora_" in key]:
        raise ValueError(f"it also expects {missing[0]}")
    return adapted.eval()


def why_not_peft(saved: SavedAdapter, adapter: Adapter, model: ConfigModel) -> str | None:
    """Decided before any scoring, so that a misreading of ours cannot choose its own judge."""
    swaps = peft_swaps(model.family, Version(version("peft")))
    fused = f"fused, {'swapped' if swaps else 'straight'}"
    for layout in adapter.findings.layouts:
        if layout not in ("per expert", fused, f"{fused}, rank-major"):
            return f"PEFT does not read the layout {layout!r}"
    if "per expert" in adapter.findings.layouts:
        for field in ("use_rslora", "rank_pattern", "alpha_pattern"):
            if saved.fields.get(field):
                return f"PEFT does not keep {field} as it fuses per-expert factors"
    try:
        with_peft(copy.deepcopy(model.skeleton), saved)
    except Exception as error:  # PEFT and torch have many kinds
        return f"PEFT does not load the file ({cause(error)})"
    return None
