"""RL frameworks' own code, as installed, on real engines. `moelora compat --frameworks` runs it."""

import dataclasses
import site
import sys
from functools import partial
from pathlib import Path

import pytest
import real_frameworks
from launching import PREFIX_CACHING
from parity import TOLERANCE, assert_matches_peft, matches
from server import serve

from moelora_plugin.commands.compat.releases import uv
from moelora_plugin.compat import matrix

pytestmark = pytest.mark.frameworks
FRAMEWORKS = {one.name: one for one in matrix.load("vllm").frameworks}
STEPS = "fused", "fused_again", "fused_once_more"


def install(name):
    """To a folder that goes last on the path, so that the engine's own packages win."""
    framework = FRAMEWORKS[name]
    folder = Path(sys.prefix, "frameworks", "+".join(framework.packages))
    if not (ready := folder / "ready").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (without := folder / "overrides.txt").write_text("torch; python_version < '3'")
        into = "pip", "install", "--python", sys.executable, "--target", folder
        uv(*into, "--override", without, *framework.needs)
        uv(*into, "--no-deps", *framework.packages)
        ready.touch()
    return str(folder)


@pytest.mark.parametrize("name", [name for name in FRAMEWORKS if name != "TRL"])
def test_three_updates_in_the_trainers_process(toys, start, name):
    toy = toys("qwen3_moe")
    cases = list(toy.cases_of_one_prompt(STEPS, 18).values())  # so that stale blocks would show
    folders, prompts = [case.path for case in cases], [case.prompt for case in cases]
    drive = partial(real_frameworks.drive, name, folders, prompts)
    add_to_path = partial(site.addsitedir, install(name))
    options = {"max_loras": 1, "before": add_to_path, "instead": drive, **PREFIX_CACHING}
    with start(toy, "torch", **options) as engine:
        answers = engine.result
    for case, answer in zip(cases, answers, strict=True):
        print(f"{name}: {case.reference.distance(answer[1]):.4f} from PEFT")
        assert [matches(other, answer) for other in cases] == [other is case for other in cases]
        assert case.base_reference.distance(answer[1]) > 10 * TOLERANCE


def test_trls_client_of_a_server(toys, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, install("TRL")])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    from trl.generation.async_vllm_client import AsyncVLLMClient

    toy = toys("qwen3_moe")
    with serve(toy, "torch", (), tmp_path, **PREFIX_CACHING) as server:
        client = AsyncVLLMClient(f"http://127.0.0.1:{server.port}")
        for step, case in enumerate(toy.cases_of_one_prompt(STEPS, 18).values()):
            client.load_lora_adapter(f"policy-v{step}", case.path)
            client.unload_lora_adapter(f"policy-v{step - 1}")
            assert_matches_peft(server, [dataclasses.replace(case, adapter=f"policy-v{step}")])
        assert server.models() == {"base", "policy-v2"}
