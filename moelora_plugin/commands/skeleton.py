"""Build a transformers model from its config alone: no weights, no GPU and no remote code."""

import os
from pathlib import Path
from typing import Any

import torch

from moelora_plugin.commands.packages import require
from moelora_plugin.errors import SetupError
from moelora_plugin.terminal import cause


def model_source(name: str) -> str:
    """A folder or a hub id. The path of a config.json stands for its folder."""
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path) and path.name == "config.json":
        return str(path.parent)
    return str(path) if os.path.exists(path) else name


def _read_config(source: str, asker: str) -> Any:
    from transformers import AutoConfig

    is_path = os.path.exists(source) or source.startswith((".", "/", "~"))
    if is_path and not os.path.isfile(os.path.join(source, "config.json")):
        raise SetupError(f"There is no config.json in {source!r}. Give {asker} the model's folder.")
    try:
        return AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # transformers and the Hub have many kinds
        raise SetupError(
            f"transformers cannot read the config of {source!r} ({cause(error)}). Give {asker} "
            "the folder or hub id of a model that transformers knows without remote code."
        ) from error


def _model_class(config: Any) -> Any:
    """The class that the checkpoint was saved from, which decides how modules are named."""
    import transformers

    for name in config.architectures or ():
        if getattr(getattr(transformers, name, None), "config_class", None) is type(config):
            return getattr(transformers, name)
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def build_skeleton(source: str, asker: str) -> Any:
    require("Reading a model's config", "transformers")
    import transformers

    if int(transformers.__version__.partition(".")[0]) < 5:
        raise SetupError('Reading a model\'s config needs: pip install "transformers>=5".')
    transformers.logging.set_verbosity_error()  # its advice on kernels is for models that run
    config = _read_config(source, asker)
    try:
        with torch.device("meta"):
            return _model_class(config)(config)
    except Exception as error:
        raise SetupError(
            f"transformers cannot build a language model from the config of {source!r} "
            f"({cause(error)}). Give {asker} the adapter's base model, or upgrade transformers."
        ) from error
