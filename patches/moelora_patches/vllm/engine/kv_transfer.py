"""KV blocks that leave the engine must meet only the adapter that computed them."""

from collections.abc import Iterator
from typing import Any

from moelora_plugin import settings
from moelora_plugin.errors import SetupError
from moelora_plugin.scheduling.messages import Failure

# These key blocks by vLLM's own hashes, which hold the adapter's.
_BY_BLOCK_HASH = (
    *("OffloadingConnector", "SimpleCPUOffloadConnector", "HiSparseConnector"),
    *("MooncakeStoreConnector", "UMBPStoreConnector"),
)
# These move or make up one request's blocks, and keep none for another.
_BY_REQUEST = (
    *("NixlConnector", "NixlPullConnector", "NixlPushConnector", "P2pNcclConnector"),
    *("MooncakeConnector", "MooncakePullConnector", "MoRIIOConnector"),
    *("DecodeBenchConnector", "PrefillBenchConnector", "ExampleHiddenStatesConnector"),
)
_FIELD = "moelora_adapter"  # of kv_transfer_params
_OTHER_WEIGHTS = Failure(
    "The engine that prefilled this request has other weights under that name. Load the same "
    "files on both, and send the request again."
)


def _names(name: str, options: Any) -> Iterator[str]:
    if name != "MultiConnector":
        yield name
    for inner in (options or {}).get("connectors", ()) if name == "MultiConnector" else ():
        yield from _names(inner.get("kv_connector"), inner.get("kv_connector_extra_config"))


def has_connector(config: Any) -> bool:
    return bool(config.kv_transfer_config and config.kv_transfer_config.kv_connector)


def check_connector(config: Any) -> None:
    """Others, such as LMCache's, key blocks by their tokens alone, whatever the adapter."""
    if not has_connector(config) or settings.allows_unsupported():
        return
    transfer = config.kv_transfer_config
    for name in _names(transfer.kv_connector, transfer.kv_connector_extra_config):
        if name not in (*_BY_BLOCK_HASH, *_BY_REQUEST):
            raise SetupError(
                f"moelora does not serve with the KV connector {name!r}, which may give one "
                f"adapter the blocks of another. Use one of {', '.join(_BY_BLOCK_HASH)}. If it "
                f"keys blocks by vLLM's block hashes, set {settings.OPT_IN}=1."
            )


def note_adapter(freed: Any, digest: str) -> None:
    """In what a prefilling engine answers with, which a router passes to the decoding one."""
    if params := freed[0] if isinstance(freed, tuple) else freed:
        params[_FIELD] = digest


def check_adapter(request: Any, digest: str) -> Failure | None:
    theirs = (request.kv_transfer_params or {}).get(_FIELD, digest)
    return None if theirs == digest else _OTHER_WEIGHTS
