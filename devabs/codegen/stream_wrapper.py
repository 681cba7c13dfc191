"""The wrapper of a function that places work on streams itself."""

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence

from devabs.codegen.lines import Lines, listed
from devabs.ir.trace import DeviceKey, Op, Placed, Work
from devabs.overrides import DeviceOpOverrides
from devabs.passes.user_streams.clocks import Clocks
from devabs.passes.user_streams.fork_join import interface, streams_of, uses

Backends = Mapping[str, DeviceOpOverrides]


def emit_program(placed: Placed, backends: Backends, queueable: Container[str]) -> str:
    """Write ``call(args, streams, events)``, which takes the backends' own stream and event objects.

    Where kernels run on the host, ``queueable`` work goes to its stream's queue, and the rest runs inline.
    """
    emitter = _Emitter(placed, backends, queueable, captured=False)
    emitter.program()
    return str(emitter.out)


def emit_fork_join(placed: Placed, position: int, backends: Backends) -> str:
    """Write ``call(args, streams)`` for capture, with stand-ins for the streams of ``streams_of``."""
    emitter = _Emitter(placed, backends, (), captured=True)
    emitter.fork_join_alone(position)
    return str(emitter.out)


class _Emitter:
    def __init__(self, placed: Placed, backends: Backends, queueable: Container[str], captured: bool) -> None:
        self.placed, self.backends, self.queueable, self.captured = placed, backends, queueable, captured
        self.out = Lines()
        self.named: str | None = None  # This is the backend that `ops` names.
        self.current: dict[DeviceKey, int | None] = dict(placed.ambient)
        work = [o.work for op in placed.ops for o in (op, *op.ops) if o.work]
        self.states = [w for w in work if w.kind == "state" and not w.label.endswith("_nesting")]
        # Queued launches carry the grad mode to their thread, but neither other state nor autograd's bookkeeping.
        self.all_on_host = any(w.records_grad or (w.kind == "state" and w.label != "_set_grad_enabled") for w in work)

    def hooks(self, device: DeviceKey) -> DeviceOpOverrides:
        """Return the backend of a device, which the text that follows may call as ``ops``."""
        if self.named != device[0]:
            self.out.add(f"ops = backends[{device[0]!r}]")
            self.named = device[0]
        return self.backends[device[0]]

    def on(self, stream: int) -> DeviceOpOverrides:
        return self.hooks(self.placed.devices[stream])

    def index(self, stream: int) -> str:
        return str(self.placed.devices[stream][1])

    @contextlib.contextmanager
    def branch(self, header: str) -> Iterator[None]:
        """Return a block that may not run, or may start at any point of the code before it."""
        current, self.named = dict(self.current), None
        with self.out.block(header):
            yield
        self.current, self.named = current, None

    def header(self, what: str) -> None:
        self.out.comment(what)
        self.out.add(*(ops.codegen_imports() for ops in self.backends.values()))

    def program(self) -> None:
        out, placed, trace = self.out, self.placed, self.placed.trace
        self.header(f"the function's own streams: {', '.join(f'{name}:{index}' for name, index in placed.devices)}")
        with out.block("def call(args, streams, events):"):
            out.unpack(trace.inputs, "args")
            out.add("args.clear()")
            out.unpack((f"stream{number}" for number in range(len(placed.devices))), "streams")
            out.unpack((f"event{number}" for number in range(placed.events)), "events")
            out.add(*(f"resting{number} = stream{number}" for number in placed.ambient.values()))
            out.add("resting_device = None", *(["changed = 0"] if self.states else []))
            for name in dict.fromkeys(name for name, _ in placed.ambient):
                out.add(f"index_{name} = backends[{name!r}].current_device()")
            with out.block("try:"):
                self.body(placed.ops, trace.results, dict(placed.ambient))
            if self.states:
                with self.branch("except BaseException:"):
                    self.unwind()
            # A fork-join on the caller's stream leaves everything as it was, unless it raises.
            stays = all(op.operation == "fork_join" and op.stream in placed.ambient.values() for op in placed.ops)
            with self.branch("except BaseException:" if stays else "finally:"):
                self.restore()
                out.add("raise" * stays)
            for entered in placed.still_open:
                target = f"stream{entered}" if isinstance(entered, int) else "None"
                name, index = placed.devices[entered] if isinstance(entered, int) else entered
                out.add(f"enter(backends[{name!r}], {index}, {target})")
            out.add(f"return ({listed(trace.results)})")

    def unwind(self) -> None:
        """Leave the contexts that an exception finds open, by making the remaining changes of state."""
        reachable: set[str] = set()
        for number, work in enumerate(self.states):
            if reachable.issuperset(work.uses):
                reachable.update(work.defines)
                with self.out.block(f"if changed <= {number}:"):
                    self.call(work)
        self.out.add("raise")

    def restore(self) -> None:
        for device, number in self.placed.ambient.items():
            self.out.add(self.hooks(device).codegen_set_stream(f"resting{number}"))
        for device in {name: (name, index) for name, index in self.placed.ambient}.values():
            self.out.add(self.hooks(device).codegen_set_device(f"index_{device[0]}"))
        with self.out.block("if resting_device:"):
            self.out.add("set_device(resting_device)")

    def fork_join_alone(self, position: int) -> None:
        fork_join = self.placed.ops[position]
        taken, given = interface(self.placed, position)
        numbers = streams_of(fork_join)
        self.header(f"fork_join{position}, captured as one graph of {len(numbers)} streams")
        with self.out.block("def call(args, streams):"):
            self.out.unpack(taken, "args")
            self.out.unpack((f"stream{number}" for number in numbers), "streams")
            self.current = {self.placed.devices[numbers[0]]: numbers[0]}
            self.body(fork_join.ops, given, dict(self.current))
            root = self.on(numbers[0])
            if not root.queues_on_host:
                self.out.add(f"return [{', '.join(given)}]")
                return
            with self.out.block("def finish():"):
                self.out.add(f"tasks.results[:] = [{', '.join(given)}]")
            self.out.add(root.codegen_launch(f"stream{numbers[0]}", "tasks(finish)"), "return tasks")

    def body(self, ops: Sequence[Op], results: Sequence[str], home: dict[DeviceKey, int | None]) -> None:
        """Write ops whose results go to the streams of ``home``."""
        scope = _Scope(self, ops, results, home)
        queued = [op for op in ops if scope.is_queued(op)]
        if not queued:
            scope.run()
            return
        self.out.add("tasks = Tasks()")
        if defined := [name for op in queued if op.work for name in op.work.defines]:
            self.out.add(" = ".join([*defined, "None"]))
        if self.captured:
            scope.run()
            return
        with self.out.block("try:"):
            scope.run()
        with self.branch("finally:"):  # The caller's next operator runs on the host at once.
            for stream in dict.fromkeys(op.stream for op in queued if op.stream is not None):
                self.drain(stream)
        self.out.add("tasks.check()")

    def drain(self, stream: int) -> None:
        if self.backends[self.placed.devices[stream][0]].queues_on_host:
            self.out.add(self.on(stream).codegen_drain(f"stream{stream}", self.index(stream)))

    def switch(self, device: DeviceKey, stream: int) -> None:
        if self.current.get(device) != stream:
            self.out.add(self.hooks(device).codegen_set_stream(f"stream{stream}"))
            self.current[device] = stream

    def call(self, work: Work) -> None:
        targets = f"{listed(work.defines)} = " if work.defines else ""
        self.out.add(f"{targets}{work.name}({', '.join(work.uses)})")

    def record(self, event: str, stream: int, new: bool) -> None:
        if new:
            self.out.add(f"{event} = {self.on(stream).codegen_new_event(self.index(stream), 'False')}")
        self.out.add(self.on(stream).codegen_record_event(event, f"stream{stream}"))

    def wait(self, stream: int, event: str) -> None:
        self.out.add(self.on(stream).codegen_wait_event(f"stream{stream}", event))


