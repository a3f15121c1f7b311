"""What users read when an adapter is refused, above all for lack of room."""

from moelora_plugin.errors import AdapterError
from moelora_plugin.residency.orders import Failure
from moelora_plugin.residency.room import Room, tightest_bytes

# Only text crosses from the engine's process, so the text marks a refusal.
MARK = "moelora refuses the adapter "


def refusal_message(name: str, reason: object) -> str:
    return f"{MARK}{name!r}: {reason}"


def refusal_in(message: str) -> str | None:
    return message[message.index(MARK) :] if MARK in message else None


def not_loaded(key: int) -> AdapterError:
    return AdapterError(f"No adapter with the id {key} is loaded. Load it, then pin it.")


def larger_than_pool(size: Room, capacity: Room) -> Failure:
    needed, whole = tightest_bytes(size, capacity)
    return Failure(
        f"The adapter needs {needed:,} bytes, but the whole pool has {whole:,}. "
        "Raise MOELORA_POOL_GB."
    )


def beside_pins(size: Room, room: Room) -> Failure:
    if not room[0]:
        return Failure(
            "Pinned adapters take every slot. Raise --max-loras, or remove a pinned adapter."
        )
    needed, free = tightest_bytes(size, room)
    return Failure(
        f"The adapter needs {needed:,} bytes, but pinned adapters leave {free:,} of the pool. "
        "Raise MOELORA_POOL_GB, or remove a pinned adapter."
    )


def beside_lasting(size: Room, room: Room) -> Failure:
    """For an adapter that would never be dropped from host memory, beside others like it."""
    if not room[0]:
        return Failure(
            "Adapters that are pinned or came from memory are never dropped, and "
            "--max-cpu-loras allows no more of them. Raise it, or remove an adapter."
        )
    needed, free = tightest_bytes(size, room)
    return Failure(
        f"The adapter would never be dropped, and needs {needed:,} bytes of host memory, of which "
        f"{free:,} are left. Raise MOELORA_HOST_GB, or remove an adapter."
    )


FIXED_AT_START = (
    "Under data parallelism, every rank loads the same adapters before the first request, and "
    "keeps them. Name them in --lora-modules, or pass them to add_lora on each rank."
)
