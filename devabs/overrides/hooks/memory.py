"""The hooks for the memory that graphs hold."""

from collections.abc import Callable
from typing import Any

from devabs.overrides.contract import hookspec


class MemoryHooks:
    @hookspec
    def new_pool(self, index: int) -> Any:
        """Make a memory pool for graphs that never run at the same time. It is dropped after the last of them."""
        return None

    @hookspec
    def pool_bytes(self, pool: Any) -> int:
        """Return the device memory that a pool holds. The default, 0, leaves devabs to count its own buffers."""
        return 0

    @hookspec
    def trim_memory(self, index: int) -> None:
        """Give the memory of dropped pools back to the device. Only called when the replay limit evicts graphs."""

    @hookspec
    def memory_info(self, index: int) -> tuple[int, int] | None:
        """Return the bytes that no tensor occupies, and the most that tensors can, or None if that is not known.

        Memory that lies idle in a cache or in a pool counts as free. Graphs give way when little is, and the default
        replay limit follows the second figure.
        """
        return None

    @hookspec
    def watch_memory(self, index: int, failed: Callable[[int], None]) -> None:
        """From now on, call ``failed`` with the size of each allocation that the device has no room for.

        It drops graphs, so do not call it from a thread that is capturing. devabs asks once for each device.
        """
