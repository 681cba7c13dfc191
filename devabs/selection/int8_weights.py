"""Has a product read a weight in int8, where a generated kernel would first convert all of it, and perhaps scale it."""

import ast
import copy
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from devabs.compat.tensors import is_dense
from devabs.ir.operands import Buffer, View
from devabs.ir.program import Launch
from devabs.ir.statements import variables
from devabs.selection import generated
from devabs.selection.own_kernels import Offer, Selection
from devabs.selection.patterns.layouts import INT8_MATMUL, MATMUL, Call

_STORE = re.compile(r"tl\.store\((?P<out>\w+) \+ xindex, (?P<value>.*), (?:None|xmask)\)")
_LOAD = re.compile(r"tl\.load\((\w+) \+ ([\w /%]+), (?:None|xmask)(?:, eviction_policy='\w+')?\)")
_SCALES = torch.bfloat16, torch.float16, torch.float32


def read_int8_weights(selection: Selection, namespace: Mapping[str, Any], offer: Offer) -> Selection:
    """A product that is changed here has no library's call left, so the backend must have taken it."""
    program, calls, gone = selection.program, dict(selection.calls), dict[int, str]()
    launches = list(program.launches)
    writers = {region.buffer: index for index, launch in enumerate(launches) for region in launch.writes}
    users = Counter(name for launch in launches for name in launch.uses)
    users.update([*program.result_uses, *(name for names in program.aliases.values() for name in names)])
    constant = set(program.inputs) - writers.keys()
    for index, call in selection.calls.items():
        buffer = generated.start_of(call.operands[-2]) if call.operator == MATMUL else None
        if not buffer or buffer not in program.allocations or users[buffer] != 2 or writers.get(buffer, index) >= index:
            continue
        converts = launches[writers[buffer]]
        if not constant.issuperset(region.buffer for region in converts.reads):
            continue
        if any(buffer in variables(each) for each in call.operands[:-2]):
            continue
        found = (kernel := generated.described(converts, namespace)) and _narrowed(call, kernel, buffer)
        if found and offer(found.operator, [found.tensors], found.options):
            calls[index], launches[index] = found, _joined(converts, launches[index], buffer)
            gone[writers[buffer]] = buffer
    if not gone:
        return selection
    program = replace(
        program,
        launches=tuple(launch for index, launch in enumerate(launches) if index not in gone),
        allocations={name: each for name, each in program.allocations.items() if name not in gone.values()},
    )
    return Selection.of(program, {id(launches[index]): call for index, call in calls.items()}, selection.kernels)


def _joined(converts: Launch, product: Launch, buffer: str) -> Launch:
    others = (each for each in product.touched[0] if buffer not in variables(each))
    return replace(
        product,
        reads=(*(region for region in product.reads if region.buffer != buffer), *converts.reads),
        uses=(product.uses | converts.uses) - {buffer},
        touched=((*others, *converts.touched[0]), product.touched[1]),
        origins=tuple(dict.fromkeys((*converts.origins, *product.origins))),
    )


def _narrowed(call: Call, kernel: generated.Generated, buffer: str) -> Call | None:
    *_, right, out = call.tensors
    if right.dim() != 2 or not is_dense(right) or kernel.counts != (right.numel(),) or 1 in right.shape:
        return None
    if not (loads := _factors(kernel, buffer)):
        return None
    (k, n), weight = right.shape, loads.pop("xindex", None)
    scales = loads.pop(f"xindex // {k}" if right.stride(0) == 1 else f"xindex % {n}", None)
    if loads or weight is None or kernel.layouts[weight].dtype != torch.int8:
        return None
    if scales is not None and kernel.layouts[scales].dtype not in _SCALES:
        return None
    operands, tensors = list(call.operands), list(call.tensors)
    for position, like in [(weight, right), *([] if scales is None else [(scales, out.new_empty(n))])]:
        if not (name := generated.start_of(kernel.operands[position])) or kernel.layouts[position].storage_offset():
            return None
        place = slice(-2, -1) if like is right else slice(0)
        operands[place] = [View(Buffer(name), tuple(like.shape), like.stride(), 0)]
        tensors[place] = [torch.empty_like(like, dtype=kernel.layouts[position].dtype)]
    return Call(INT8_MATMUL, tuple(operands), tuple(tensors), {"scaled": scales is not None})


def _factors(kernel: generated.Generated, buffer: str) -> dict[str, int] | None:
    """If a kernel only fills a buffer with a product of loads, return each one's argument by its index."""
    definition = next(node for node in ast.parse(kernel.source).body if isinstance(node, ast.FunctionDef))
    inliner, effects = _Inliner(), []
    for statement in definition.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) if re.fullmatch(r"x\d+|tmp\d+", name):
                inliner.values[name] = inliner.visit(value)
            case ast.Assign() | ast.Expr(ast.Call(args=[])):  # These set its indices up, or wait for its turn.
                pass
            case _:
                effects.append(statement)
        if len(inliner.values) > 8:
            return None
    if len(effects) != 1 or not (store := _STORE.fullmatch(ast.unparse(inliner.visit(effects[0])))):
        return None
    if store["out"] not in kernel.pointers or kernel.pointers.index(store["out"]) != kernel.position_of(buffer):
        return None
    loads = [_LOAD.fullmatch(factor) for factor in store["value"].replace(".to(tl.float32)", "").split(" * ")]
    found = {load[2]: kernel.pointers.index(load[1]) for load in loads if load and load[1] in kernel.pointers}
    return found if len(found) == len(loads) else None


class _Inliner(ast.NodeTransformer):
    def __init__(self) -> None:
        self.values: dict[str, ast.expr] = {}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return copy.deepcopy(self.values.get(node.id, node))
