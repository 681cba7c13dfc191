"""What the simulator reports."""

from devabs import DevabsError


class SimError(DevabsError, RuntimeError):
    """The program did something that is wrong on a real device."""


class UnorderedAccess(SimError):
    """Two streams touched the same memory, at least one writing, with nothing to order them."""


class WrongDevice(SimError):
    """Work was launched on a stream while another device was current."""


class Deadlock(SimError):
    """The host waits for work that can never run."""
