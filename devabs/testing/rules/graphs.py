"""Rules for capture and replay."""

import datetime
from collections.abc import Callable, Sequence
from typing import Any

import torch

from devabs.overrides import Bindings, BoundGraph
from devabs.testing.controls import instead
from devabs.testing.probe import Probe
from devabs.testing.rules.rule import Inapplicable, expect, rule


def _captured(p: Probe, work: Callable[[], object], stream: Any = None) -> tuple[Any, Any]:
    """Return the graph of some work, and the pool that must outlive it."""
    stream, pool = stream or p.ops.side_stream(0), p.ops.new_pool(0)
    return p.ops.capture(lambda: p.queue(stream, work), [stream], 0, pool), pool


def _replay(p: Probe, graph: Any, stream: Any) -> None:
    with p.on(stream):
        p.ops.replay(graph, stream)
    p.finish(stream)


def _bound(
    p: Probe, work: Callable[..., object], targets: Sequence[Any], moving: Sequence[Any] = (), uses_rng: bool = False
) -> BoundGraph:
    """Capture and bind work that takes the moving tensors."""
    side, pool = p.ops.side_stream(0), p.ops.new_pool(0)

    def record(tensors: Sequence[Any]) -> Any:
        return p.ops.capture(lambda: p.queue(side, lambda: work(*tensors)), [side], 0, pool, uses_rng)

    def copy_in(inputs: Sequence[Any], values: object) -> None:
        p.queue(p.plain.current_stream(0), lambda: list(map(torch.Tensor.copy_, targets, inputs)))

    graph = record(aliases := [tensor.detach() for tensor in moving])
    bindings = Bindings([(target, None) for target in targets], copy_in, pool, record, uses_rng, moving=aliases)
    return p.ops.bind_graph(graph, bindings, 0)


def _elsewhere(p: Probe, graph: Any, stream: Any) -> None:
    with p.on(other := p.stream()):
        p.plain.replay(graph, other)
    p.finish(other)


@rule("capture", needs="capture")
def a_capture_runs_nothing(p: Probe) -> None:
    """Captured work does not run until it is replayed, and the current stream stays as it was."""
    cell, before = p.cell(), p.ops.current_stream(0)
    _captured(p, lambda: cell.add_(1))
    expect(p.ops.current_stream(0) == before, "it changed the current stream")
    p.ops.synchronize_device(0)
    expect(cell.item() == 0, "the work ran")


@rule("replay", needs="capture streams", control=instead(replay=_elsewhere))
def each_replay_runs_the_work(p: Probe) -> None:
    """Each replay runs the work once, in stream order, on the values that its inputs hold by then."""
    source, total, stream, want = p.cell(), p.cell(), p.stream(), 0
    graph, _pool = _captured(p, lambda: total.add_(source * 2))
    for count in range(1, 4):
        want += 2 * p.produce(stream, source)
        _replay(p, graph, stream)
        expect(total.item() == want, f"replay {count} was stale, early or repeated: {total.item()}, not {want}")


@rule("bind_graph", needs="draws capture")
def replays_draw_what_the_work_would(p: Probe) -> None:
    """A capture moves no generator. A launch does, and a speculative one only once it is committed."""
    out, stream = torch.zeros(64, device=p.place()), p.stream()

    def after(run: Callable[[], Any]) -> tuple[Any, list[float]]:
        with p.on(stream):
            result = run()
        p.finish(stream)
        return result, out.tolist()

    def draw() -> list[float]:
        return after(lambda: p.queue(stream, out.uniform_))[1]

    p.ops.synchronize_device(0)
    torch.manual_seed(1)
    want = [draw() for _ in range(4)]
    torch.manual_seed(1)
    try:
        bound = _bound(p, out.uniform_, [], uses_rng=True)
    except NotImplementedError as refusal:
        expect(draw() == want[0], f"it moved the generator, and then refused: {refusal}")
        return

    def launch(speculative: bool) -> list[float]:
        return after(lambda: bound.launch(stream, [], (), speculative))[1]

    expect(launch(False) == want[0], "a replay drew other numbers than the work")
    expect(launch(True) == want[1] == draw(), "a speculative replay drew other numbers, or moved the generator")
    expect(not bound.commit_rng(), "it was committed though the generator had moved")
    found = launch(True)
    expect(bound.commit_rng() and [found, draw()] == want[2:], "the commit did not move the generator past it")


