"""Reads a function of Inductor's wrapper into a program. What is not understood becomes a barrier."""

import ast
import re
from collections import ChainMap
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from devabs.frontend.reader import fixed_sizes, generated, host_numbers, partial_sums, subgraphs, typed
from devabs.frontend.reader.calls import Arguments, describe_call
from devabs.frontend.reader.expressions import (
    REALIGNERS,
    Substitute,
    Unreadable,
    callee,
    function_named,
    is_pure,
    is_symbol,
    names,
    operands,
)
from devabs.frontend.reader.operators import GENERATOR, HIDDEN_STATE, Behaviour
from devabs.ir.operands import RAW_STREAM, Buffer, Constant, Operand, Symbol
from devabs.ir.program import Allocation, Launch, Origin, Program, has_seed_on_host
from devabs.ir.region import Region
from devabs.ir.statements import Assign, CppCall, Statement, TritonCall

_ORIGINS = re.compile(r" +# [\w ]*Source Nodes: \[(.*?)\]")
_METADATA = ("size", "stride", "storage_offset")


@dataclass(frozen=True)
class Reading:
    program: Program
    realigned: frozenset[str]  # These are inputs that the kernels take to be aligned.
    calls: frozenset[str]  # These are the module's other functions that it uses.


def input_names(source: str) -> list[str]:
    unpacking = re.search(r"^def call\(args\):\n +(.*) = args$", source, re.MULTILINE)
    return re.findall(r"\w+", unpacking[1]) if unpacking else []


def read(
    source: str,
    function: str,
    namespace: Mapping[str, Any],
    args: Sequence[object],
    device: torch.device,
    origins: Mapping[str, Origin],
    fixes_sizes: bool = False,
) -> Reading:
    """Read one function, given one call's arguments and the device that the program is to be planned for."""
    module = ast.parse(source)
    defined = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    bodies = {node.name: node for node in defined if ast.unparse(node.args) == "args"}
    definition = function_named(function, module)
    if numbers := host_numbers.names_of_numbers(definition, args):
        host_numbers.TakeNumbers(numbers).visit(definition)
    subgraphs.inline(definition, bodies)
    fixed = fixed_sizes.fix(definition, args) if fixes_sizes else frozenset()
    partial_sums.SpellOut().visit(definition)
    calls = names(definition) & bodies.keys()
    reader = _Reader(namespace, generated.cpp_kernels(module), args, device)
    for number, line in enumerate(source.split("\n"), 1):
        if comment := _ORIGINS.match(line):  # It heads the next launch.
            reader.comments[number + 1] = tuple(dict.fromkeys(filter(None, map(origins.get, comment[1].split(", ")))))
    reader.block(definition.body)
    reader.scalars -= fixed
    return Reading(reader.finish(), frozenset(reader.realigned), frozenset(calls))


