"""A load succeeds on all pipeline stages in the same turn, or on none.

A stage gets a request only after the one before has handled it, so they cannot meet in a
collective. Later stages leave their verdicts in the process group's store. The first gathers
them, and sends them down the pipeline among the requests.
"""

import functools
import pickle
from dataclasses import dataclass
from typing import Any

from sglang.srt.runtime_context import get_parallel
from torch.distributed.distributed_c10d import _get_default_store

from moelora_patches.patching import HostMethod
from moelora_patches.sglang.worker.manager import Manager, Verdict
from moelora_patches.sglang.worker.reads import from_every_rank


@dataclass(frozen=True)
class Settled:
    lora_id: str
    verdicts: list[Verdict]  # of every rank of every stage


def _key(lora_id: str, stage: int) -> str:
    return f"moelora/{lora_id}/{stage}"


def _gather(lora_id: str) -> list[Verdict] | None:
    store, verdicts = _get_default_store(), []
    if not store.check(keys := [_key(lora_id, stage) for stage in range(get_parallel().pp_size)]):
        return None
    for key in keys:
        verdicts += pickle.loads(bytes.fromhex(store.get(key).decode()))
        store.delete_key(key)
    return verdicts


def take_settled(manager: Manager, read: list[Any], arrived: list[Settled]) -> list[Any]:
    """Takes the loads that this stage has read for, and returns those that may go ahead."""
    parallel = get_parallel()
    is_leader = parallel.tp_group.rank_in_group == 0
    for request in read:
        ref, manager.unsettled[request.lora_id] = request.to_ref(), request
        verdicts = from_every_rank(manager.verdict_on(ref, manager.reads.result(ref)))
        if is_leader:
            key = _key(ref.lora_id, parallel.pp_rank)
            _get_default_store().set(key, pickle.dumps(verdicts).hex())
    if parallel.pp_rank == 0 and manager.unsettled:
        found = {key: _gather(key) for key in manager.unsettled} if is_leader else {}
        arrived = [Settled(*pair) for pair in from_every_rank(found)[0].items() if pair[1]]
        manager.to_relay += arrived
    manager.verdicts |= {one.lora_id: one.verdicts for one in arrived}
    return [manager.unsettled.pop(one.lora_id) for one in arrived]


def decorate_ingest(host_ingest: HostMethod) -> HostMethod:
    """What it returns goes to the next stage."""

    @functools.wraps(host_ingest)
    def ingest_requests(scheduler: Any, *arguments: Any, **options: Any) -> Any:
        requests = host_ingest(scheduler, *arguments, **options)
        manager = getattr(scheduler.tp_worker.model_runner, "lora_manager", None)
        if isinstance(manager, Manager) and manager.to_relay:
            requests, manager.to_relay = [*requests, *manager.to_relay], []
        return requests

    return ingest_requests