@rule("bind_graph bind_replay", needs="capture", control="each_replay_runs_the_work")
def a_launch_copies_and_then_runs(p: Probe) -> None:
    """Each run reads all bytes of its own inputs, aligned or not, in stream order."""
    sizes, stream, value = [1, 16, 23, 4096, 5_000_003, *range(2, 9)], p.stream(), p.cell()
    targets = [torch.zeros(size, dtype=torch.uint8, device=p.place()) for size in sizes]
    total, sources = torch.zeros(sum(sizes), device=p.place()), torch.randint(50, (3, sum(sizes)), dtype=torch.uint8)
    bound = _bound(p, lambda: total.mul_(2).add_(torch.cat(targets)), targets)
    rows, want = sources.to(p.place(), copy=True), torch.zeros(sum(sizes))
    calls = [[part.clone() for part in rows[0].split(sizes)], rows[1].split(sizes), rows[2].split(sizes)]
    p.ops.synchronize_device(0)
    for source, parts in zip(sources, calls):  # All three are in flight together.
        source[0] = p.produce(stream, value) % 100
        p.queue(stream, lambda first=parts[0]: first.copy_(value % 100))  # type: ignore[misc]
        with p.on(stream):
            expect(bound.launch(stream, parts, (), False) is True, "it refused the current stream")
        want = 2 * want + source
    p.finish(stream)
    expect(torch.equal(total.cpu(), want), "a run had stale, early or partly copied inputs")


@rule("bind_graph bind_replay", needs="capture")
def a_launch_refuses_another_stream_and_a_capture(p: Probe) -> None:
    """It returns False and queues nothing, unless its stream is current and is not being captured."""
    target, total, source, stream, answers = p.cell(), p.cell(), p.cell().fill_(3), p.ops.side_stream(0), []
    bound, pool = _bound(p, lambda: total.add_(target + 1), [target]), p.ops.new_pool(0)

    def record() -> None:
        p.queue(stream, lambda: source.add_(0))
        answers.append(bound.launch(stream, [source], (), True))

    answers.append(bound.launch(stream, [source], (), True))
    _replay(p, p.ops.capture(record, [stream], 0, pool), p.ops.current_stream(0))
    p.ops.synchronize_device(0)
    expect(answers == [False, False], f"beside another stream and in a capture it gave {answers}")
    expect((target.item(), total.item()) == (0, 0), "it queued work")


@rule("bind_graph", needs="relocation capture", control="each_replay_runs_the_work")
def a_graph_follows_its_tensors(p: Probe) -> None:
    """After a move, launches read and write the new tensors alone. Those that were queued before it keep the old."""
    pairs = [(torch.full((256,), 1.0 + n, device=p.place()), torch.zeros(256, device=p.place())) for n in range(2)]

    def work(source: torch.Tensor, total: torch.Tensor) -> None:
        total[:128].copy_(source[128:])
        total[128:].add_(source[:128])

    bound, stream = _bound(p, work, [], pairs[0]), p.stream()
    expect(not bound.why_not_moved, f"it cannot move a plain graph: {bound.why_not_moved}")
    p.ops.synchronize_device(0)
    p.produce(stream, p.cell())
    with p.on(stream):
        for number in (0, 1, 1, 0, 1):  # All are in flight together.
            bound.move(stream, pairs[number])
            bound.launch(stream, [], (), False)
    p.finish(stream)
    got = [total[127:129].tolist() for _, total in pairs]
    expect(got == [[1, 2], [2, 6]], f"two replays on one pair and three on another gave {got}")


@rule("settings_key", needs="capture")
def the_settings_key_is_steady(p: Probe) -> None:
    """The key can be hashed, and a capture and a replay leave it as it was."""
    before, cell = p.ops.settings_key(), p.cell()
    graph, _pool = _captured(p, lambda: cell.add_(1))
    _replay(p, graph, p.ops.current_stream(0))
    expect(p.ops.settings_key() in {before}, "it changed, so no graph would be replayed")


@rule("captures_collectives", needs="capture")
def collectives_on_the_host_are_not_captured(p: Probe) -> None:
    """Unless ``launch`` queues its work, a backend declines a Gloo group, whose work a replay would skip."""
    if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
        raise Inapplicable("torch has no Gloo")
    group = torch.distributed.ProcessGroup(torch.distributed.HashStore(), 0, 1)
    gloo = torch.distributed.ProcessGroupGloo(torch.distributed.HashStore(), 0, 1, datetime.timedelta(minutes=1))
    group._register_backend(torch.device(p.ops.info.torch_device), group.BackendType.GLOO, gloo)
    expect(p.ops.queues_on_host or not p.ops.captures_collectives(group), "it accepted Gloo")


