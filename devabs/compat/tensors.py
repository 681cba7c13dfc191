"""Fast paths and facts about tensors that only torch's private API offers."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd.graph import GradientEdge
from torch.multiprocessing.reductions import StorageWeakRef

ALIGNMENT = 16  # Triton kernels are specialised on a multiple of so many bytes.
# The GPU's libraries multiply attention's scores by log2(e), so a mask of ``finfo.min`` overflows there.
SCORE_FLOOR = torch.finfo(torch.float32).min * math.log(2)
INDEX_ERROR = "index out of bounds in an embedding, a gather or an indexing expression"
_FUSED = {  # These are the dtypes that every foreach copy takes.
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex128),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}
_NOTHING = contextlib.nullcontext()

reinterpret: Callable[..., torch.Tensor] = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def copier(like: Sequence[torch.Tensor]) -> Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], None]:
    """Return a function that copies sources to targets of these dtypes. torch fuses copies of one dtype only."""
    groups: dict[object, list[int]] = {}
    for position, tensor in enumerate(like):
        groups.setdefault(tensor.dtype if tensor.dtype in _FUSED else position, []).append(position)
    alone = [positions[0] for positions in groups.values() if len(positions) == 1]
    together = [operator.itemgetter(*positions) for positions in groups.values() if len(positions) > 1]

    def copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        for position in alone:
            targets[position].copy_(sources[position])
        for pick in together:
            torch._foreach_copy_(pick(targets), pick(sources))

    return copy


def cloner(sources: list[torch.Tensor], numbers: bool) -> Callable[[], list[torch.Tensor]]:
    """Return a function that copies dense tensors to new memory. ``numbers`` says that a NaN's bits may change."""
    if len(sources) <= 1:
        return lambda: list(map(torch.Tensor.clone, sources))
    dtypes = {source.dtype for source in sources}
    if numbers and len(dtypes) == 1 and dtypes <= {torch.float64, torch.float32, torch.bfloat16, torch.float16}:
        return lambda: list(torch._foreach_mul(sources, 1))  # It allocates without a trip through Python for each.
    copy = copier(sources)

    def clone() -> list[torch.Tensor]:
        copy(copies := list(map(torch.empty_like, sources)), sources)
        return copies

    return clone


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a test that its arguments are like these in all but their values, under the same dispatch modes.

    None may be a nested tensor, whose refusal to give its sizes there would end the process.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def check_indices(in_range: torch.Tensor) -> None:
    torch._assert_async(in_range, INDEX_ERROR)


def plain_modes() -> contextlib.AbstractContextManager[Any]:
    """Return a context without autocast, which a compiled graph has already applied."""
    return torch._C._DisableAutocast() if torch._C._is_any_autocast_enabled() else _NOTHING


