"""Runs Dynamo's graph in eager on copies, as it is or with the errors that rounding could make."""

import contextlib
import functools
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Interpreter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from devabs.compat.tensors import ALIGNMENT, device_tensors, flat, fork_rng, is_plain, strided_clone
from devabs.frontend.reader.operators import behaviour

aten = torch.ops.aten
_SMALL = 1 << 20  # An input of fewer bytes is copied in any case, since some operators write one without saying so.
_PERIOD = 4099  # The noise repeats after so many elements.
_TF32 = 2.0**-10
# The noise is in units of a dtype's precision. Long sums in float32 and float64 lose several of those.
_UNITS_IN_FULL_PRECISION = 16
_MOVES = {aten.clone, aten.copy_, aten.cat, aten.stack, aten.index, aten.index_select, aten.gather, aten.embedding}
_MOVES |= {
    aten._unsafe_view,
    aten.flip,
    aten.repeat,
    aten.constant_pad_nd,
    aten._local_scalar_dense,
    aten.lift_fresh_copy,
}
_EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


class HasEffects(Exception):
    """The user would notice if the graph ran once more."""


def is_copied(tensor: torch.Tensor, is_written: bool) -> bool:
    is_small = tensor.nbytes < _SMALL and not isinstance(tensor, torch.nn.Parameter)
    return is_written or is_small or bool(tensor.data_ptr() % ALIGNMENT)


def copies_of(args: Sequence[Any], written: Container[int]) -> list[Any]:
    """Return stand-ins with no history and no hooks, which a run may write."""

    def copy(position: int, tensor: torch.Tensor) -> torch.Tensor:
        found = tensor.detach()
        if is_copied(tensor, position in written) and tensor.numel():
            found = strided_clone(found)
        found.requires_grad_(tensor.requires_grad)
        # Autograd lets no leaf be written.
        return found.clone() if position in written and not tensor.is_leaf else found

    return [copy(p, value) if isinstance(value, torch.Tensor) else value for p, value in enumerate(args)]


def run_in_eager(module: GraphModule, args: Sequence[Any]) -> Any:
    """After an error it still runs the nodes that take no tensor, which leave the contexts that the graph entered."""
    interpreter = _Interpreter(module)
    try:
        return interpreter.run(*args)
    except Exception:
        values = interpreter.env
        for node in (each for each in module.graph.nodes if each > interpreter.latest and each.op == "call_function"):
            if all(each in values and not isinstance(values[each], torch.Tensor) for each in node.all_input_nodes):
                with contextlib.suppress(HasEffects):
                    values[node] = interpreter.run_node(node)
        raise


class _Interpreter(Interpreter):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback, self.latest = False, next(iter(module.graph.nodes))

    def run_node(self, node: Any) -> Any:
        self.latest = max(self.latest, node)
        return super().run_node(node)


class Rounding(TorchDispatchMode):
    """Refuses operators that have effects, and moves the inputs of the others by up to so many units in the last place.

    An operator that rounds gives the exact result for inputs that are a little off. So this shows how far rounding can
    move a graph's results, also through cancellation, ties and routing. At the first random operator it enters a fork
    of the generator into ``undo``.
    """

    def __init__(self, place: torch.device, given: Sequence[Any], undo: contextlib.ExitStack) -> None:
        super().__init__()
        self._users = {tensor.untyped_storage() for tensor in device_tensors(given)}  # No run may write these.
        self.units, self.is_random = 0, False
        self._place, self._undo = place, undo
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        does = behaviour(op, args, kwargs, self._place.type)
        if does.collective or (does.hidden_state and op.namespace != "aten") or op is aten._print.default:
            raise HasEffects(f"{does.name} may have effects")
        if op.namespace != "aten" and does.uncapturable:
            raise HasEffects(f"{does.name} must run just once for each call")
        if kwargs.get("generator") is not None:
            raise HasEffects(f"{does.name} is given a generator")
        written = [value for key, value in (*enumerate(args), *kwargs.items()) if key in does.written]
        if any(tensor.untyped_storage() in self._users for tensor in device_tensors(written)):
            raise HasEffects(f"{does.name} writes an input unexpectedly")
        if does.random and not self.is_random:
            self.is_random = True
            self._undo.enter_context(fork_rng(self._place))
        if self.units and not (op.is_view or op.overloadpacket in _MOVES):
            moved = functools.partial(tree_map_only, torch.Tensor, functools.partial(self._moved, does.name))
            args = [value if position in does.written else moved(value) for position, value in enumerate(args)]
        result = op(*args, **kwargs)
        if op.overloadpacket in _EMPTY and result.is_floating_point():  # What is never written is not compared.
            result.fill_(torch.nan)
        return result

    def _moved(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        is_statistic = "_norm" in name and tensor.dim() == 1  # It may be written, though the schema does not say so.
        if not (is_plain(tensor) and tensor.numel()) or is_statistic:
            return tensor
        if tensor.is_complex() and not tensor.is_conj():
            return torch.view_as_complex(self._moved(name, torch.view_as_real(tensor)))
        if not tensor.is_floating_point() or tensor.itemsize < 2 or tensor.is_neg():
            return tensor
        unit = torch.finfo(tensor.dtype).eps * (_UNITS_IN_FULL_PRECISION if tensor.itemsize > 2 else 1)
        if tensor.dtype is torch.float32 and _may_round_to_tf32(name, tensor):
            unit = _TF32
        old = flat(copy := strided_clone(tensor))
        noise = (torch.rand(_PERIOD, generator=self._generator) * 2 - 1) * unit * self.units
        new = old.addcmul(old, noise.to(old.device, old.dtype).repeat(len(old) // _PERIOD + 1)[: len(old)])
        old.copy_(new.where(new.isfinite(), old))
        return copy


def _may_round_to_tf32(name: str, tensor: torch.Tensor) -> bool:
    """A GPU's convolutions and recurrent networks do by default, and its matmuls if asked."""
    if "conv" in name or "rnn" in name:
        return not tensor.is_cpu
    backend = torch.backends.mkldnn if tensor.is_cpu else torch.backends.cuda
    return ("mm" in name or "attention" in name) and backend.matmul.fp32_precision not in ("ieee", "none")  # type: ignore[union-attr]
