"""Find the base model and the dtype that a command was asked for."""

from collections.abc import Mapping
from typing import Any

import torch

from moelora_plugin.commands.config_model import ConfigModel
from moelora_plugin.commands.packages import require
from moelora_plugin.errors import SetupError


def find_model(given: str | None, fields: Mapping[str, Any]) -> ConfigModel:
    """The model that the user gave, else the one in the adapter's config."""
    require("Reading a model's config", "transformers")
    if given is not None:
        return ConfigModel(given)
    named = fields.get("base_model_name_or_path")
    if not named or not isinstance(named, str):
        raise SetupError("The adapter does not name its base model. Give it with --model.")
    try:
        return ConfigModel(named)
    except SetupError as error:
        raise SetupError(
            f"The adapter's base model, {named[:200]!r}, cannot be read from here. "
            "Give it with --model."
        ) from error


def serving_dtype(name: str, model: ConfigModel | None) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    own = model and (model.config.dtype or model.config.get_text_config().dtype)
    return torch.float16 if own is torch.float16 else torch.bfloat16


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
