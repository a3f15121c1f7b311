"""The installed vLLM with one method renamed, as a later release might have it."""

from importlib.metadata import distribution
from pathlib import Path

# Among the last that moelora replaces, so most others would be patched by the time that it failed.
RENAMED = "load_lora_adapter"
_FILE = Path("vllm/entrypoints/openai/models/serving.py")


def with_a_renamed_method(folder):
    """Fills `folder`, for the front of PYTHONPATH. All but the one file are links."""
    site = Path(distribution("vllm").locate_file(""))
    for parent in reversed(_FILE.parents[:-1]):
        (folder / parent).mkdir(parents=True)
        for entry in (site / parent).iterdir():
            # Not the bytecode folders: the changed file's would be written into the real one.
            if entry.name != "__pycache__" and parent / entry.name not in (_FILE, *_FILE.parents):
                (folder / parent / entry.name).symlink_to(entry)
    source = (site / _FILE).read_text()
    (folder / _FILE).write_text(source.replace(f"def {RENAMED}(", "def load_adapter("))
    return folder
