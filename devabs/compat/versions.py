"""Which torch and Python this is, and what differs between their releases.

Whatever can simply be asked for, such as whether torch has a getter, is asked for where it is used.
"""

import os
import platform
import warnings

import torch
from packaging.requirements import Requirement
from packaging.version import Version

# The compiler leans on torch's private API, so it runs on no release that it has not been tested with.
OLDEST, NEWEST = "2.11", "2.16"
ALLOW_UNTESTED = "DEVABS_ALLOW_UNTESTED_TORCH"


def release(name: str) -> str:
    """Return major and minor.

    A build ahead of a release, such as the 2.13.0a0 of NVIDIA's containers, counts as that one.
    """
    version = Version({"torch": torch.__version__, "python": platform.python_version().rstrip("+")}[name])
    return f"{version.major}.{version.minor}"


def holds(condition: str) -> bool:
    """Say whether a condition such as ``"torch<2.13"`` holds."""
    required = Requirement(condition)
    return release(required.name) in required.specifier


def why_untested() -> str | None:
    """Return why the compiler does not run on this torch, with the remedy, or None if it does."""
    if holds(f"torch>={OLDEST},<={NEWEST}") or is_on_trial():
        return None
    remedy = f"Upgrade devabs, or install torch {NEWEST}, or set {ALLOW_UNTESTED}=1 to try it at your own risk"
    remedy = "Upgrade torch" if holds(f"torch<{OLDEST}") else remedy
    return f"devabs.compile needs torch {OLDEST} to {NEWEST}, and this is torch {torch.__version__}. {remedy}"


def is_on_trial() -> bool:
    """Say whether this torch is newer than all that were tested, and the user has asked to try it."""
    return holds(f"torch>{NEWEST}") and os.environ.get(ALLOW_UNTESTED) == "1"


def warn_of_trial() -> None:
    if is_on_trial():
        warnings.warn(
            f"devabs has not been tested with torch {torch.__version__}, and compiles because {ALLOW_UNTESTED} is set. "
            "Compare its results with eager's.",
            RuntimeWarning,
            stacklevel=1,
        )


# A traced ``embedding`` counts a negative index from the end, and ``one_hot`` gives zeros for a class out of range.
LOOKUPS_MISS_BAD_INDICES = holds("torch<2.13")
# Inductor makes a convolution channels-last, and not a ``convolution_backward`` in the same graph.
CONVOLUTION_BACKWARD_KEEPS_TRACED_STRIDES = holds("torch<2.13")
# A weak reference to one of torch's streams dangles once the stream has gone.
STREAM_REFERENCES_DANGLE = holds("torch<2.13")
# ``CUDAGraph`` puts the process-wide generator into capture mode. Other threads' draws then raise, and after a failed
# capture they raise for good.
CUDA_GRAPH_HOLDS_THE_GENERATOR = holds("torch<2.13")
# ``CUDAGraph`` lets go of its pool only if the capture has succeeded.
FAILED_CAPTURE_KEEPS_ITS_POOL = holds("torch<=2.13")
# It also leaves the allocator routing to that pool, which then frees nothing that another stream has used.
FAILED_CAPTURE_KEEPS_ALLOCATING = holds("torch<2.13")
# ``torch.accelerator.synchronize`` returns at once on a vendor's device whose module has no ``_lazy_init``.
SYNCHRONIZE_NEEDS_LAZY_INIT = holds("torch<2.13")
# Dynamo's variable for a bound method holds the variable of its function, and not the function.
METHODS_HOLD_A_VARIABLE = holds("torch>=2.15")
# No guard notices an attribute that is added to a module's class, and that hides one of its children.
CLASSES_CAN_HIDE_MEMBERS_UNSEEN = holds("torch<2.16")
# A write to a frame's ``f_locals`` does not reach its variables.
LOCALS_ARE_A_SNAPSHOT = holds("python<3.13")
