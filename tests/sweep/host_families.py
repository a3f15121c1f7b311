"""vLLM's architectures that take LoRA and may have experts. From its source: importing is slow."""

import importlib.util
import re
from collections import defaultdict
from pathlib import Path

_CLASS = re.compile(r"^class (\w+)\(([^)]*)\)", re.MULTILINE)
_ENTRY = re.compile(r'"(\w+)": \(\s*"([\w.]+)",\s*"(\w+)",?\s*\)')
# A multimodal model may build whichever language model its config names.
_EXPERTS = re.compile(r"Mo[Ee]|init_vllm_registered_model")


def candidates():
    package = Path(importlib.util.find_spec("vllm").origin).parent
    older = package / "model_executor" / "models"
    bases, with_experts = defaultdict(set), set()
    for path in (*older.rglob("*.py"), *(package / "models").rglob("*.py")):
        text = path.read_text()
        # The Transformers backend has a class of its own for models with experts.
        is_backend = path.parent.name == "transformers"
        has_experts = path.stem != "interfaces" and not is_backend and _EXPERTS.search(text)
        for name, inherited in _CLASS.findall(text):
            bases[name].update(re.findall(r"\w+", inherited))
            if has_experts or re.search("Mo[Ee]", name):
                with_experts.add(name)

    def lineage(name):
        return {name}.union(*(lineage(one) for one in bases[name] - {name}))

    return {
        architecture
        for architecture, _, name in _ENTRY.findall((older / "registry.py").read_text())
        if "SupportsLoRA" in (classes := lineage(name)) and classes & with_experts
    }