def fork_rng(place: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a context that puts back the CPU's generator and this device's."""
    return torch.random.fork_rng([] if place.type == "cpu" else [place], device_type=place.type)


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Let an operator's kernel record gradients, though the dispatcher has called it from below autograd."""
    keys, excluded = torch._C.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        yield


count_function_modes: Callable[[], int] = torch._C._len_torch_function_stack


def pop_function_modes() -> list[Any]:
    """Take every ``TorchFunctionMode`` off this thread's stack, and return them for ``push_function_modes``."""
    return [torch._C._pop_torch_function_stack() for _ in range(count_function_modes())]


def push_function_modes(modes: list[Any]) -> None:
    while modes:
        torch._C._push_on_torch_function_stack(modes.pop())


def without_function_modes(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What the modes do to the program is in its graph already, and the operators that run it are none of theirs."""
    modes = pop_function_modes()
    try:
        return fn(*args, **kwargs)
    finally:
        push_function_modes(modes)


def is_plain(value: Any) -> bool:
    """Say whether it is a strided tensor or parameter, of no other subclass."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided and not value.is_nested


def is_persistent(tensor: torch.Tensor) -> bool:
    """Say whether a tensor is a parameter, a module's buffer, or marked with ``mark_static_address``."""
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def mark_set_late(tensor: torch.Tensor) -> torch.Tensor:
    """Say that it stays where it is, and that it is written during each call, after any speculative launch."""
    tensor._dynamo_static_input_type = tensor._devabs_is_set_late = "unguarded"  # type: ignore[attr-defined]
    return tensor


def is_set_late(value: object) -> bool:
    return hasattr(value, "_devabs_is_set_late")


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    """Return the identity of a tensor's storage. It keeps no memory alive, and equals no later storage."""
    return StorageWeakRef(tensor.untyped_storage())


def holders(storage: StorageWeakRef) -> int:
    """Return how many tensors keep a storage alive. Its Python object holds one more reference."""
    return max(torch._C._storage_Use_Count(storage.cdata) - 1, 0)


def not_owning(tensor: torch.Tensor) -> torch.Tensor:
    """Return an alias that neither keeps the memory alive nor counts as a reference to it."""
    storage = tensor.untyped_storage()
    other = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(other, tensor.storage_offset(), tensor.shape, tensor.stride())


def at_address(like: torch.Tensor, address: int) -> torch.Tensor:
    """Return a tensor of the same layout there, which owns nothing."""
    storage = torch._C._construct_storage_from_data_pointer(address, like.device, span(like) * like.element_size())
    return like.new_empty(0).set_(storage, 0, like.shape, like.stride())


def strided_clone(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy with the same strides, in memory that is aligned."""
    return reinterpret(flat(tensor).clone(), tuple(tensor.shape), tensor.stride(), 0)


def span(tensor: torch.Tensor) -> int:
    """Return the number of elements from a tensor's first to its last."""
    return tensor.numel() and 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def is_dense(tensor: torch.Tensor) -> bool:
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Return everything from a tensor's first element to its last, which any layout can be copied through."""
    return reinterpret(tensor, (span(tensor),), (1,), 0)


def unfilled_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return new memory in the same layout.

    In deterministic mode ``torch.empty`` launches a fill, which a graph repeats.
    """
    storage = torch.UntypedStorage(span(tensor) * tensor.element_size(), device=tensor.device)
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage, 0, tensor.shape, tensor.stride())


def is_lazy(tensor: torch.Tensor) -> bool:
    """Say whether its values are not what a kernel would read: it is a negated view, or autograd's zeros."""
    return tensor.is_neg() or tensor._is_zerotensor()


def in_memory(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor).copy_(tensor) if is_lazy(tensor) else tensor


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor inside those of ``torch.func`` transforms."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


running_node: Callable[[], Any] = torch._C._current_autograd_node


def compiled_nodes(results: Sequence[Any]) -> Iterator[tuple[Any, str]]:
    """Yield the autograd nodes of compiled graphs behind these results or their bases, each with its result's device
    type.
    """
    for result in results:
        if isinstance(result, torch.Tensor) and result.requires_grad:
            node = (result if result._base is None else result._base).grad_fn
            if type(node).__name__ == "CompiledFunctionBackward":
                yield node, result.device.type


Edge = tuple[Any, int]  # This is a node of autograd's graph, and the number of one of its outputs.


def edge_of(tensor: torch.Tensor | GradientEdge) -> Edge:
    return tensor.node if isinstance(tensor, GradientEdge) else tensor.grad_fn, tensor.output_nr


def edges_behind(roots: Iterable[Edge]) -> set[Edge]:
    found, pending = set[Edge](), list(roots)
    while pending:
        if (edge := pending.pop())[0] is not None and edge not in found:
            found.add(edge)
            pending += edge[0].next_functions
    return found


def what_is(value: Any) -> str:
    """Name something that is no plain tensor, for a message."""
    if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is not torch.strided:
        return f"a tensor whose layout is {value.layout}"
    return f"a {type(value).__name__}, which is no plain tensor"


def saved_count(node: Any) -> int:
    """Return how many of a compiled forward's last results went to its autograd node. Fewer are counted if in doubt."""
    others = (getattr(node, name, ()) for name in ("symints", "_tensors_no_vc_check", "opaque_objects"))
    return len(node._raw_saved_tensors) + sum(map(len, others))


def sharing_versions(values: Sequence[Any], owners: Sequence[Any]) -> list[Any]:
    """Return the values, each tensor with the version counter of the first owner or value that has its storage."""
    first: dict[int, torch.Tensor] = {}
    found = []
    for number, value in enumerate([*owners, *values]):
        if isinstance(value, torch.Tensor) and torch._C._has_storage(value) and not value.is_inference():
            owner = first.setdefault(value.untyped_storage()._cdata, value)
            if owner is not value and number >= len(owners):
                twin = owner.detach()
                twin.data, value = value, twin  # This replaces all but the counter.
        found.append(value)
    return found[len(owners) :]


def versions_of(values: Sequence[Any]) -> list[int]:
    return [value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0 for value in values]


count_writes: Callable[[list[torch.Tensor]], None] = torch._C._increment_version


def saving_is_hooked() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def leaving_transforms(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return ``fn``, made to leave the ``torch.func`` transforms that an exception finds it in."""

    def run(*args: Any) -> Any:
        depth = _functorch.get_dynamic_layer_stack_depth()
        try:
            return fn(*args)
        finally:
            while _functorch.get_dynamic_layer_stack_depth() > depth:
                kind = _functorch.peek_interpreter_stack().key().name.lower()
                getattr(_functorch, f"_{'func' if kind == 'functionalize' else kind}_decrement_nesting")()

    return run


def device_tensors(value: object, device_type: str | None = None) -> list[torch.Tensor]:
    """Return the strided tensors in nested lists and tuples as stored, of one device type if it is given."""
    strided = (t for t in _leaves(value) if t.layout == torch.strided and device_type in (None, t.device.type))
    return list(map(as_stored, strided))


def as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view without any lazy conjugation or negation.

    On a lazy view, torch's ``record_stream`` records a copy, writes that back and corrupts the host's heap.
    """
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return torch._neg_view(tensor) if tensor.is_neg() else tensor


def _leaves(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield unwrapped(value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
