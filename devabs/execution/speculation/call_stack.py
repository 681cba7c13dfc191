"""Whether any of the user's code can have run between the start of a call and its first graph."""

import sys
from types import CodeType, FrameType
from typing import NamedTuple


class CallStack(NamedTuple):
    """The frames from Dynamo's code for a function up to the call, and how far above the graph's own they start."""

    depth: int
    codes: tuple[CodeType, ...]
    whole: CodeType | None  # This is the first of those, unless it goes on in another frame after a graph break.

    def is_taken(self, top: int) -> bool:
        """Say whether the frame that called the ``Speculator`` was reached this way from the frame with this id.

        That one may also have called Dynamo's code itself.
        """
        try:
            frame: FrameType | None = sys._getframe(self.depth + 2)
        except ValueError:  # The stack is not that deep.
            return False
        for code in self.codes:
            if frame is None or frame.f_code is not code:
                return False
            if id(frame := frame.f_back) == top:
                return True
        return False
