"""The adapter scheduler's record of which versions are in the workers' CPU memory."""

from collections.abc import Callable, Iterator

from moelora_plugin.scheduling.capacity import Capacity, fits, left
from moelora_plugin.scheduling.versions import Version


class CpuCache:
    """Keeps within a count and a size, apart from the versions that requests or pins need."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.current: dict[int, Version] = {}  # by the user's id, the least recently used first
        self.retired: list[Version] = []  # replaced or removed, but still wanted

    def __iter__(self) -> Iterator[Version]:
        yield from self.current.values()
        yield from self.retired

    def touch(self, key: int) -> None:
        self.current[key] = self.current.pop(key)

    def retire(self, key: int) -> None:
        self.retired.append(self.current.pop(key))

    def take_surplus(self, is_needed: Callable[[Version], bool]) -> tuple[list[Version], int]:
        """The versions to drop, and how many of them, the first, were current."""
        evicted = []
        room = left(self.capacity, (one.cpu_size for one in self.current.values()))
        # Never the newest, which would else be read again for each request on a full cache.
        spare = list(self.current.items())[:-1] if min(room) < 0 else []
        for key, version in sorted(spare, key=lambda item: bool(item[1].leases)):
            if min(room) < 0 and not (version.is_kept or is_needed(version)):
                evicted.append(self.current.pop(key))
                room = tuple(map(sum, zip(room, version.cpu_size, strict=True)))

        # Retired versions whose requests still wait get as much room again, the newest first.
        room, spent = self.capacity, []
        for version in reversed(self.retired):
            if is_needed(version):
                continue
            if (version.leases or version.groups) and fits(version.cpu_size, room):
                room = left(room, [version.cpu_size])
            else:
                spent.append(version)
        self.retired = [version for version in self.retired if version not in spent]
        return evicted + spent, len(evicted)
