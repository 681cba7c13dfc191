"""What a call of a torch operator does to its arguments, from its schema and tags."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from devabs.ir.program import has_seed_on_host
from devabs.runtime.declarations import declaration_of, why_not_captured

# Ordering that no tensor carries is modelled as a write to one of these buffers.
GENERATOR, HIDDEN_STATE = "<generator>", "<hidden state>"

# These return views though their schemas do not say so.
_UNDECLARED_VIEWS = ("aten::_unsafe_view", "aten::unsafe_", "aten::lift", "aten::data", "prims::view_of")
_RESHAPE_STORAGE = ("aten::set_", "aten::resize_", "inductor::resize_storage_bytes_", "aten::set_data")
_CHECK_ON_HOST = ("aten::_linalg_check_errors", "aten::_assert_scalar", "aten::_print")
_CANNOT_FAULT = re.compile(
    r"(aten::)?(mm|bmm(_dtype)?|addmm|bias_addmm|baddbmm|convolution(_backward)?|cat|cumsum|sort|topk|randint|_foreach_norm"
    r"|_?(adaptive_)?(avg|max)_pool\dd(_with_indices)?|_?(adaptive_)?avg_pool\dd_backward"
    r"|_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?(_backward)?)"
    r"|devabs::(square_sums|store_all|fused_update|(rnn|attention)(_backward)?)"
    r"|aten::(_to_copy|copy_?|_foreach_\w+|sum|mean|amax|amin|var_mean|linalg_vector_norm|stack|arange|scalar_tensor|tri[lu]"
    r"|(new_)?(empty|zeros|ones|full)(_like)?|constant_pad_nd|_(safe_|log_)?softmax(_backward_data)?|(gelu|glu)(_backward)?"
    r"|all|any|argm(ax|in)|_unsafe_index|upsample_\w+|_fused_rms_norm|_prelu_kernel|roll|flip|repeat|re(flec|plica)tion_pad\dd"
    r"|native_(layer_norm|group_norm|dropout)(_backward)?|_native_batch_norm_legit_no_training|(slice|select)_backward)"
)
_MAY_DIVIDE = "aten::div", "aten::remainder", "aten::fmod", "aten::floor_divide"  # The CPU refuses an integer 0.
_COLLECTIVES = ("_c10d_functional", "c10d", "_dtensor", "symm_mem")


@dataclass(frozen=True)
class Behaviour:
    name: str
    written: frozenset[int | str] = frozenset()  # These are arguments, by position and by name.
    unused: frozenset[int | str] = frozenset()
    returns_views: bool = False
    changes_storage: bool = False
    random: bool = False
    hidden_state: bool = False
    cannot_fault: bool = False
    programmatic: bool = False
    collective: Literal["start", "wait"] | None = None
    uncapturable: str | None = None


def cannot_fault(name: str) -> bool:
    """Say whether a library call is known to accept any values."""
    return bool(_CANNOT_FAULT.fullmatch(name))


def behaviour(op: Any, args: Sequence[object], kwargs: Mapping[str, object], device_type: str) -> Behaviour:
    """Describe an overload, or the worst case of a packet. Only constant arguments need their true values."""
    overloads = [op] if isinstance(op, torch._ops.OpOverload) else [getattr(op, name) for name in op.overloads()]
    name = overloads[0]._schema.name
    tags = {tag.name for overload in overloads for tag in overload.tags}
    parameters = [pair for overload in overloads for pair in enumerate(overload._schema.arguments)]
    collective = name.startswith(_COLLECTIVES)

    def keys(chosen: list[tuple[int, Any]]) -> frozenset[int | str]:
        return frozenset([a.name for _, a in chosen] + [position for position, a in chosen if not a.kwarg_only])

    written = keys([(position, a) for position, a in parameters if a.alias_info and a.alias_info.is_write])
    # A collective's tensors are in use until its wait, which is therefore a write to all of them.
    written |= {0} if collective and name.endswith("wait_tensor") else set()
    rates = [
        args[position] if position < len(args) else kwargs.get(a.name, a.default_value)
        for position, a in parameters
        if a.name == "dropout_p"
    ]
    random = any(rate != 0 for rate in rates) if rates else "nondeterministic_seeded" in tags
    unused = frozenset() if random else keys([(p, a) for p, a in parameters if a.name.startswith("philox_")])
    return Behaviour(
        name=name,
        written=written,
        unused=unused,
        returns_views=collective
        or name.startswith(_UNDECLARED_VIEWS)
        or any(result.alias_info for overload in overloads for result in overload._schema.returns),
        changes_storage="inplace_view" in tags or name in _RESHAPE_STORAGE,
        random=random and (not name.endswith("_backward") or has_seed_on_host(name)),
        cannot_fault=cannot_fault(name) or _is_arithmetic(op, name, tags),
        collective=None if not collective else "wait" if name.endswith("wait_tensor") else "start",
        hidden_state=not declaration_of(name).overlap or name in _CHECK_ON_HOST,
        uncapturable=_why_uncapturable(name, tags, collective) or why_not_captured(name, device_type),
    )


def _is_arithmetic(op: Any, name: str, tags: set[str]) -> bool:
    is_true_division = name == "aten::div" and getattr(op, "_overloadname", "") in ("Tensor", "Scalar")
    return name.startswith("aten::") and "pointwise" in tags and (is_true_division or not name.startswith(_MAY_DIVIDE))


def _why_uncapturable(name: str, tags: set[str], collective: bool) -> str | None:
    if "cudagraph_unsafe" in tags:
        return f"{name} is declared not to be captured"
    if collective:
        return f"{name} communicates with other ranks"
    if name in _CHECK_ON_HOST or "data_dependent_output" in tags:
        return f"{name} reads device data on the host"
    if "dynamic_output_shape" in tags and name != "aten::index":
        return f"the size of what {name} returns depends on its data"
    return None
