"""Checks of the tuned configs."""

from importlib import metadata
from pathlib import Path

from moelora_plugin import settings
from moelora_plugin.commands.doctor.finding import Finding
from moelora_plugin.tuning import store

_CHECK = "tuned configs"


def _configs(folder: Path, card: str = "*") -> list[Path]:
    """Not those that the tuner writes for vLLM's own GEMMs."""
    return sorted(folder.glob(f"{card}/e*-k*-r*.json"))


def _complaint(path: Path) -> str | None:
    try:
        saved = store.read_json(path)
        store.entries_of(saved)
    except store.DamagedFileError as error:
        return f"{str(path)!r} is ignored ({error}). Delete it, or run `moelora tune` again."
    versions = saved.get("versions")
    tuned_on = versions.get("triton") if isinstance(versions, dict) else None
    if tuned_on and not any(
        one.version == tuned_on for one in metadata.distributions(name="triton")
    ):
        return f"{str(path)!r} was tuned on Triton {tuned_on}. Run `moelora tune` again."
    return None


def check(card: str | None) -> list[Finding]:
    """Only warnings: without a config, the rule serves."""
    folder = settings.config_folder()
    try:
        if folder.exists():
            next(folder.iterdir(), None)  # glob would hide the error
    except OSError as error:
        message = f"{str(folder)!r} cannot be read ({error.strerror}). Set MOELORA_CONFIG_DIR."
        return [Finding(_CHECK, "warning", message)]
    if complaints := [text for path in _configs(folder) if (text := _complaint(path))]:
        return [Finding(_CHECK, "warning", text) for text in complaints]
    count = len(_configs(folder, store.card_folder(card) if card else "*"))
    return [Finding(_CHECK, "ok", f"{count} in {str(folder)!r}, for {card or 'any GPU'}")]
