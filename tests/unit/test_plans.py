"""Seeded random programs with views and mutation, through the scheduler, the memory planner and the verifier."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from helpers import ints, late, same

import devabs
from devabs.ir.operands import Buffer, Source
from devabs.ir.plan import Allocate, Free, Record, Run, Wait
from devabs.ir.printer import python
from devabs.ir.program import Allocation, Launch, Program
from devabs.ir.region import Region
from devabs.overrides import get_backend
from devabs.passes import arena
from devabs.passes.memory import plan_memory
from devabs.passes.schedule import schedule
from devabs.passes.verify import verify
from devabs.pipeline.plan import Planner

SIDE = 4
PARTS = [
    (0, (2, 2), (SIDE, 1)),
    (2, (2, 2), (SIDE, 1)),
    (8, (2, 2), (SIDE, 1)),
    (10, (2, 2), (1, SIDE)),
    (5, (2, 2), (SIDE, 1)),
    (1, (2, 2), (2 * SIDE, 2)),
]


def random_program(rng, length=30):
    """Launches that read and write 2x2 views of 4x4 buffers: inputs, allocations and operators' results."""
    inputs, allocations, aliases, launches = ("a", "b"), {}, {}, []
    live = list(inputs)

    def view(name, part=None):
        offset, sizes, strides = part or rng.choice(PARTS)
        regions = (Region(name, offset, tuple(zip(sizes, strides))), *map(Region, aliases.get(name, ())))
        return f"reinterpret_tensor({name}, {sizes}, {strides}, {offset})", regions

    def add(code, reads, writes, uses, **rest):
        touched = tuple(Source(text) for text, _ in reads), tuple(Source(text) for text, _ in writes)
        regions = [tuple(region for _, some in side for region in some) for side in (reads, writes)]
        launches.append(
            Launch(f"op{len(launches)}", (Source(code),), *regions, frozenset(uses), touched=touched, **rest)
        )

    def write_part(target, part=None):
        source = rng.choice(live[-6:])
        read, write = view(source), view(target, part)
        add(f"{write[0]}.copy_(({read[0]} * 3 + {len(launches)}) % 101)", [read], [write], {source, target})

    while len(launches) < length:
        choice, name, source = rng.random(), f"t{len(launches)}", rng.choice(live[-6:])
        if choice < 0.2:  # a concatenation
            allocations[name] = Allocation(Source("torch.full((4, 4), -1.0)"), "float 16")
            for part in PARTS[:4]:
                write_part(name, part)
        elif choice < 0.55:
            read, result = view(source), (name, (Region(name),))
            add(
                f"{name} = {read[0]}.repeat(2, 2) + 1",
                [read],
                [result],
                {source},
                defines=(name,),
                barrier=choice < 0.22,
            )
        elif choice < 0.62:  # an operator that returns a view
            aliases[name] = aliases.get(source, frozenset()) | {source}
            whole = (source, tuple(map(Region, aliases[name])))
            add(f"{name} = {source}.view(4, 4)", [whole], [("None", (Region(name),))], {source}, defines=(name,))
        else:
            write_part(rng.choice(live[-6:]))
            continue
        live.append(name)
    results = tuple(rng.sample(live, 3))
    return Program(inputs, tuple(launches), tuple(map(Buffer, results)), frozenset(results), (), allocations, aliases)


def planned(seed):
    rng = random.Random(seed)
    return plan_memory(schedule(random_program(rng), rng.choice([2, 3, 8])), reuse_window=rng.choice([2, 100]))


