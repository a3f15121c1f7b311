"""What the scheduler's process tells workers, and what they answer. Numbers name versions."""

from dataclasses import dataclass, field

from moelora_plugin.adapters.storage.files import SavedAdapter


@dataclass(frozen=True)
class Delivered:
    """Tensors that came in a payload."""

    payload: str


@dataclass(frozen=True)
class Offered:
    """An adapter that code inside the workers has loaded there under this id."""

    key: int


@dataclass(frozen=True)
class Source:
    name: str
    path: str
    tensors: SavedAdapter | Delivered | Offered | None = None  # in place of the file
    location: str = ""  # where `path` led when it was loaded, if this is a second read
    is_compared: bool = False  # with what other engines read


@dataclass(frozen=True)
class Read:
    """Into CPU memory."""

    number: int
    source: Source


@dataclass(frozen=True)
class Place:
    """From CPU memory into the pool."""

    number: int


@dataclass(frozen=True)
class Evict:
    """From the pool."""

    number: int


@dataclass(frozen=True)
class Drop:
    """From CPU memory."""

    number: int


@dataclass(frozen=True)
class Deliver:
    """The next piece of a payload. None throws away what has come."""

    payload: str
    size: int
    piece: bytes | None


Command = Read | Place | Evict | Drop | Deliver


@dataclass(frozen=True)
class Shard:
    """What one worker has read."""

    pool_bytes: int
    cpu_bytes: int
    digest: bytes
    saved_digest: bytes = b""  # of the whole adapter as it was saved, if others read it too
    location: str = ""
    is_shared: bool = False  # other engines must know it by `saved_digest`


@dataclass(frozen=True)
class Failure:
    message: str
    is_adapters_fault: bool = True


@dataclass
class Report:
    """What one worker has finished since its last report."""

    read: dict[int, Shard | Failure] = field(default_factory=dict)
    placed: dict[int, Failure | None] = field(default_factory=dict)
    stalled: set[int] = field(default_factory=set)  # the reads that now wait for their storage
