"""A function that places work on streams itself: as it was traced, and as it is placed for one call's streams."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from devabs.ir.region import Region

DeviceKey = tuple[str, int]  # This is a backend's name and an index.


@dataclass(frozen=True)
class Access:
    region: Region
    kind: Literal["read", "write", "create"]
    tensor: str
    where: str


@dataclass(frozen=True)
class Work:
    """A call of a compiled segment, of eager operators, or of something that changes global state."""

    name: str
    kind: Literal["compiled", "eager", "state"]
    label: str
    uses: tuple[str, ...]
    defines: tuple[str, ...]
    device: tuple[str, int | None] | None = None  # This is the torch device of its tensors.
    peers: tuple[tuple[str, int | None], ...] = ()  # These are other accelerators that it copies from or to.
    accesses: tuple[Access, ...] = ()
    written: frozenset[str] = frozenset()  # It writes these buffers.
    waits: bool = False  # The host waits for its stream.
    hidden_state: bool = False
    records_grad: bool = False
    one_device: bool = True
    on_callers_stream: bool = False  # It runs there, ordered as if it ran on its own.
    holds_streams: bool = False  # It records and waits in ways that only its run decides.
    only_views: bool = False  # It launches nothing.
    is_plain: bool = True  # As eager operators, it would draw no random numbers and call no unknown code.


@dataclass(frozen=True)
class Marker:
    operation: str
    operands: tuple[str, ...]  # These are variables, or device names.
    result: str


@dataclass(frozen=True)
class Trace:
    inputs: tuple[str, ...]
    items: tuple[Marker | Work, ...]
    results: tuple[str, ...]
    streams: Mapping[str, str]  # These are the inputs that are streams, and their devices.
    events: tuple[str, ...]
    buffers: Mapping[str, frozenset[str]]  # These are the storages that each variable points into.
    symbolic: bool


@dataclass(frozen=True)
class Setting:
    """The current device, if the function has chosen one, and the streams that it has made current."""

    device: DeviceKey | None = None
    streams: tuple[tuple[DeviceKey, int], ...] = ()


@dataclass(frozen=True)
class Op:
    """One step of a placed program. Streams and events are numbered, with one number for those that are equal."""

    operation: str  # This is "work", "record", "wait", "fork_join", "rest", or a marker's operation.
    stream: int | None = None
    event: int | None = None
    work: Work | None = None
    setting: Setting = field(default_factory=Setting)
    operands: tuple[str, ...] = ()
    result: str | None = None
    ops: tuple["Op", ...] = ()  # A fork-join holds these.


@dataclass(frozen=True)
class Race:
    earlier: Access
    later: Access
    streams: tuple[int, int]
    on_host: bool  # The two are on different backends, so only the host can wait.

    @property
    def reads_fresh_result(self) -> bool:
        """Such a race has one sensible meaning. One with an in-place write has none."""
        return self.earlier.kind == "create" and self.later.kind == "read"


@dataclass(frozen=True)
class Placed:
    trace: Trace
    ops: tuple[Op, ...]
    devices: tuple[DeviceKey, ...]  # These are the devices of the streams.
    ambient: Mapping[DeviceKey, int]  # This has the caller's stream on each device.
    events: int  # So many are the user's, and the program makes those with higher numbers.
    still_open: tuple[int | DeviceKey, ...] = ()  # These are contexts that were entered by hand and not left.
    races: tuple[Race, ...] = ()  # These have been repaired.

    def all_ops(self, start: int = 0) -> list[Op]:
        """Return the operations from a position on, with those inside each fork-join."""
        return [op for top in self.ops[start:] for op in (top, *top.ops)]