class _Scope:
    """The ops of one generated function."""

    def __init__(
        self, emitter: _Emitter, ops: Sequence[Op], results: Sequence[str], home: dict[DeviceKey, int | None]
    ) -> None:
        self.e, self.out, self.placed = emitter, emitter.out, emitter.placed
        self.ops, self.results, self.home = ops, results, home
        self.clocks = Clocks(self.placed.devices)
        self.made_on: dict[str, int | None] = {}
        # For each result of queued work, this has its bit and its stream.
        self.pending: dict[str, tuple[int, int]] = {}
        self.kept: set[tuple[str, int]] = set()
        self.any_queued = any(map(self.is_queued, ops))

    def backend(self, stream: int) -> DeviceOpOverrides:
        return self.e.backends[self.placed.devices[stream][0]]

    def is_queued(self, op: Op) -> bool:
        if op.work is None or op.stream is None or not self.backend(op.stream).queues_on_host:
            return False
        inline = self.e.all_on_host or op.work.hidden_state or len(self.placed.devices) == 1
        return self.e.captured or (op.work.name in self.e.queueable and not inline)

    def run(self) -> None:
        last_use = {name: position for position, op in enumerate(self.ops) for name in uses(op)}
        for position, op in enumerate(self.ops):
            self.op(op, position)
            self.clocks.issue(op, 1 << position, host_waits=False)
            dead = [name for name in self.made_on if last_use.get(name) == position and name not in self.results]
            if dead and not (self.e.captured or self.any_queued):
                self.out.add(f"del {', '.join(dead)}")
        for name in self.results:
            if (made := self.made_on.get(name)) is not None:
                self.keep(name, self.home.get(self.placed.devices[made]))
        for device, stream in self.home.items():
            if stream is not None:
                self.e.switch(device, stream)

    def op(self, op: Op, position: int) -> None:
        e, out = self.e, self.out
        stream, event = f"stream{op.stream}", f"event{op.event}"
        if op.work is not None:
            self.work(op, op.work, position)
        elif op.operation == "rest":
            out.add(*(f"resting{self.placed.ambient[device]} = stream{n}" for device, n in op.setting.streams))
            if op.setting.device:
                out.add(f"resting_device = {':'.join(map(str, op.setting.device))!r}")
        elif op.stream is None:
            self.event_on_host(op)
        elif op.operation == "fork_join":
            self.fork_join(op, op.stream, position)
        elif op.operation == "record":
            assert op.event is not None
            e.record(event, op.stream, new=e.captured or op.event >= self.placed.events)
        elif op.operation == "wait":
            e.wait(op.stream, event)
        elif op.operation == "record_stream":
            self.keep(op.operands[0], op.stream, always=True)
        elif op.operation == "synchronize_device":
            out.add(e.on(op.stream).codegen_synchronize_device(e.index(op.stream)))
        elif op.operation == "synchronize_stream":
            out.add(e.on(op.stream).codegen_synchronize_stream(stream, e.index(op.stream)))
        else:
            out.add(f"{op.result} = {e.on(op.stream).codegen_query_stream(stream, e.index(op.stream))}")

    def event_on_host(self, op: Op) -> None:
        on = [o.stream for o in self.placed.all_ops() if o.event == op.event and o.stream is not None]
        if op.operation == "elapsed_time" or not on:  # The event knows its backend, and we do not.
            self.out.add(f"{op.result} = ask_event({op.operation.removesuffix('_event')!r}, {', '.join(op.operands)})")
        elif op.operation == "query_event":
            self.out.add(f"{op.result} = {self.e.on(on[0]).codegen_query_event(f'event{op.event}')}")
        else:
            self.out.add(self.e.on(on[0]).codegen_synchronize_event(f"event{op.event}"))

    def keep(self, name: str, stream: int | None, always: bool = False) -> None:
        """Memory that crosses streams must not be reused under its reader. A capture holds all of it anyway."""
        if stream is None or self.e.captured or not self.placed.trace.buffers.get(name) or name in self.pending:
            return
        ops = self.backend(stream)
        own = self.made_on.get(name, self.placed.ambient[self.placed.devices[stream]])
        if "record_stream" in ops.capabilities and (always or own != stream) and (name, stream) not in self.kept:
            self.kept.add((name, stream))
            text = self.e.on(stream).codegen_record_stream("tensor", f"stream{stream}")
            self.out.add(f"for tensor in device_tensors({name}, {ops.info.torch_device!r}): {text}")

    def await_values(self, names: Sequence[str], stream: int | None, on_host: bool) -> None:
        """Even a view of a queued result needs that result to exist."""
        known = self.clocks.now(stream) if stream is not None else 0
        late = [self.pending[name] for name in names if name in self.pending]
        for other in dict.fromkeys(other for bit, other in late if not bit & known):
            self.e.drain(other)
        if on_host and stream is not None:
            self.e.drain(stream)
        if on_host and self.any_queued:
            self.out.add("tasks.check()")

    @contextlib.contextmanager
    def guarded(self, device: DeviceKey | None) -> Iterator[None]:
        if device is None or self.e.captured:
            yield
            return
        guard = self.e.hooks(device).codegen_device_guard(str(device[1]))
        with self.out.block(f"with {guard}, choosing(ops):"):
            yield

    def make_current(self, op: Op) -> DeviceKey | None:
        """Set the streams that the op expects, and return the device to guard."""
        for where, stream in op.setting.streams:
            if not self.e.captured or stream == op.stream:
                self.e.switch(where, stream)
        device = op.setting.device
        if device is None and op.stream is not None:  # Setting a stream may have moved the current device.
            own = self.placed.devices[op.stream]
            several = sum(name == own[0] for name, _ in self.placed.ambient) > 1
            if several and not self.e.captured:
                self.out.add(self.e.hooks(own).codegen_set_device(f"index_{own[0]}"))
        return device

    def work(self, op: Op, work: Work, position: int) -> None:
        e, out, queued = self.e, self.out, self.is_queued(op)
        out.comment(work.label if len(work.label) < 100 else work.label[:97] + "...")
        self.await_values(work.uses, op.stream, on_host=not queued)
        with self.guarded(op.setting.device if queued else self.make_current(op)):
            if queued and op.stream is not None:
                with out.block(f"def launch_{work.name}():"):
                    out.add(*([f"nonlocal {', '.join(work.defines)}"] if work.defines else []))
                    self.observed(op, work)
                out.add(e.on(op.stream).codegen_launch(f"stream{op.stream}", f"tasks(launch_{work.name})"))
                self.pending.update(dict.fromkeys(work.defines, (1 << position, op.stream)))
            else:
                self.observed(op, work)
        if work in e.states:
            out.add(f"changed = {e.states.index(work) + 1}")
        for name in work.uses:
            self.keep(name, op.stream)
        self.made_on.update(dict.fromkeys(work.defines if work.kind != "state" else (), op.stream))

    def observed(self, op: Op, work: Work) -> None:
        watched = work.kind == "eager" and op.stream is not None and "observe" in self.backend(op.stream).capabilities
        if not watched or op.stream is None or work.holds_streams:
            self.e.call(work)
            return
        with self.out.block(f"with observing(backends[{self.backend(op.stream).name!r}].observe):"):
            self.e.call(work)

    def fork_join(self, op: Op, root: int, position: int) -> None:
        """The graph runs on the root stream, so the others are joined before it and fork again after it."""
        e, out = self.e, self.out
        taken, given = interface(self.placed, position)
        others, device, edge = streams_of(op)[1:], self.placed.devices[root], f"edge{position}"
        for other in others:
            e.record(edge, other, new=other == others[0])
            e.wait(root, edge)
        self.await_values(taken, root, on_host=True)
        e.switch(device, root)
        home: dict[DeviceKey, int | None] = {**e.current, device: root}
        with e.branch(f"def without_replay{position}(args):"):
            out.unpack(taken, "args")
            e.body(op.ops, given, home)
            out.add(f"return [{', '.join(given)}]")
        call = f"fork_join{position}([{', '.join(taken)}], without_replay{position})"
        out.add(f"{listed(given)} = {call}" if given else call)
        for event in dict.fromkeys(o.event for o in op.ops if o.operation == "record"):
            later = any(o.event == event for o in self.placed.all_ops(position + 1))
            if event is not None and (event < self.placed.events or later):
                e.record(f"event{event}", root, new=event >= self.placed.events)
        if others:
            e.record(edge, root, new=False)
        for other in others:
            e.wait(other, edge)
        for name in taken:
            self.keep(name, root)
        for inner in op.ops:
            if inner.operation == "record_stream" and inner.operands[0] in (*taken, *given):
                self.keep(inner.operands[0], inner.stream, always=True)
        self.made_on.update(dict.fromkeys(given, root))
