"""Why a call is not replayed."""

from typing import NamedTuple

from devabs.execution.replay.budget import SHORT
from devabs.report.fallbacks import Advice


class NotReplayed(NamedTuple):
    reason: str
    remedy: str = ""

    @property
    def advice(self) -> Advice:
        return Advice(self.remedy)


WARM_UP = NotReplayed("it is the first at its sizes")  # This one alone needs no report, while captures follow it.
SHORT_OF_MEMORY = NotReplayed(SHORT, "Free some of the device's memory, or use a smaller batch.")
FULL = NotReplayed("captured graphs hold all the memory that devabs.set_replay_limit allows", "Raise that limit.")
TOO_MANY = NotReplayed(
    "the device holds as many captured graphs as its backend allows", "Release functions that are done."
)
FROZEN = NotReplayed(
    "the function is frozen, and no captured graph fits these inputs", "Warm up with them before freeze()."
)
OVERLAPS = NotReplayed("an input that is written in place overlaps another", "Pass a clone() of one.")
MOVED = NotReplayed("another thread moved a tensor during the call", "Move tensors between calls.")
ALL_LEASED = NotReplayed(
    "forwards on too many other streams have not had their backwards yet", "Train on fewer streams."
)
NEW_SHAPES = NotReplayed(
    "calls keep bringing new sizes or Python numbers that no graph serves, and only those that recur are captured",
    "Pad to a few sizes, and pass a changing number as a tensor on the device.",
)
NEW_THREADS = NotReplayed(
    "calls keep coming from new threads, and each thread's first is not captured", "Use a pool of threads."
)
MANY_SIZES = NotReplayed(
    "it trains at many sizes, each of which would need a graph that holds its activations", "Pad to at most four sizes."
)
