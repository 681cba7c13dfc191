"""Every error and warning that devabs raises."""


class DevabsError(Exception):
    """The base of all devabs errors."""


class DeviceError(DevabsError, ValueError):
    """A device is unknown, or a tensor, stream or event is on the wrong one."""


class BackendUnavailable(DeviceError):
    """A backend has no usable device. Its ``device_count`` hook raises this to say why."""


class PluginError(DevabsError):
    """A plugin could not be loaded, or breaks the contract."""


class UsageError(DevabsError, TypeError, ValueError):
    """An argument or option has the wrong type or value."""


class CompileError(DevabsError, RuntimeError):
    """The compiler cannot run here, or produced a plan that its verifier rejects."""


class ExportError(DevabsError, RuntimeError):
    """A function cannot be exported, or a file cannot be loaded here."""


class ReplayError(DevabsError, RuntimeError):
    """``replay="require"`` was asked for, and the call would not have been replayed."""


class StreamRaceError(DevabsError, RuntimeError):
    """Two streams touch one tensor, at least one of them writing, with nothing to order them."""


class StreamRaceWarning(UserWarning):
    """devabs added a wait that the program lacks."""


class PerformanceWarning(UserWarning):
    """A function goes on being called without replay, or is compiled again and again."""


class MiscompileWarning(RuntimeWarning):
    """A compiled graph has differed from eager by more than rounding explains, and is no longer used."""
