"""Which part of a buffer an access covers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Region:
    """A strided view of a buffer, in any one unit. With no offset it is the whole buffer.

    ``dims`` holds (size, stride) pairs. A size of None is not known until run time.
    """

    buffer: str
    offset: int | None = None
    dims: tuple[tuple[int | None, int], ...] = ()

    @property
    def whole(self) -> bool:
        return self.offset is None

    def _span(self, period: int | None) -> tuple[int, float]:
        """Return the first and last position covered, within one period if one is given."""
        assert self.offset is not None
        start = self.offset % period if period else self.offset
        moving = [(size, stride) for size, stride in self.dims if (stride % period if period else stride)]
        return start, start + sum(float("inf") if size is None else (size - 1) * stride for size, stride in moving)

    def overlaps(self, other: "Region") -> bool:
        """Return False only if the two provably share no element.

        Slices of a concatenation interleave without sharing.
        """
        if self.buffer != other.buffer or any(size == 0 for size, _ in self.dims + other.dims):
            return False
        if self.whole or other.whole:
            return True
        for period in (None, *{stride for _, stride in self.dims + other.dims if stride > 1}):
            (first, last), (other_first, other_last) = self._span(period), other._span(period)
            wraps = period is not None and max(last, other_last) >= period
            if not wraps and (last < other_first or other_last < first):
                return False
        return True
