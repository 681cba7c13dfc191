"""Rules for capture and replay."""

from collections.abc import Callable
from typing import Any

import torch

from devabs.testing.controls import instead
from devabs.testing.probe import Probe
from devabs.testing.rules.rule import expect, rule


def _captured(p: Probe, work: Callable[[], object], stream: Any = None) -> tuple[Any, Any]:
    """Return the graph of some work, and the pool that must outlive it."""
    stream, pool = stream or p.ops.side_stream(0), p.ops.new_pool(0)
    return p.ops.capture(lambda: p.queue(stream, work), [stream], 0, pool), pool


def _replay(p: Probe, graph: Any, stream: Any) -> None:
    with p.on(stream):
        p.ops.replay(graph, stream)
    p.finish(stream)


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


@rule("capture_draws replay_ahead", needs="draws capture")
def replays_draw_what_the_work_would(p: Probe) -> None:
    """A capture moves no generator. A replay does, and one that is ahead only once its draws are taken."""
    out, stream, pool = torch.zeros(64, device=p.place()), p.stream(), p.ops.new_pool(0)

    def after(run: Callable[[], Any]) -> tuple[Any, list[float]]:
        with p.on(stream):
            result = run()
        p.finish(stream)
        return result, out.tolist()

    def draw() -> list[float]:
        return after(lambda: p.queue(stream, out.uniform_))[1]

    p.ops.synchronize_device(0)
    torch.manual_seed(1)
    want, side = [draw() for _ in range(4)], p.ops.side_stream(0)
    torch.manual_seed(1)
    try:
        graph = p.ops.capture_draws(lambda: p.queue(side, out.uniform_), [side], 0, pool)
    except NotImplementedError as refusal:
        expect(draw() == want[0], f"it moved the generator, and then refused: {refusal}")
        return
    expect(after(lambda: p.ops.replay(graph, stream))[1] == want[0], "a replay drew other numbers than the work")
    take, found = after(lambda: p.ops.replay_ahead(graph, stream))
    expect(found == want[1] == draw(), "a replay ahead drew other numbers, or moved the generator")
    expect(not take(), "draws were taken though the generator had moved")
    take, found = after(lambda: p.ops.replay_ahead(graph, stream))
    expect(take() and [found, draw()] == want[2:], "taking the draws did not move the generator past them")


@rule("bind_replay", needs="bound_replay capture", control="each_replay_runs_the_work")
def a_bound_replay_copies_and_then_runs(p: Probe) -> None:
    """Each run reads all bytes at its own addresses, aligned or not, in stream order. A plain replay copies nothing."""
    sizes, stream, value = [1, 16, 23, 4096, 5_000_003, *range(2, 9)], p.stream(), p.cell()
    targets = [torch.zeros(size, dtype=torch.uint8, device=p.place()) for size in sizes]
    total, sources = torch.zeros(sum(sizes), device=p.place()), torch.randint(50, (3, sum(sizes)), dtype=torch.uint8)
    graph, _pool = _captured(p, lambda: total.mul_(2).add_(torch.cat(targets)))
    if (bound := p.ops.bind_replay(graph, targets, 0)) is None:
        return
    rows, want = sources.to(p.place(), copy=True), torch.zeros(sum(sizes))
    calls = [[part.clone() for part in rows[0].split(sizes)], rows[1].split(sizes), rows[2].split(sizes)]
    p.ops.synchronize_device(0)
    for source, parts in zip(sources, calls):  # all three are in flight together
        source[0] = p.produce(stream, value) % 100
        p.queue(stream, lambda first=parts[0]: first.copy_(value % 100))  # type: ignore[misc]
        with p.on(stream):
            expect(bound(stream, [part.data_ptr() for part in parts]) is True, "it refused the current stream")
        want = 2 * want + source
    _replay(p, graph, stream)
    expect(torch.equal(total.cpu(), 2 * want + sources[-1]), "a run had stale, early or partly copied inputs")


@rule("bind_replay", needs="bound_replay capture")
def a_bound_replay_refuses_another_stream_and_a_capture(p: Probe) -> None:
    """It returns False and queues nothing, unless its stream is current and is not being captured."""
    target, total, source, stream, answers = p.cell(), p.cell(), p.cell().fill_(3), p.ops.side_stream(0), []
    graph, pool = _captured(p, lambda: total.add_(target + 1))
    if (bound := p.ops.bind_replay(graph, [target], 0)) is None:
        return

    def record() -> None:
        p.queue(stream, lambda: source.add_(0))
        answers.append(bound(stream, [source.data_ptr()]))

    answers.append(bound(stream, [source.data_ptr()]))
    _replay(p, p.ops.capture(record, [stream], 0, pool), p.ops.current_stream(0))
    p.ops.synchronize_device(0)
    expect(answers == [False, False], f"beside another stream and in a capture it gave {answers}")
    expect((target.item(), total.item()) == (0, 0), "it queued work")


@rule("bind_addresses", needs="relocation capture", control="each_replay_runs_the_work")
def a_graph_follows_its_tensors(p: Probe) -> None:
    """After a move, replays read and write the new tensors alone. Those that were queued before it keep the old."""
    ops, side, stream, pool = p.ops, p.ops.side_stream(0), p.stream(), p.ops.new_pool(0)
    pairs = [(torch.full((256,), 1.0 + n, device=p.place()), torch.zeros(256, device=p.place())) for n in range(3)]

    def captured(pair: Any) -> tuple[Any, list[torch.Tensor]]:
        source, total = aliases = [tensor.detach() for tensor in pair]
        work = lambda: (total[:128].copy_(source[128:]), total[128:].add_(source[:128]))  # noqa: E731
        return ops.capture(lambda: p.queue(side, work), [side], 0, pool), aliases

    tried = [] if ops.queues_on_host else [pairs[0], *(pairs[number][::-1] for number in (2, 2, 1))]
    trials = [(captured(pair)[0], [tensor.data_ptr() for tensor in pair]) for pair in tried]
    graph, tensors = captured(pairs[0])
    move = ops.bind_addresses(graph, tensors, trials, pool, 0)
    ops.synchronize_device(0)
    p.produce(stream, p.cell())
    with p.on(stream):
        for number in (0, 1, 1, 0, 1):  # all are in flight together
            move(stream, list(pairs[number]))
            ops.replay(graph, stream)
    p.finish(stream)
    got = [total[127:129].tolist() for _, total in pairs]
    expect(got == [[1, 2], [2, 6], [0, 0]], f"two replays on one pair and three on another gave {got}")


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
