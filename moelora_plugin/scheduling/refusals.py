"""What users read when an adapter is refused, above all for lack of room."""

from moelora_plugin.errors import AdapterError
from moelora_plugin.scheduling.capacity import Capacity, tightest_bytes
from moelora_plugin.scheduling.messages import Failure

# Only text crosses from the engine's process, so the text marks a refusal.
MARK = "moelora refuses the adapter "


def refusal_message(name: str, reason: object) -> str:
    return f"{MARK}{name!r}: {reason}"


def refusal_in(message: str) -> str | None:
    return message[message.index(MARK) :] if MARK in message else None


def not_loaded(key: int) -> AdapterError:
    return AdapterError(f"No adapter with the id {key} is loaded. Load it, then pin it.")


def larger_than_pool(size: Capacity, capacity: Capacity) -> Failure:
    needed, whole = tightest_bytes(size, capacity)
    return Failure(
        f"The adapter needs {needed:,} bytes, but the whole pool has {whole:,}. "
        "Raise MOELORA_POOL_GB."
    )


def beside_pins(size: Capacity, room: Capacity) -> Failure:
    if not room[0]:
        return Failure(
            "Pinned adapters take every slot. Raise --max-loras, or remove a pinned adapter."
        )
    needed, free = tightest_bytes(size, room)
    return Failure(
        f"The adapter needs {needed:,} bytes, but pinned adapters leave {free:,} of the pool. "
        "Raise MOELORA_POOL_GB, or remove a pinned adapter."
    )


def beside_lasting(size: Capacity, room: Capacity) -> Failure:
    """For an adapter that would never be dropped from CPU memory, beside others like it."""
    if not room[0]:
        return Failure(
            "Adapters that are pinned or came from memory are never dropped, and "
            "--max-cpu-loras allows no more of them. Raise it, or remove an adapter."
        )
    needed, free = tightest_bytes(size, room)
    return Failure(
        f"The adapter would never be dropped, and needs {needed:,} bytes of CPU memory, of which "
        f"{free:,} are left. Raise MOELORA_HOST_GB, or remove an adapter."
    )


def at_second_read(cause: Failure) -> Failure:
    return Failure(
        f"It was dropped from CPU memory to make room, and had to be read again. {cause.message}",
        cause.is_adapters_fault,
    )


OTHER_WEIGHTS = Failure(
    "Its files now hold other weights than those that were loaded. Restore them, or load the "
    "new ones with load_inplace."
)
DIFFERENT_SAVES = Failure(
    "The engine's ranks read different bytes at its path. Give every machine the same files, and "
    "load it once the save has ended."
)
REPLACED_MIDWAY = Failure(
    "It was replaced while this request ran, and CPU memory had no room to keep the version "
    "that the request began with. Send it again, or raise MOELORA_HOST_GB and --max-cpu-loras."
)
UNLOADED = Failure("It was unloaded while this request waited, and does not exist any more.")
CHECKPOINTED = Failure("The engine's workers are checkpointed while it sleeps. Call wake_up first.")
FIXED_AT_START = (
    "Under data parallelism, every rank holds the same adapters. Load them through the server or "
    "an AsyncLLM, or else pass each once to every rank's add_lora, ahead of the first request."
)
