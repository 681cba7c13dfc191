"""Checks a finished plan from its steps alone. It shares no reasoning with the scheduler or the memory planner."""

from collections import defaultdict

from devabs.errors import CompileError
from devabs.ir.plan import Allocate, Free, Keep, Plan, Record, Run, Wait
from devabs.ir.region import Region


def verify(plan: Plan) -> Plan:
    """Return the plan if every pair of conflicting accesses, reuse included, is ordered. Raises ``CompileError``."""
    _Verifier(plan).run()
    return plan


class _Verifier:
    """Replays the steps. A point in time is the set of launches known to be done, as the bits of an integer."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.program = plan, plan.program
        self.entry = 1 << len(self.program.launches)  # This bit stands for the caller's earlier work.
        self.done: dict[int, int] = defaultdict(int, {0: self.entry})
        self.events: dict[int, int] = {}
        self.issued = self.barriers = 0
        # For each buffer, this has the stream whose allocator it came from.
        self.owner = dict.fromkeys(self.program.inputs, 0)
        self.born: dict[str, int] = {}  # For each buffer, this has what must be done before its memory is its own.
        self.touched: dict[str, int] = defaultdict(int)
        self.accesses: dict[tuple[str, bool], dict[Region, int]] = defaultdict(lambda: defaultdict(int))
        self.dropped: set[str] = set()
        self.kept: set[str] = set()

    def fail(self, problem: str) -> CompileError:
        return CompileError(
            f"The verifier rejected a plan: {problem}. This is a bug in devabs; please report it. "
            "streams=1 may avoid it."
        )

    def need(self, required: int, stream: int, who: str) -> None:
        if missing := required & ~self.done[stream]:
            index = missing.bit_length() - 1
            launches = self.program.launches
            other = f"{launches[index].name} (launch {index})" if index < len(launches) else "the caller's work"
            raise self.fail(f"{who} on stream {stream} is not ordered after {other}")

    def run(self) -> None:
        for step in self.plan.steps:
            match step:
                case Record():
                    self.events[step.event] = self.done[step.stream]
                case Wait():
                    if step.event not in self.events:
                        raise self.fail(f"stream {step.stream} waits for event {step.event}, which is not recorded")
                    self.done[step.stream] |= self.events[step.event]
                case Allocate():
                    self.allocate(step)
                case Free():
                    self.free(step.variable)
                case Keep():
                    self.kept.add(step.variable)
                case Run():
                    self.launch(step)
        self.finish()

    def allocate(self, step: Allocate) -> None:
        if step.reuses is None:
            self.owner[step.buffer], self.born[step.buffer] = step.stream, self.done[step.stream] | self.entry
            return
        old, new = self.program.allocations[step.reuses], self.program.allocations[step.buffer]
        if step.reuses in self.dropped or old.shape_class is None or old.shape_class != new.shape_class:
            raise self.fail(f"{step.buffer} cannot take the memory of {step.reuses}")
        self.dropped.add(step.reuses)
        self.owner[step.buffer] = self.owner[step.reuses]
        self.born[step.buffer] = self.touched[step.buffer] = self.touched[step.reuses]

    def free(self, variable: str) -> None:
        self.dropped.add(variable)
        for buffer in self.program.buffers_of(variable) & self.owner.keys():
            self.need(self.touched[buffer], self.owner[buffer], f"freeing {variable}")

    def check_alive(self, variables: frozenset[str], who: str) -> None:
        for variable in variables - self.program.scalars:
            if variable in self.dropped or variable not in self.owner:
                raise self.fail(f"{who} uses {variable} outside its lifetime")

    def launch(self, step: Run) -> None:
        launch, bit = self.program.launches[step.launch], 1 << step.launch
        who = f"{launch.name} (launch {step.launch})"
        if self.issued != bit - 1:
            raise self.fail(f"{who} is issued out of program order")
        if (launch.barrier or launch.on_host) and step.stream != 0:
            raise self.fail(f"{who} must be on the caller's stream")
        self.check_alive(launch.uses, who)
        required = self.entry | (self.issued if launch.barrier else self.barriers)
        for variable in launch.uses:
            required |= self.born.get(variable, 0)
        accesses = [(region, False) for region in launch.reads] + [(region, True) for region in launch.writes]
        for region, writes in accesses:
            for wrote in (True, False) if writes else (True,):
                for other, launches in self.accesses[region.buffer, wrote].items():
                    if launches & ~self.done[step.stream] and region.overlaps(other):
                        required |= launches
        self.need(required, step.stream, who)

        for region, writes in accesses:
            self.accesses[region.buffer, writes][region] |= bit
        for variable in launch.defines:
            self.owner[variable], self.born[variable] = step.stream, bit
        for variable in (*launch.uses, *launch.defines):
            for buffer in self.program.buffers_of(variable):
                self.touched[buffer] |= bit
        self.done[step.stream] |= bit
        self.issued |= bit
        self.barriers |= bit if launch.barrier else 0

    def finish(self) -> None:
        if self.issued != self.entry - 1:
            raise self.fail("a launch is missing")
        self.need(self.issued, 0, "the return")
        self.check_alive(self.program.result_uses, "the return")
        settled = self.dropped | self.kept | self.program.scalars
        for variable, stream in self.owner.items():
            if stream and variable not in settled:
                raise self.fail(f"{variable} outlives the call in the memory of stream {stream}")
