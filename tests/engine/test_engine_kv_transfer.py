"""KV blocks that leave an engine are known by the adapter's content."""

import shutil
from types import SimpleNamespace

import pytest
from hosts import needs
from launching import FORKED_RANKS, PREFIX_CACHING

from moelora_patches.vllm.engine.kv_transfer import check_connector
from moelora_plugin.errors import SetupError
from moelora_plugin.settings import OPT_IN

PROMPT = list(range(1, 36))
NOTING = {
    "kv_connector": "Noting",
    "kv_connector_module_path": "kv_connectors",
    "kv_role": "kv_both",
}


@needs("0.35")
def test_two_engines_agree_on_the_same_files_and_on_no_others(toys, start, tmp_path):
    from kv_connectors import ask

    toy, variables = toys("qwen3_moe"), {"MOELORA_ALLOW_UNSUPPORTED": "1", **FORKED_RANKS}
    first, other = toy.adapter_path("fused_again"), toy.adapter_path("fused_once_more")
    elsewhere = str(shutil.copytree(first, tmp_path / "copy"))
    options = {"kv_transfer_config": NOTING, "variables": variables, **PREFIX_CACHING}
    with start(toy, "torch", **options) as engine:
        prefilled = engine.call("with_llm", ask, PROMPT, first)
    assert (len(prefilled["looked_up"]), prefilled["hashes_on_arrival"]) == (2, 0)
    with start(toy, "torch", tensor_parallel_size=2, **options) as engine:
        assert engine.call("with_llm", ask, PROMPT, elsewhere, prefilled) == prefilled
        replaced = engine.call("with_llm", ask, PROMPT, other)
        assert set(replaced["looked_up"]).isdisjoint(prefilled["looked_up"])
        assert "other weights under that name" in engine.call(
            "with_llm", ask, PROMPT, other, prefilled
        )
        assert engine.call("with_llm", ask, PROMPT, other, replaced) == replaced


@pytest.mark.parametrize(
    ("names", "refused"),
    [
        (["OffloadingConnector"], None),
        (["NixlConnector", "MooncakeStoreConnector"], None),
        (["LMCacheConnectorV1"], "LMCacheConnectorV1"),
        (["NixlConnector", "HF3FSKVConnector"], "HF3FSKVConnector"),
    ],
)
def test_connectors_that_key_blocks_by_tokens_are_refused(names, refused, monkeypatch):
    from vllm.config import KVTransferConfig

    monkeypatch.delenv(OPT_IN, raising=False)  # `moelora compat` sets it
    inner = {"connectors": [{"kv_connector": name} for name in names]}
    name = "MultiConnector" if names[1:] else names[0]
    transfer = KVTransferConfig(
        kv_connector=name, kv_role="kv_both", kv_connector_extra_config=inner
    )
    config = SimpleNamespace(kv_transfer_config=transfer)
    if refused:
        with pytest.raises(SetupError, match=refused):
            check_connector(config)
    else:
        check_connector(config)
