"""The adapter scheduler's record of which versions are in the pool."""

from collections import Counter
from collections.abc import Callable

from moelora_plugin.scheduling.capacity import Capacity, fits, left
from moelora_plugin.scheduling.messages import Command, Evict, Place


class GpuCache:
    """Evicts the least recently used, and never what is pinned, claimed or still arriving."""

    def __init__(self, capacity: Capacity, send: Callable[[Command], None]) -> None:
        self.capacity, self._send = capacity, send
        self.residents: dict[int, Capacity] = {}  # the least recently used first
        self.arriving: set[int] = set()
        self.pinned: dict[int, Capacity] = {}  # each enters when it is next wanted, if not at once
        self.beside_pins = capacity
        self.evictions = 0
        self._claims: Counter[int] = Counter()  # by requests
        self._available = capacity  # once every idle resident is evicted
        # Room is being made for `urgent`: only it and the spared take new claims.
        self.urgent: int | None = None
        self._spared: set[int] = set()

    def _is_fixed(self, number: int) -> bool:
        is_wanted = number in self._claims or number in self.arriving or number in self.pinned
        return is_wanted and number in self.residents

    def _recount(self) -> None:
        fixed = [size for number, size in self.residents.items() if self._is_fixed(number)]
        self._available = left(self.capacity, fixed)

    def can_ever_fit(self, number: int, size: Capacity) -> bool:
        return self._is_fixed(number) or number in self.pinned or fits(size, self.beside_pins)

    def claim(self, number: int, size: Capacity, is_overdue: bool = False) -> bool:
        """Keeps the version in the pool until `release`. It is usable once it has arrived."""
        if self.urgent not in (None, number) and number not in self._spared:
            return False
        was_fixed = self._is_fixed(number)
        if not (was_fixed or fits(size, self._available)):
            if is_overdue and self.urgent is None:
                self._make_room_for(number, size)
            return False
        self.give_up(number)
        self._enter(number, size)
        self._claims[number] += 1
        if not was_fixed:
            self._recount()
        return True

    def release(self, number: int) -> None:
        self._claims[number] -= 1
        if not self._claims[number]:
            del self._claims[number]
            self._recount()

    def give_up(self, number: int) -> None:
        """No request waits for room for this version any more."""
        if self.urgent == number:
            self.urgent = None

    def _make_room_for(self, number: int, size: Capacity) -> None:
        """The busiest versions that fit beside it keep taking requests. The others take no more."""
        self.urgent, self._spared = number, set(self.pinned)
        room = left(self.beside_pins, [] if number in self.pinned else [size])
        for other, _ in self._claims.most_common():
            if other not in self._spared and fits(self.residents[other], room):
                room = left(room, [self.residents[other]])
                self._spared.add(other)

    def offer(self, number: int, size: Capacity) -> None:
        """Places a version ahead of its requests, if that keeps nobody waiting."""
        if self.urgent is None and (number in self.residents or fits(size, self._available)):
            self._enter(number, size)
            self._recount()

    def _enter(self, number: int, size: Capacity) -> None:
        if self.residents.pop(number, None) is None:
            while not fits(size, left(self.capacity, self.residents.values())):
                self.evict(next(one for one in self.residents if not self._is_fixed(one)))
                self.evictions += 1
            self.arriving.add(number)
            self._send(Place(number))
        self.residents[number] = size

    def arrive(self, number: int) -> None:
        self.arriving.remove(number)
        self._recount()

    def evict(self, number: int) -> None:
        assert not self._is_fixed(number)
        self.give_up(number)
        if self.residents.pop(number, None) is not None:
            self._send(Evict(number))

    def set_pin(self, number: int, size: Capacity | None) -> None:
        """None takes the pin away."""
        if size:
            self.pinned[number] = size
        elif self.pinned.pop(number, None) is None:
            return
        self.beside_pins = left(self.capacity, self.pinned.values())
        self.urgent = None  # its plan counted on the old pins
        self._recount()