@rule("capture", needs="capture")
def a_failed_capture_leaves_no_trace(p: Probe) -> None:
    """An exception comes through, the current stream is restored, and the stream can be captured again."""
    stream, before, cell, pool = p.ops.side_stream(0), p.ops.current_stream(0), p.cell(), p.ops.new_pool(0)

    def record() -> None:
        p.queue(stream, lambda: cell.add_(5))
        raise LookupError

    try:
        p.ops.capture(record, [stream], 0, pool)
    except LookupError:
        expect(p.ops.current_stream(0) == before, "it left another stream current")
    else:
        expect(False, "the exception was lost")
    graph, _pool = _captured(p, lambda: cell.add_(1), stream)
    _replay(p, graph, before)
    expect(cell.item() == 1, f"the next capture's replay gave {cell.item()}, not 1")


@rule("is_capturing", needs="capture")
def a_capture_can_be_seen(p: Probe) -> None:
    """The first stream is current during a capture, and counts as capturing then and only then."""
    stream, cell, pool, seen = p.ops.side_stream(0), p.cell(), p.ops.new_pool(0), []

    def record() -> None:
        seen.append(p.ops.current_stream(0) == stream and p.ops.is_capturing(stream))
        p.queue(stream, lambda: cell.add_(1))

    p.ops.capture(record, [stream], 0, pool)
    with p.on(stream):
        seen.append(p.ops.is_capturing(stream))
    expect(seen == [True, False], f"during and after a capture it gave {seen}")


@rule("new_pool pool_bytes", needs="capture")
def graphs_can_share_a_pool(p: Probe) -> None:
    """A pool outlives its graphs, which each give their result when they take turns. Its size is a count of bytes."""
    stream, cell, pool = p.ops.side_stream(0), p.cell(), p.ops.new_pool(0)
    works = [lambda: cell.copy_(cell + 3), lambda: cell.copy_(cell * 2)]
    p.ops.capture(lambda: p.queue(stream, works[0]), [stream], 0, pool)
    graphs = [p.ops.capture(lambda work=work: p.queue(stream, work), [stream], 0, pool) for work in works]
    for graph in graphs * 2:
        _replay(p, graph, p.ops.current_stream(0))
    expect(cell.item() == 18, f"they gave {cell.item()}, not 18")
    size = p.ops.pool_bytes(pool)
    expect(type(size) is int and size >= 0, f"pool_bytes gave {size!r}")


@rule("trim_memory", needs="capture")
def trimming_spares_what_is_in_use(p: Probe) -> None:
    """After another pool is dropped and memory is trimmed, a graph and a tensor that are still held work."""
    cell = p.cell()
    graph, _pool = _captured(p, lambda: cell.copy_(cell + 3))
    _captured(p, lambda: cell.copy_(cell * 2))
    p.ops.trim_memory(0)
    _replay(p, graph, p.ops.current_stream(0))
    expect(cell.item() == 3, f"a replay gave {cell.item()}, not 3")


@rule("memory_info watch_memory", needs="memory_info")
def free_memory_is_within_the_total(p: Probe) -> None:
    """Both are counts of bytes, and an allocation that succeeds is not reported as failed."""
    failed: list[int] = []
    p.ops.watch_memory(0, failed.append)
    p.cell()
    free, total = p.ops.memory_info(0)
    expect(type(free) is type(total) is int and 0 <= free <= total, f"it gave {free!r} free of {total!r}")
    expect(not failed, f"it reported that allocations of {failed} bytes failed")


@rule("capture replay", needs="multi_stream_capture", control="a_wait_orders_two_streams")
def a_graph_keeps_its_forks_and_joins(p: Probe) -> None:
    """Work that a capture forks to another stream is replayed, between the fork and the join."""
    (main, side), pool = (p.ops.side_stream(0) for _ in range(2)), p.ops.new_pool(0)
    source, middle, result, stream = p.cell(), p.cell(), p.cell(), p.stream()

    def record() -> None:
        p.queue(main, lambda: source.add_(1))
        p.ops.wait_event(side, p.recorded(main))
        for _ in range(50):
            p.queue(side, lambda: middle.add_(source))
        p.ops.wait_event(main, p.recorded(side))
        p.copy(main, middle, result)

    graph, want = p.ops.capture(record, [main, side], 0, pool), 0
    for _ in range(2):
        want += 50 * (p.produce(stream, source) + 1)
        _replay(p, graph, stream)
        expect(result.item() == want, f"a replay gave {result.item()}, not {want}")
