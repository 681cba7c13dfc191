"""A graph follows a cache to its new addresses."""

import pytest
import torch
from fault_cases import keeps_other_writes
from helpers import ints, late, registered, same

import devabs

pytestmark = pytest.mark.devabs(capability="relocation")


def step(cache, length, memory, x):
    cache.index_copy_(0, length, x[None])
    length.add_(1)
    return (cache.sum(0) + memory @ x) * 2


def request(place, width=16, marked=False):
    state = [ints(8, width, device=place), torch.zeros(1, dtype=int, device=place), ints(width, width, device=place)]
    for tensor in state * marked:
        torch._dynamo.mark_static_address(tensor)
    return state, [tensor.clone() for tensor in state]


def advance(fast, ours, theirs, fn=step):
    x = ints(ours[0].shape[1], device=ours[0].device)
    same((fast(*ours, x), ours), (fn(*theirs, x), theirs))


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("width", [16, 1024])
def test_requests_in_turn_and_interleaved_share_one_capture(marked, width, place, inference):
    fast, requests = devabs.compile(step, fullgraph=True), [request(place, width, marked) for _ in range(5)]
    addresses = [tensor.data_ptr() for ours, _ in requests for tensor in ours]
    for number in (0, 0, 0, 1, 1, 2, 3, 2, 3, 4, 0, 1):
        advance(fast, *requests[number])
    same(*zip(*requests))
    stats = fast.stats()
    assert (stats.graphs, stats.captures, stats.replays, stats.fallbacks) == (1, 1, 11, ()), stats
    assert addresses == [tensor.data_ptr() for ours, _ in requests for tensor in ours]
    if place.type != "cuda":  # the graph has no copy of the state
        assert stats.bytes_held <= 4 * 4 * width


def test_caches_that_lay_side_by_side_move_apart(place, inference):
    def fn(keys, values, position, x):
        keys.index_copy_(0, position, x), values.index_copy_(0, position, x * 2)
        return keys[:4] - values[:4]

    fast, position = devabs.compile(fn), torch.tensor([1], device=place)
    ours = sorted((ints(1 << 15, 32, device=place) for _ in range(5)), key=torch.Tensor.data_ptr)
    theirs = [tensor.clone() for tensor in ours]
    for first, second in ((0, 1), (0, 1), (0, 1), (3, 0), (2, 4), (1, 2)):
        x = ints(1, 32, device=place)
        same(
            (fast(ours[first], ours[second], position, x), ours),
            (fn(theirs[first], theirs[second], position, x), theirs),
        )
    assert fast.stats().captures == 1


def test_calls_in_flight_keep_their_own_state(place, inference):
    fast, requests = devabs.compile(step), [request(place) for _ in range(4)]
    for _ in range(2):
        advance(fast, *requests[0])
    xs = [ints(16, device=place) for _ in requests]
    late(xs[0])
    got = [fast(*ours, x) for (ours, _), x in zip(requests, xs)]
    same(got, [step(*theirs, x) for (_, theirs), x in zip(requests, xs)])
    same(*zip(*requests))
    assert fast.stats().captures == 1


def test_state_at_another_alignment_or_in_one_storage(place, inference):
    fast = devabs.compile(step)
    for offset in (0, 1, 4, 0):
        (_, length, _), theirs = request(place)
        both = torch.empty(1024, device=place)[offset:]
        ours = [both[:128].view(8, 16).copy_(theirs[0]), length, both[256:512].view(16, 16).copy_(theirs[2])]
        for _ in range(3):
            advance(fast, ours, theirs)
    assert fast.stats().replays >= 8 and any(each.kind == "new capture" for each in fast.stats().fallbacks)


def test_a_backend_that_cannot_move_a_graph_says_why(devabs_device, place, inference):
    class Refusing:
        @devabs.hookimpl(wrapper=True)
        def bind_graph(self):
            bound = yield
            bound.why_not_moved = "it is refused"
            return bound

    fast, requests = devabs.compile(step), [request(place) for _ in range(2)]
    with registered(Refusing, wraps=devabs_device.type):
        for number in (0, 0, 0, 1, 1):
            advance(fast, *requests[number])
    (fallback,) = fast.stats().fallbacks
    assert fallback.kind == "new capture" and fallback.endswith("it is refused") and fast.stats().replays == 4


