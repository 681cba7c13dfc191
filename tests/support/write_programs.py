"""Short random programs of views, clones and writes, as source text."""

import random

import torch
import torch.nn.functional as F

import devabs

SIDE = 4
# Each takes a square matrix to another. The first group returns its argument's memory.
VIEWS = [
    "{a}",
    "{a}.t()",
    "{a}.view_as({a})",
    "{a}[:]",
    "{a}.contiguous()",
    "{a}.float()",
    "F.dropout({a}, 0.5, False)",
]
VIEWS += ["F.dropout({a}, 0.0)", "{a}[None][0]"]
COPIES = ["{a}.clone()", "{a}.clone()", "{a} * 1", "{a} + 0", "{a} + {b}", "{a} * {b}", "{a} - 1", "{a}.flip(0)"]
COPIES += ["{a}[index]", "{a}.index_select(0, index)", "{a}.roll(1, 1)", "{a}.t().contiguous()", "torch.cat([{a}])"]
COPIES += ["{a}.sum(0, keepdim=True) + {b}", "{a}.index_put((index[:1],), {b}[:1])", "F.pad({a}, (0, 0))"]
COPIES += ["{a}.repeat(2, 1).flip(0)[1:5]", "{a} @ {b}.sign()", "{a}.index_add(0, index, {b})", "{a}.repeat(1, 1)"]
COPIES += ["torch.cat([{a}[2:], {b}[:2]])", "torch.slice_scatter({a}, {b}[:2], 0, 1, 3)", "{a}.double().float()"]
# These write to {a}. {b} never shares its memory, since eager's result could then depend on its order of elements.
WRITES = [
    "{a}.copy_({b})",
    "{a}.copy_({b})",
    "{a}.zero_()",
    "{a}.add_({b})",
    "{a}.mul_(2)",
    "{a}.neg_()",
    "{a}[1] = {b}[2]",
]
WRITES += ["{a}[index[:1]] = {b}[:1]", "{a}.index_copy_(0, index[:1], {b}[1:2])", "{a}.index_add_(0, index, {b})"]
WRITES += ["{a}[:, 1:3] = {b}[:, :2]", "{a}[2:].add_(1)", "{a}.masked_fill_({b} > 0, 3)", "{a}.diagonal().zero_()"]
WRITES += ["{a}.scatter_(0, index[None], {b})", "{a}.copy_({a}[index])", "{a}.copy_({a}.flip(1))", "{a}[0] = {a}[3]"]
WRITES += ["{a}.copy_({a}.t().clone())", "{a}.sub_({a}.sum(0))", "torch._foreach_add_([{a}], [{b}])"]
WRITES += ["torch._foreach_copy_([{a}], [{b}])", "torch.add({b}, 1, out={a})"]


def source(seed, with_gradients):
    """Return a function of two arguments, a buffer, a weight and an index."""
    rng = random.Random(seed)
    memory = {"x": "x", "y": "y", "buffer": "buffer"}  # This gives the name whose memory each name may share.
    lines, weighted = [], set()
    for number in range(rng.randint(3, 8)):
        a = rng.choice(list(memory))
        b = rng.choice([name for name in memory if memory[name] != memory[a]])
        kind = rng.choices([VIEWS, COPIES, WRITES], [2, 4, 5])[0]
        text = rng.choice(kind).format(a=a, b=b)
        if kind is WRITES:
            if memory[a] not in weighted:
                lines.append(f"with torch.no_grad(): {text}" if with_gradients else text)
            continue
        name = f"v{number}"
        memory[name] = memory[a] if kind is VIEWS else name
        if kind is COPIES and with_gradients and (rng.random() < 0.5 or {memory[a], memory[b]} & weighted):
            text = f"({text}) * weight"
            weighted.add(name)
        lines.append(f"{name} = {text}")
    results = ", ".join(rng.choices(list(memory)[-5:], k=rng.randint(1, 3)))
    return "def fn(x, y, buffer, weight, index):\n" + "".join(
        f"    {line}\n" for line in [*lines, f"return [{results}]"]
    )


def sharing(tensors):
    """For each tensor, the first one that has its storage."""
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [storages.index(storage) for storage in storages]


def observed(fn, seed, place, with_gradients, calls):
    generator, seen = torch.Generator().manual_seed(seed), []

    def matrix():
        return torch.randint(-3, 4, (SIDE, SIDE), generator=generator).float().to(place)

    buffer, weight = matrix(), matrix().requires_grad_(with_gradients)
    torch._dynamo.mark_static_address(buffer)
    for call in range(calls):
        x, y, index = matrix(), matrix(), torch.randint(SIDE, (SIDE,), generator=generator).to(place)
        with torch.no_grad():
            buffer.copy_(matrix())
        results = fn(x, y, buffer, weight, index)
        seen.append([result.stride() for result in results])
        seen.append([sharing([x, y, buffer, *results]), [each.detach().clone() for each in (x, y, buffer, *results)]])
        if roots := [result for result in results if result.requires_grad]:
            roots = roots[: 1 + call % len(roots)]
            seen.append(torch.autograd.grad(roots, weight, [matrix() for _ in roots], allow_unused=True))
    return seen


def check(seed, place, with_gradients, calls=4, **options):
    """Return the compiled function, or None if eager refuses the program."""
    scope, text = {"torch": torch, "F": F, "__name__": __name__}, source(seed, with_gradients)
    exec(text, scope)
    try:
        want = observed(scope["fn"], seed, place, with_gradients, calls)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error) or "modified inplace" in str(error), text
        return None
    fast = devabs.compile(scope["fn"], **options)
    try:
        torch.testing.assert_close(observed(fast, seed, place, with_gradients, calls), want, rtol=0, atol=0)
    except Exception as error:
        error.add_note(text)
        raise
    return fast