@pytest.mark.parametrize("backend", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cpu", "sim")])
def test_random_programs_equal_their_serial_result(backend):
    ops, widths, reuses = get_backend(backend), set(), 0
    streams = [ops.new_stream(0, 0) for _ in range(7)]
    for seed in range(150):
        program, a, b = random_program(random.Random(seed)), ints(SIDE, SIDE), ints(SIDE, SIDE)
        want = {"a": a.clone(), "b": b.clone(), "reinterpret_tensor": torch.as_strided, "torch": torch}
        want.update({name: torch.empty(SIDE, SIDE) for name in program.allocations})
        exec("\n".join(python(each) for launch in program.launches for each in launch.code), want)
        wrapper = Planner(program, {}, ops).wrapper(2 + seed % 7, False)
        with devabs.device_guard(backend):
            results = wrapper.call([a, b], 0, streams[: wrapper.sides])
        same([a, b, *results], [want[name] for name in ("a", "b", *map(python, program.results))])
        widths.add(wrapper.sides + 1)
        reuses += any(getattr(s, "reuses", None) for s in wrapper.plan.steps)
    assert max(widths) >= 6 and reuses > 10


def test_removing_any_one_event_is_rejected():
    removed = 0
    for seed in range(100):
        plan = planned(seed)
        verify(plan)
        for position, step in enumerate(plan.steps):
            if isinstance(step, Wait | Record):
                removed += 1
                with pytest.raises(devabs.CompileError, match="verifier rejected"):
                    verify(replace(plan, steps=plan.steps[:position] + plan.steps[position + 1 :]))
    assert removed > 1000


def test_unsafe_reuse_and_early_frees_are_rejected():
    def launch(reads, writes):
        regions = tuple(map(Region, reads)), tuple(map(Region, writes))
        return Launch("op", (), *regions, uses=frozenset(reads + writes))

    memory = dict.fromkeys("xy", Allocation(Source(""), "same"))
    program = Program((), (launch("", "x"), launch("x", ""), launch("", "y")), allocations=memory)
    start = (Allocate("x", 0), Run(0, 0), Record(0, 0), Wait(0, 1), Run(1, 1), Record(1, 1))
    plan = schedule(program, 1)
    for take in ([Allocate("y", 0, reuses="x")], [Free("x", 0), Allocate("y", 0)]):
        verify(replace(plan, steps=(*start, Wait(1, 0), *take, Run(2, 0))))
        with pytest.raises(devabs.CompileError, match=r"not ordered after op \(launch 1\)"):
            verify(replace(plan, steps=(*start, *take, Run(2, 0), Wait(1, 0))))


def test_regions_never_miss_an_overlap():
    rng, apart = random.Random(0), 0

    def region():
        dims = tuple((rng.randint(0, 4), rng.choice([0, 1, 2, 4, 6, 12, 24])) for _ in range(rng.randint(1, 3)))
        offset = rng.randrange(24)
        steps = itertools.product(*([index * stride for index in range(size)] for size, stride in dims))
        blurred = tuple((None if size and rng.random() < 0.2 else size, stride) for size, stride in dims)
        return Region("x", offset, blurred), {offset + sum(step) for step in steps}

    for _ in range(20_000):
        (first, cells), (second, other_cells) = region(), region()
        assert first.overlaps(second) == second.overlaps(first) >= bool(cells & other_cells)
        apart += bool(cells and other_cells) and not first.overlaps(second)
    assert apart > 2000


def random_function(rng):
    lines, live = [], ["x", "y"]
    for number in range(12):
        a, b, name, row = rng.choice(live), rng.choice(live), f"t{number}", rng.randrange(0, 8, 2)
        fresh = [
            f"({a} @ {b}) % 5",
            f"late({a}) - {b}",
            f"{a}.t()",
            f"torch.cat([late({a})[:, :3], ({a} @ {b})[:, 3:] % 5], 1)",
        ]
        changes = [f"{a}.add_(late({b}))", f"{a}[{row}:{row + 2}] = ({b}[:2] @ {b}) % 5", f"{a}[:, {row}].mul_(-1)"]
        if rng.random() < 0.3:
            lines.append(rng.choice(changes))
        else:
            lines.append(f"{name} = {rng.choice(fresh)}")
            live.append(name)
    scope = {"torch": torch, "late": late}
    exec("def fn(x, y):\n    " + "\n    ".join([*lines, f"return {', '.join(live[2:])}"]), scope)
    return scope["fn"]


@pytest.mark.devabs(capability="capture")
@pytest.mark.parametrize("seed", range(8))
def test_random_functions_equal_eager(seed, place):
    fn = random_function(random.Random(seed))
    compiled = [devabs.compile(fn, fullgraph=True, streams=4, replay=replay) for replay in ("auto", False)]
    for fast in compiled * 4:
        ours = [ints(8, 8, device=place) for _ in range(2)]
        theirs = [tensor.clone() for tensor in ours]
        same((fast(*ours), ours), (fn(*theirs), theirs))
    assert compiled[0].stats().replays > 0


def test_streams_that_keep_in_step_free_what_a_side_branch_has_read():
    def launch(read, written):
        return Launch(written, (), (Region(read),), (Region(written),), frozenset([read, written]))

    launches = [launch(f"a{n}", made) for n in range(50) for made in (f"a{n + 1}", f"gradient{n}")]
    made = {each.name: Allocation(0) for each in launches}
    program = Program(
        ("a0",), tuple(launches), result_uses=frozenset(name for name in made if "d" in name), allocations=made
    )
    plans = (verify(plan_memory(schedule(program, 2, lag=lag), 8, True)) for lag in (0, 4))
    apart, in_step = (arena.offsets(plan, {name: 512 for name in made if "d" not in name})[1] for plan in plans)
    assert in_step < apart / 3
