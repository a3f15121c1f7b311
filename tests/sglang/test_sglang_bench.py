"""`moelora bench layer --host sglang`. SGLang's LoRA runners refuse any device but a GPU."""

import json

import pytest

from moelora_plugin.cli import main
from moelora_plugin.commands.bench.presets import PEERS


@pytest.mark.gpu
@pytest.mark.parametrize("peer", PEERS)
def test_the_peer_and_moelora_compute_the_same(capsys, peer):
    grid = "--preset llada2-mini --routing zipf --tokens 1 256 --repeats 1"
    assert main(f"bench layer --host sglang --peer {peer} {grid} --json".split()) == 0
    rows = json.loads(capsys.readouterr().out)["layer"]
    assert [(row["peer"], row["tokens"]) for row in rows] == [(peer, 1), (peer, 256)]
    for row in rows:
        assert 0 < row["error"] < 0.02 and row["adapter_effect"] > 0.5
        assert row["stock_us"] == min(row["plans_us"].values())
