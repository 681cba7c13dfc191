"""Whether any of the user's code can have run between the start of a call and its first graph."""

import sys
from types import CodeType, FrameType
from typing import NamedTuple


class CallStack(NamedTuple):
    """The frames from Dynamo's code for a function up to the call, and how far above the graph's own they start."""

    depth: int
    codes: tuple[CodeType, ...]

    def is_taken(self, top: int) -> bool:
        """Say whether the frame that called the ``Speculator`` was reached this way from the frame with this id."""
        try:
            frame: FrameType | None = sys._getframe(self.depth + 2)
        except ValueError:  # The stack is not that deep.
            return False
        for code in self.codes:
            if frame is None or frame.f_code is not code:
                return False
            frame = frame.f_back
        return id(frame) == top
