"""The wrapper of one plan: ``call(args, device_index, streams)``, which returns a list of results."""

import contextlib

from devabs.codegen.lines import Lines
from devabs.ir.operands import Items
from devabs.ir.plan import Allocate, Free, Keep, Plan, Record, Run, Step, Wait, dropped_by_launches
from devabs.ir.printer import listed, python
from devabs.ir.program import Launch
from devabs.overrides import DeviceOpOverrides


def emit_wrapper(plan: Plan, ops: DeviceOpOverrides, captured: bool) -> str:
    """Write a plan for one backend. A ``captured`` wrapper is run once, to be recorded."""
    queued = ops.queues_on_host and (captured or plan.streams > 1)
    return (_Queued if queued else _Direct)(plan, ops, captured).emit()


def emit_timed(plan: Plan, ops: DeviceOpOverrides) -> str:
    """Write a plan of one stream with each launch inside ``with timed():``."""
    return _Timed(plan, ops, captured=False).emit()


class _Direct:
    """Calls each launch with its stream current: for devices that queue their own work, and for one stream."""

    def __init__(self, plan: Plan, ops: DeviceOpOverrides, captured: bool) -> None:
        self.plan, self.program, self.ops, self.captured = plan, plan.program, ops, captured
        self.out = Lines()
        self.current = 0
        self.after_prologue: set[int] = set()  # These are streams whose last step is a kernel with the prologue.
        self.sides = [f"stream{number}" for number in range(1, plan.streams)]

    def emit(self) -> str:
        out, ops = self.out, self.ops
        how = ", captured for replay" if self.captured else ""
        out.comment(f"{len(self.program.launches)} launches on {self.plan.streams} {ops.name} streams{how}")
        out.add(ops.codegen_imports())
        with out.block("def call(args, device_index, streams):"):
            out.unpack(self.program.inputs, "args")
            out.add("args.clear()", *map(python, self.program.prologue))
            out.unpack(self.sides, "streams")
            with out.block(f"with {ops.codegen_device_guard('device_index')}:"):
                out.add(f"stream0 = {ops.codegen_current_stream('device_index')}")
                runs = [step for step in self.plan.steps if isinstance(step, Run)]
                for number in sorted({run.stream for run in runs if self.program.launches[run.launch].takes_stream}):
                    out.add(f"raw{number} = {ops.codegen_native_handle(f'stream{number}')}")
                self.body()
        return str(out)

    def body(self) -> None:
        if self.sides:
            self.guarded_steps(self.ops.codegen_set_stream("stream0"))
        else:
            self.steps()
        self.out.add(f"return [{listed(self.program.results)}]")

    def guarded_steps(self, *cleanup: str) -> None:
        with self.out.block("try:"):
            self.steps()
        with self.out.block("except BaseException:"):
            with self.out.block("for side in streams:"):
                self.out.add(f"failed = {self.ops.codegen_new_event('device_index', 'False')}")
                self.out.add(self.ops.codegen_record_event("failed", "side"))
                self.out.add(self.ops.codegen_wait_event("stream0", "failed"))
            self.out.add("raise")
        with self.out.block("finally:"):
            self.out.add(*cleanup)

    def steps(self) -> None:
        for step in self.plan.steps:
            self.step(step)

    def step(self, step: Step) -> None:
        out, ops, stream = self.out, self.ops, f"stream{step.stream}"
        match step:
            case Record():
                out.add(f"event{step.event} = {ops.codegen_new_event('device_index', 'False')}")
                out.add(ops.codegen_record_event(f"event{step.event}", stream))
            case Wait():
                self.after_prologue.discard(step.stream)
                out.add(ops.codegen_wait_event(stream, f"event{step.event}"))
            case Allocate():
                self.allocate(step)
            case Run():
                self.run(self.program.launches[step.launch], step)
            case Free():
                self.free(step)
            # A capture's streams start their next work by forking from this one, which has joined them all.
            case Keep() if not self.captured and "record_stream" in ops.capabilities:
                with out.block(f"for tensor in device_tensors({step.variable}, {ops.info.torch_device!r}):"):
                    out.add(ops.codegen_record_stream("tensor", stream))

    def switch(self, stream: int) -> None:
        if stream != self.current:
            self.out.add(self.ops.codegen_set_stream(f"stream{stream}"))
            self.current = stream

    def allocate(self, step: Allocate) -> None:
        allocation = self.program.allocations[step.buffer]
        if step.reuses is None:
            self.switch(step.stream)
            self.out.add(f"{step.buffer} = {python(allocation.value)}")
        else:
            same = self.program.allocations[step.reuses].layout == allocation.layout
            taken = step.reuses if same else f"reinterpret_tensor({step.reuses}, {listed(allocation.layout)}, 0)"
            self.out.add(f"{step.buffer} = {taken}")
            self.free(Free(step.reuses, step.stream))

    def run(self, launch: Launch, step: Run) -> None:
        self.switch(step.stream)
        # Behind a kernel that does not let its successor start, a programmatic dependent launch only costs.
        chained = launch.programmatic and step.stream in self.after_prologue and self.captured
        with self.out.block(f"with ops.start_early(stream{step.stream}):") if chained else contextlib.nullcontext():
            self.code(launch, step.stream)
        (self.after_prologue.add if launch.programmatic else self.after_prologue.discard)(step.stream)

    def code(self, launch: Launch, stream: int) -> None:
        self.out.add(*(python(statement, f"raw{stream}") for statement in launch.code))
        if "observe" in self.ops.capabilities:
            reads, writes = (f"device_tensors({python(Items(tensors))})" for tensors in launch.touched)
            self.out.add(f"ops.observe({launch.name!r}, {reads}, {writes}, {launch.barrier})")

    def free(self, step: Free) -> None:
        self.out.add(f"del {step.variable}")


class _Timed(_Direct):
    def run(self, launch: Launch, step: Run) -> None:
        with self.out.block("with timed():"):
            self.code(launch, 0)


class _Queued(_Direct):
    """Hands each launch to the ``launch`` hook as a function: for devices whose kernels run on the host."""

    def body(self) -> None:
        out, ops = self.out, self.ops
        self.defined = [name for launch in self.program.launches for name in launch.defines]
        out.add("tasks = Tasks()")
        if self.defined:
            out.add(" = ".join([*self.defined, "None"]))
        self.guarded_steps(*([] if self.captured else [ops.codegen_drain("stream0", "device_index")]))
        out.add("return tasks" if self.captured else "return tasks.check()")

    def steps(self) -> None:
        self.frees = dropped_by_launches(self.plan)
        super().steps()
        with self.out.block("def finish():"):
            self.out.add(f"tasks.results[:] = [{listed(self.program.results)}]")
        self.out.add(self.ops.codegen_launch("stream0", "tasks(finish)"))

    def switch(self, stream: int) -> None:
        pass

    def free(self, step: Free) -> None:
        pass

    def run(self, launch: Launch, step: Run) -> None:
        out, dropped = self.out, self.frees[step.launch]
        cleanup = [" = ".join([*dropped, "None"])] if dropped else []
        if (launch.barrier or launch.on_host) and not self.captured:
            out.add(self.ops.codegen_drain("stream0", "device_index"), "tasks.check()")
            self.code(launch, 0)
            out.add(*cleanup)
            return
        with out.block(f"def launch{step.launch}():"):
            if assigned := dict.fromkeys([*launch.defines, *dropped]):
                out.add(f"nonlocal {', '.join(assigned)}")
            self.code(launch, step.stream)
            out.add(*cleanup)
        out.add(self.ops.codegen_launch(f"stream{step.stream}", f"tasks(launch{step.launch})"))