def test_a_move_that_the_backend_refuses_is_a_new_capture(devabs_device, place, inference):
    fast, requests = devabs.compile(step), [request(place) for _ in range(2)]

    class Refusing:
        @devabs.hookimpl(wrapper=True)
        def bind_graph(self):
            bound, captures = (yield), fast.stats().captures
            move = bound.move

            def refusing(stream, tensors):
                if not captures and tensors[0] is requests[1][0][0]:
                    raise RuntimeError("it is another kind of memory")
                move(stream, tensors)

            bound.move = refusing
            return bound

    with registered(Refusing, wraps=devabs_device.type):
        for number in (0, 0, 0, 1, 1):
            advance(fast, *requests[number])
    (fallback,) = fast.stats().fallbacks
    assert fallback.kind == "new capture" and fallback.endswith("another kind of memory")
    assert (fast.stats().captures, fast.stats().replays) == (2, 4)


WRITES = ["t[i] = x", "t[i] += x", "t.index_add_(0, i, x[None])", "t.scatter_(0, i[None], x[None, :1])"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_indexed_write_is_compiled_and_leaves_the_rest_alone(dynamic, place, inference):
    scope, width = {}, 1 << (18 if place.type == "cuda" else 12)
    exec("\n    ".join(["def fn(t, x, i):", "old = t[:4].clone()", *WRITES, "return old + t[:4]"]), scope)
    ours, x, i = torch.zeros(8, width, device=place), ints(width, device=place), torch.tensor([1], device=place)
    fast, theirs = devabs.compile(scope["fn"], dynamic=dynamic), ours.clone()
    same((fast(ours, x, i), ours), (scope["fn"](theirs, x, i), theirs))
    keeps_other_writes(lambda: fast(ours, x, i), ours[4:])
    assert fast.stats().graphs == 1 and fast.stats().replays and not fast.stats().fallbacks


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kernel", ["MATH", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "FLASH_ATTENTION"])
def test_libraries_read_the_new_cache(kernel, dtype, place, inference):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    if dtype == torch.float32 and kernel in ("CUDNN_ATTENTION", "FLASH_ATTENTION"):
        pytest.skip("that kernel takes half precision only")

    def attend(keys, values, position, x):
        keys.index_copy_(2, position, x), values.index_copy_(2, position, x * 2)
        return torch.nn.functional.scaled_dot_product_attention(x, keys, values), x @ keys.mT

    fast, position = devabs.compile(attend, own_kernels=False), torch.tensor([3], device=place)
    caches = [[torch.randn(2, 8, 1024, 64, device=place, dtype=dtype) for _ in "kv"] for _ in range(3)]
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        reference = devabs.compile(attend, replay=False)
        for number in (0, 0, 0, 1, 2, 1, 0):
            x, twins = torch.randn(2, 8, 1, 64, device=place, dtype=dtype), [t.clone() for t in caches[number]]
            same((fast(*caches[number], position, x), caches[number]), (reference(*twins, position, x), twins))
    assert fast.stats().captures == 1, fast.stats()


def test_what_comes_before_a_late_write_is_speculated(place, inference):
    weight = torch.nn.Parameter(torch.eye(16, device=place).flip(0))

    def fn(x, state, stop=False):
        if not stop:
            state.copy_(x := ((x @ weight).relu() @ weight + state) @ weight % 5)
        return x * 2

    fast, states = devabs.compile(fn), [[(each := ints(4, 16, device=place)), each.clone()] for _ in range(2)]
    for number, stop in [(0, False)] * 5 + [(0, True)] + [(1, False)] * 6 + [(0, False)]:
        x, (ours, theirs) = ints(4, 16, device=place), states[number]
        same(fast(x, ours, stop), fn(x, theirs, stop))
        same(*zip(*states))
    assert fast.stats().right_guesses >= 3 and fast.stats().wrong_guesses >= 2, fast.stats()
    for _ in range(3):  # the input is part of the state
        same(fast(ours[:], ours), fn(theirs[:], theirs))
