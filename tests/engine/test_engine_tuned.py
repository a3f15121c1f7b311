"""`moelora tune`, and then an engine on what it wrote."""

import json
from pathlib import Path

import pytest
from hosts import GPU, needs
from launching import launch, tail
from parity import assert_matches_peft


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("interpret", marks=pytest.mark.full_matrix),
        GPU,
    ],
)
@needs("0.35")
def test_an_engine_serves_on_tuned_configs(toys, start, tmp_path, mode):
    toy, folder, log = toys("qwen3_moe"), tmp_path / "tuned configs", tmp_path / "tune.log"
    call = ["-m", "moelora_plugin.cli", "tune", toy.path, "--dtype", "float16", "--json"]
    call += ["--tokens", "2", "30", "--minutes", "0.5"]
    variables = {"MOELORA_CONFIG_DIR": str(folder)}
    assert launch(call, mode, log, variables).wait() == 0, tail(log)
    text = log.read_text()
    (outcome,) = json.loads(text[text.index("[\n  {") : text.rindex("\n]") + 2])
    assert list(outcome["entries"]) == ["2", "32"]

    variables["VLLM_TUNED_CONFIG_FOLDER"] = outcome["host_folder"]
    with start(toy, mode, variables=variables) as engine:
        assert_matches_peft(engine, [toy.case("per_expert"), toy.case("all_linear")])
        assert f"2 tuned plans from {outcome['path']!r}" in engine.log.read_text()
        (host_file,) = Path(outcome["host_folder"]).iterdir()
        assert f"Using configuration from {host_file}" in engine.log.read_text()
