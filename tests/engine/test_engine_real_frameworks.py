"""RL frameworks' own code, as installed, on real engines. `moelora compat --frameworks` runs it."""

import copy
import json
import os
import site
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import real_frameworks
import torch
from launching import PREFIX_CACHING, TIMEOUT_SECONDS, announcements, end, launch, tail
from parity import TOLERANCE, matches
from peft import PeftModel
from server import serve
from uv import find_uv_bin

from moelora_plugin.commands.compat.releases import uv
from moelora_plugin.compat import matrix
from moelora_plugin.demo.reference import score

pytestmark = pytest.mark.frameworks
FRAMEWORKS = {one.name: one for one in matrix.load("vllm").frameworks}
STEPS = "fused", "fused_again", "fused_once_more"
CHAT_TEMPLATE = "{% for one in messages %}{{ one.content }}>{% endfor %}"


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


@pytest.mark.parametrize("name", [name for name in FRAMEWORKS if name not in ("TRL", "SkyRL")])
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


def test_skyrls_server(toys, tmp_path):
    toy, program = toys("qwen3_moe"), (real_frameworks.__file__, install("SkyRL"), "--model")
    with serve(toy, "torch", (), tmp_path, program=program, **PREFIX_CACHING) as server:
        server.assert_moelora_serves()
        for case in toy.cases_of_one_prompt(STEPS, 18).values():
            sent = {"lora_name": "policy", "lora_path": case.path}
            assert server.request("/skyrl/v1/load_lora_adapter", **sent)[0] == 200
            status, answer = server.complete("policy", case.prompt)
            assert status == 200
            assert matches(case, answer)
            assert case.base_reference.distance(answer[1]) > 10 * TOLERANCE


def check_trainer(name, toy, folder, *server, **variables):
    """Each rollout must be as PEFT scores it with its step's weights, and not with older ones."""
    script, log = Path(__file__).with_name("real_trainers.py"), folder / "trainer.log"
    variables |= {"TEST_FRAMEWORK": install(name), "no_proxy": "127.0.0.1"}
    Path(toy.path, "chat_template.jinja").write_text(CHAT_TEMPLATE)
    process = launch([script, name, toy.path, folder, *server], "torch", log, variables, cwd=folder)
    try:
        assert process.wait(TIMEOUT_SECONDS) == 0, tail(log)
    finally:
        end(process)
    policies = [
        PeftModel.from_pretrained(copy.deepcopy(toy.model(None)), one)
        for one in sorted(folder.glob("step-*"))
    ]
    errors, changes = defaultdict(list), defaultdict(list)
    for line in (folder / "rollouts.jsonl").read_text().splitlines():
        step, prompt, tokens, logprobs = json.loads(line)
        own, older = (score(policies[at], prompt + tokens) for at in (step, max(0, step - 1)))
        # From a tie of the router on, rounding alone may choose another expert.
        is_certain = (own.router_margins > 0.005).cumprod(0).bool()[len(prompt) - 1 : -1]
        for reference, found in ((own, errors), (older, changes)):
            expected = reference.logprobs[len(prompt) - 1 :][range(len(tokens)), tokens]
            found[step] += (expected - torch.tensor(logprobs))[is_certain].abs().tolist()
    for step, found in sorted(errors.items()):
        print(f"{name}, step {step}: {max(found, default=0):.4f} from PEFT in {len(found)} tokens")
        assert all(error < TOLERANCE for error in found)
    # An asynchronous trainer may pass a step with few rollouts.
    assert sum(max(found, default=0) > 10 * TOLERANCE for found in changes.values()) >= 3
    return log


def test_trls_trainer_beside_a_server(toys, tmp_path):
    toy, variables = toys("qwen3_moe"), {"VLLM_SERVER_DEV_MODE": "1"}
    # The trainer reads /server_info, for which vLLM lists its packages with pip or uv.
    variables |= {"UV": "1", "PATH": os.pathsep.join([str(Path(find_uv_bin()).parent), os.defpath])}
    with serve(toy, "torch", (), tmp_path, variables, **PREFIX_CACHING) as server:
        url = f"http://127.0.0.1:{server.port}"
        check_trainer("TRL", toy, tmp_path, url, TRITON_INTERPRET="1")
        server.assert_moelora_serves()


def test_ms_swifts_trainer_with_an_engine_in_its_process(toys, tmp_path):
    log = check_trainer("ms-swift", toys("qwen3_moe"), tmp_path, VLLM_LOGGING_LEVEL="INFO")
    assert announcements(log)