class _Reader:
    def __init__(
        self,
        namespace: Mapping[str, Any],
        cpp: dict[str, generated.Kernel],
        args: Sequence[object],
        device: torch.device,
    ) -> None:
        self.namespace, self.cpp, self.args, self.device = namespace, cpp, args, device
        self.inputs: list[str] = []
        self.prologue: list[Statement] = []
        self.launches: list[Launch] = []
        self.results: list[ast.expr] | None = None
        self.values: dict[str, ast.expr] = {}
        self.tensors: set[str] = set()
        self.scalars: set[str] = set()
        self.definer: dict[str, int] = {}
        self.allocations: dict[str, Allocation] = {}
        self.sizes: dict[str, set[str]] = {}
        self.aliases: dict[str, frozenset[str]] = {}
        self.realigned: set[str] = set()
        self.comments: dict[int, tuple[Origin, ...]] = {}
        self.origins: tuple[Origin, ...] = ()
        self.elsewhere = {name for name, value in namespace.items() if self.is_elsewhere(value)}

    def is_elsewhere(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.device != self.device

    def lookup(self, name: str) -> Operand | None:
        return Symbol(name) if name in self.scalars else Buffer(name) if name in self.tensors else None

    def operand(self, node: ast.expr) -> Operand:
        return typed.operand(node, self.lookup)

    def code(self, statement: ast.stmt) -> tuple[Statement, ...]:
        return typed.statements(statement, self.lookup, self.cpp)

    def block(self, body: list[ast.stmt]) -> None:
        for statement in body:
            self.origins = self.comments.get(statement.lineno, self.origins)
            if self.results is not None:
                raise Unreadable("it goes on after returning")
            if isinstance(statement, ast.With):
                if not re.fullmatch(
                    r"torch\.\w+\.(\w+\.)?(_DeviceGuard|device)", callee(statement.items[0].context_expr)
                ):
                    raise Unreadable(f"it uses the context {ast.unparse(statement.items[0])}")
                self.block(statement.body)
            elif not self.skipped(statement):
                self.statement(statement)

    def skipped(self, statement: ast.stmt) -> bool:
        """Take in the statements that our wrapper has its own form of."""
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Name("args")):
                self.unpack([ast.unparse(target) for target in targets])
            case ast.Assign([ast.Name(name)], value) if callee(value) == "get_raw_stream":
                self.values[name] = ast.Name(RAW_STREAM, ast.Load())
            case ast.Assign([ast.Name(name)], value) if ast.unparse(value) in [f"{fn}({name})" for fn in REALIGNERS]:
                self.realigned.add(name)
            case ast.Expr(value):
                return bool(re.fullmatch(r"args\.clear|torch\.\w+\.set_device", callee(value)))
            case _:
                return isinstance(statement, ast.Delete | ast.Pass)
        return True

    def unpack(self, targets: list[str]) -> None:
        if self.inputs or len(targets) != len(self.args):
            raise Unreadable("it does not unpack its arguments once")
        self.inputs = targets
        for name, value in zip(targets, self.args):
            (self.scalars if isinstance(value, int | float | None) else self.tensors).add(name)
            if self.is_elsewhere(value) or (name in self.tensors and not isinstance(value, torch.Tensor)):
                self.elsewhere.add(name)

    def statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                self.assign(name, Substitute(self.values).visit(value))
                return
        statement = self.substituted(statement)
        match statement:
            case ast.Return(ast.Tuple(results)) if not any(callee(n).endswith(".item") for n in ast.walk(statement)):
                self.results = results
            case ast.Return(ast.Tuple(results)):
                self.results = [self.computed(f"result{number}", result) for number, result in enumerate(results)]
            case ast.Expr(value) if callee(value).startswith("assert_"):
                self.attach(statement)
            case ast.If(test, [ast.Raise()], []) if is_pure(test, self.tensors) and not names(test) & self.tensors:
                self.attach(statement)
            case ast.Expr(ast.Call() as call) if known := self.described(call, self.tensors):
                self.launch(statement, *known)
            case _:
                self.barrier(statement)

    def described(self, call: ast.Call, tensors: Container[str]) -> tuple[Behaviour, Arguments] | None:
        return describe_call(call, self.namespace, self.cpp, tensors, self.device.type)

    def substituted(self, statement: ast.stmt) -> ast.stmt:
        # A block that asks for the raw stream runs as a barrier, so it may do that, under a name that is not ours.
        own = [name for name in names(statement, ast.Store) if "stream" in name]
        renamed = {name: ast.Name(self.fresh(f"{name}_"), ast.Load()) for name in own}
        return ast.fix_missing_locations(Substitute(ChainMap(renamed, self.values)).visit(statement))  # type: ignore[arg-type]

    def computed(self, name: str, value: ast.expr) -> ast.expr:
        self.assign(name, value)
        return self.values.get(name, ast.Name(name, ast.Load()))

    def fresh(self, name: str) -> str:
        while name in self.tensors or name in self.scalars or name in self.values:
            name += "_"
        return name

    def assign(self, name: str, value: ast.expr) -> None:
        used = self.variables(value)
        is_list = any(isinstance(node, ast.List) for node in ast.walk(value))  # It may be filled in later.
        if is_pure(value, self.tensors) and not is_list and not (is_symbol(name) and name not in self.scalars):
            self.values[name] = value
            return
        if (target := self.fresh(name)) != name:
            self.values[name] = ast.Name(target, ast.Load())
        statement = ast.fix_missing_locations(ast.Assign([ast.Name(target, ast.Store())], value, lineno=0))
        calls = [node for node in ast.walk(value) if isinstance(node, ast.Call)]
        if any(callee(call).startswith("empty_strided") for call in calls):
            self.allocate(target, value)
        elif not is_list and (not used & self.tensors or all(callee(c).endswith(_METADATA) for c in calls)):
            self.derive(target, statement, used, of_sizes=bool(calls) or not used & self.tensors)
        elif isinstance(value, ast.Call) and (known := self.described(value, self.tensors)):
            self.launch(statement, *known)
        else:
            self.barrier(statement)

    def derive(self, name: str, statement: ast.Assign, used: set[str], of_sizes: bool) -> None:
        """Take in a size, or an item of a launch's result, as part of what it comes from."""
        if of_sizes and not used & self.tensors and not is_pure(statement.value, self.tensors):
            known = isinstance(statement.value, ast.Call) and self.described(statement.value, ())
            return self.launch(statement, *known) if known else self.barrier(statement)
        is_item = isinstance(statement.value, ast.Subscript) and used & self.definer.keys()
        if used & self.allocations.keys() or not (of_sizes or is_item):
            return self.barrier(statement)
        index = self.attach(statement)
        (self.scalars if of_sizes else self.tensors).add(name)
        if index is None:
            return None
        self.definer[name] = index
        launch = self.launches[index]
        launch = replace(launch, defines=(*launch.defines, name))
        if of_sizes:
            reason = launch.uncapturable or f"the size of what {launch.name} returns depends on its data"
            launch = replace(launch, barrier=True, uncapturable=reason)
        else:
            launch = replace(launch, writes=(*launch.writes, Region(name)))
            for whole in used & self.tensors:
                items = {item for item in self.aliases.get(whole, ()) if self.definer.get(item) == index}
                self.aliases[name] = self.aliases.get(whole, frozenset()) - (set() if launch.barrier else items)
                self.aliases[whole] = self.aliases.get(whole, frozenset()) | {name}
                self.elsewhere |= {name} if whole in self.elsewhere else set()
        self.launches[index] = launch
        return None

    def attach(self, statement: ast.stmt) -> int | None:
        """Run a host statement as soon as what it needs exists, and return that launch's index."""
        used = self.variables(statement)
        if used & self.allocations.keys():  # It checks sizes that we set ourselves.
            return None
        index = max((self.definer[name] for name in used if name in self.definer), default=None)
        if index is None:
            self.prologue += self.code(statement)
        else:
            launch = self.launches[index]
            uses = launch.uses | used.difference(launch.defines)
            self.launches[index] = replace(launch, code=launch.code + self.code(statement), uses=uses)
        return index

    def allocate(self, name: str, value: ast.expr) -> None:
        code = ast.unparse(value)
        if "p2p" in code:
            raise Unreadable("it allocates memory that is shared between ranks")
        self.allocations[name], self.sizes[name] = Allocation.of(self.operand(value)), self.variables(value)
        self.tensors.add(name)
        if not re.search(rf"empty_strided_{self.device.type}|device='{self.device.type}", code):
            self.elsewhere.add(name)

    def variables(self, node: ast.AST) -> set[str]:
        used = {name for name in names(node) if name in self.tensors or name in self.scalars}
        return used.union(*(self.sizes.get(name, ()) for name in used))

    def regions(self, found: Sequence[tuple[object, Region]]) -> list[Region]:
        hidden = [Region(other) for _, region in found for other in sorted(self.aliases.get(region.buffer, ()))]
        return list(dict.fromkeys([region for _, region in found] + hidden))

    def launch(self, statement: ast.stmt, does: Behaviour, arguments: Arguments) -> None:
        if does.changes_storage:
            raise Unreadable(f"{does.name} changes a tensor's storage")
        read: list[tuple[ast.expr, Region]] = []
        written: list[tuple[ast.expr, Region]] = []
        for key, argument in arguments.items():
            (written if key in does.written else read).extend(operands(argument, self.tensors))
        code, defined = ast.unparse(statement), sorted(names(statement, ast.Store))
        needed = set().union(*(names(argument) for key, argument in arguments.items() if key not in does.unused))
        is_host_code = self.device.type != "cpu" and (does.name in self.cpp or "'cpu'" in code)
        elsewhere = is_host_code or bool(needed & self.elsewhere)
        ordering = [GENERATOR] * (does.random or does.hidden_state) + [HIDDEN_STATE] * does.hidden_state
        filled = [] if does.returns_views and not does.collective else defined  # To make a view is not to write it.
        self.add(
            Launch(
                name=does.name,
                code=self.code(statement),
                reads=tuple(self.regions(read)),
                writes=(*self.regions(written), *map(Region, defined + ordering)),
                uses=frozenset(self.variables(statement)),
                defines=tuple(defined),
                barrier=elsewhere,
                on_host=does.hidden_state,
                random=does.random,
                cannot_fault=does.cannot_fault,
                programmatic=does.programmatic,
                collective=does.collective,
                uncapturable=f"{does.name} touches memory off {self.device}" if elsewhere else does.uncapturable,
                touched=(
                    tuple(self.operand(node) for node, _ in read),
                    (*(self.operand(node) for node, _ in written), *map(Buffer, filled)),
                ),
            ),
            views_of=self.regions(read + written) if does.returns_views else [],
        )
        self.elsewhere.update(defined if elsewhere and not has_seed_on_host(does.name) else ())

    def barrier(self, statement: ast.stmt) -> None:
        """Keep a statement as it is. It may read, write and return views of everything that it names."""
        if any(isinstance(node, ast.Return | ast.Global | ast.Nonlocal) for node in ast.walk(statement)):
            raise Unreadable("it returns from inside a block")
        text, code, used = ast.unparse(statement), self.code(statement), self.variables(statement)
        if re.search(r"\b(set_|resize_\w*)[.(]", text) or "args" in names(statement):
            raise Unreadable(f"it may change a tensor's storage in `{_brief(text)}`")
        stored = names(statement, ast.Store)
        last = self.launches[-1] if self.launches and self.launches[-1].name == "host code" else None
        # Host statements in a row make one barrier, unless this one needs memory that an earlier one sizes.
        if last is None or any(self.sizes[name] & set(last.defines) for name in used & self.sizes.keys()):
            reason = f"`{_brief(text)}` runs on the host"
            last = Launch("host code", (), barrier=True, uncapturable=reason)
        else:
            self.launches.pop()
        if again := {name for name in stored - set(last.defines) if name in self.tensors or name in self.scalars}:
            raise Unreadable(f"it assigns {min(again)} twice")
        defined = sorted(stored - set(last.defines))
        if not isinstance(statement, ast.Assign):  # A branch may leave them unset.
            code = (*(Assign(name, Constant(None)) for name in defined), *code)
        if isinstance(statement, ast.If | ast.While):
            last = replace(last, uncapturable="the host decides a branch or a loop")
        touched = self.regions([(name, Region(name)) for name in sorted(used & self.tensors)])
        self.add(
            replace(
                last,
                code=(*last.code, *code),
                writes=tuple(dict.fromkeys([*last.writes, *touched, *map(Region, defined)])),
                uses=last.uses | used.difference(last.defines),
                defines=(*last.defines, *defined),
            ),
            views_of=touched,
        )

    def add(self, launch: Launch, views_of: list[Region]) -> None:
        for name in launch.defines:
            self.definer[name] = len(self.launches)
            if is_symbol(name):
                self.scalars.add(name)
                reason = launch.uncapturable or f"{launch.name} returns a size that depends on its data"
                launch = replace(launch, barrier=True, uncapturable=reason)
            else:
                self.tensors.add(name)
                self.aliases[name] = self.aliases.get(name, frozenset()) | {r.buffer for r in views_of} - {name}
        self.launches.append(replace(launch, origins=launch.origins + self.origins))
        self.origins = ()

    def finish(self) -> Program:
        if self.results is None:
            raise Unreadable("it does not return a tuple")
        return Program(
            inputs=tuple(self.inputs),
            launches=_with_own_origins(self.launches),
            results=tuple(map(self.operand, self.results)),
            result_uses=frozenset(self.variables(ast.Tuple(self.results))),
            prologue=tuple(self.prologue),
            allocations=self.allocations,
            aliases={name: buffers for name, buffers in self.aliases.items() if buffers},
            scalars=frozenset(self.scalars),
        )


def _with_own_origins(launches: list[Launch]) -> tuple[Launch, ...]:
    """Inductor names, for a library call, all that made its operands too, and for those kernels that call."""
    is_generated = [isinstance(launch.code[0], TritonCall | CppCall) for launch in launches]
    called = {origin for launch, made in zip(launches, is_generated) if not made for origin in launch.origins[-1:]}
    own = (
        tuple(origin for origin in launch.origins if made and origin not in called) or launch.origins[-1:]
        for launch, made in zip(launches, is_generated)
    )
    return tuple(replace(launch, origins=origins) for launch, origins in zip(launches, own))


def _brief(code: str) -> str:
    line = code.partition("\n")[0]
    return line if len(line) <= 60 else line[:57] + "..."
