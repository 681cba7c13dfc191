"""The wrapper of one plan in C++, over ``cpp/runtime.hpp``."""

import contextlib
from collections.abc import Iterator

from devabs.cpp.text import RAW, CppText, variable
from devabs.ir.plan import Allocate, Free, Keep, Plan, Record, Run, Step, Wait, dropped_by_launches
from devabs.overrides import DeviceOpOverrides


def emit_cpp(plan: Plan, text: CppText, ops: DeviceOpOverrides) -> str:
    return (_Queued if ops.queues_on_host and plan.streams > 1 else _Direct)(plan, text, ops).emit()


class _Direct:
    """Calls each launch with its stream current."""

    def __init__(self, plan: Plan, text: CppText, ops: DeviceOpOverrides) -> None:
        self.plan, self.program, self.text, self.ops = plan, plan.program, text, ops
        self.lines: list[str] = []
        self.depth = self.current = 0

    def add(self, *statements: str) -> None:
        self.lines += ["  " * self.depth + statement + ";" for statement in statements if statement]

    @contextlib.contextmanager
    def block(self, header: str, end: str = "") -> Iterator[None]:
        self.lines.append("  " * self.depth + header + " {")
        self.depth += 1
        yield
        self.depth -= 1
        self.lines.append("  " * self.depth + "}" + end)

    def emit(self) -> str:
        ops, text = self.ops, self.text
        self.lines += [f"// {len(text.launches)} launches on {self.plan.streams} {ops.name} streams"]
        self.lines += ["#include <devabs/cpp/runtime.hpp>", *ops.cpp_preamble().splitlines()]
        self.add("using namespace devabs::wrapper")
        with self.block("EXPORTED void call(Frame& frame, devabs::Backend backend, int32_t device_index)"):
            self.add(*text.declarations, *text.prologue, f"auto guard = {ops.cpp_device_guard('device_index')}")
            self.add(f"auto stream0 = {ops.cpp_current_stream('device_index')}")
            for number in range(1, self.plan.streams):
                self.add(f"auto stream{number} = {ops.cpp_side_stream('device_index', f'frame.side({number})')}")
            runs = [step for step in self.plan.steps if isinstance(step, Run)]
            for number in sorted({run.stream for run in runs if RAW in "".join(text.launches[run.launch])}):
                self.add(f"void* raw{number} = {ops.cpp_native_handle(f'stream{number}')}")
            for event in (step.event for step in self.plan.steps if isinstance(step, Record)):
                self.add(f"auto event{event} = {ops.cpp_new_event('device_index')}")
            self.body()
            self.add(f"frame.give({{{', '.join(text.results)}}})")
        return "\n".join(self.lines) + "\n"

    def body(self) -> None:
        if self.plan.streams > 1:
            self.guarded_steps(self.ops.cpp_set_stream("stream0"))
        else:
            self.steps()

    def guarded_steps(self, cleanup: str) -> None:
        with self.block("try"):
            self.steps()
        with self.block("catch (...)"):
            for number in range(1, self.plan.streams):
                self.add(f"auto failed{number} = {self.ops.cpp_new_event('device_index')}")
                self.add(self.ops.cpp_record_event(f"failed{number}", f"stream{number}"))
                self.add(self.ops.cpp_wait_event("stream0", f"failed{number}"))
            self.add(cleanup, "throw")
        self.add(cleanup)

    def steps(self) -> None:
        for step in self.plan.steps:
            self.step(step)

    def step(self, step: Step) -> None:
        ops, stream = self.ops, f"stream{step.stream}"
        match step:
            case Record():
                self.add(ops.cpp_record_event(f"event{step.event}", stream))
            case Wait():
                self.add(ops.cpp_wait_event(stream, f"event{step.event}"))
            case Allocate(reuses=None):
                self.switch(step.stream)
                self.add(self.text.allocations[step.buffer])
            case Allocate(reuses=str(donor)):
                layout = self.text.layouts[step.buffer]
                taken = (
                    variable(donor) if layout == self.text.layouts[donor] else f"view({variable(donor)}, {layout}, 0)"
                )
                self.add(f"frame.set({variable(step.buffer)}, {taken})")
                self.free(donor)
            case Run():
                self.run(step)
            case Free():
                self.free(step.variable)
            case Keep() if "record_stream" in ops.capabilities:
                self.add(ops.cpp_record_stream(variable(step.variable), stream))

    def switch(self, stream: int) -> None:
        if stream != self.current:
            self.add(self.ops.cpp_set_stream(f"stream{stream}"))
            self.current = stream

    def run(self, step: Run) -> None:
        self.switch(step.stream)
        self.add(*(line.replace(RAW, f"raw{step.stream}") for line in self.text.launches[step.launch]))

    def free(self, name: str) -> None:
        self.add(f"frame.drop({variable(name)})")


class _Queued(_Direct):
    """Hands each launch to ``cpp_launch`` as a function: for devices whose kernels run on the host."""

    def body(self) -> None:
        self.dropped = dropped_by_launches(self.plan)
        for step in self.plan.steps:  # They are outside the try block, since they may run until the drain.
            if isinstance(step, Run):
                with self.block(f"auto launch{step.launch} = [&]", ";"):
                    super().run(step)
                    self.add(*(f"frame.drop({variable(name)})" for name in self.dropped[step.launch]))
        self.guarded_steps(self.ops.cpp_drain("stream0"))
        self.add("frame.check()")

    def switch(self, stream: int) -> None:
        pass

    def free(self, name: str) -> None:
        pass

    def run(self, step: Run) -> None:
        launch = self.program.launches[step.launch]
        if launch.barrier or launch.on_host:
            self.add(self.ops.cpp_drain("stream0"), "frame.check()", f"launch{step.launch}()")
        else:
            self.add(self.ops.cpp_launch(f"stream{step.stream}", f"frame.task(launch{step.launch})"))
