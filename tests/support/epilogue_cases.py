"""Pointwise work behind a matmul: name -> (function, how many of its kernels become epilogues)."""

import torch
from helpers import ints, late, sparse
from torch.nn import functional


def operands(m, n, k, dtype=torch.bfloat16):
    """The factors, a matrix like their product, a row, a column, and an index for each row."""
    sizes = (m, k), (n, k), (m, n), (n,), (m, 1)
    return [*(sparse(*size, device="cuda", dtype=dtype) for size in sizes), ints(m, device="cuda").long() % m]


def every_axis(x, w, like, row, column, picks):
    return ((x @ w.T).relu() * column + row + like + row[3]).abs()


def the_product_is_used_again(x, w, like, row, column, picks):
    return (y := x @ w.T), y.relu() + row


def results_of_other_types(x, w, like, row, column, picks):
    y = x @ w.T
    return y > row, y.float() * 3, y.long() % 3


def into_a_concatenation(x, w, like, row, column, picks):
    with_product = (x @ w.T).relu() - row
    return torch.cat([like.sum(1, keepdim=True), with_product, *[like] * 8], 1)


def masked_and_unaligned_loads(x, w, like, row, column, picks):
    return (x @ w.T).relu() + functional.pad(row[3:], (1, 2), value=2.0) + like.flip(1)


def a_late_operand(x, w, like, row, column, picks):
    return (x.cumsum(1).sign() @ w.T).relu() + late(like)


def library_functions(x, w, like, row, column, picks):
    return (functional.batch_norm(x @ w.T, row, row.abs() + 1) * row.tanh()).sigmoid()


def a_slow_function_of_each_element(x, w, like, row, column, picks):
    return (x @ w.T).atan().sign()


def activations(x, w, like, row, column, picks):
    return functional.silu((x @ w.T) / 3 + row * 20 * column)


def reads_other_tiles(x, w, like, row, column, picks):
    return (y := x @ w.T).relu() + y.flip(1)


def reads_a_part(x, w, like, row, column, picks):
    return (x @ w.T)[:, 1:].relu()


def writes_a_factor(x, w, like, row, column, picks):
    like.copy_((like @ (w @ w.T).sign()).relu())
    return like + 1


def checks_an_index(x, w, like, row, column, picks):
    column.add_(1)  # a graph that writes an input keeps its checks in its kernels
    return (x @ w.T).relu() + like[picks]


CASES = {
    fn.__name__: (fn, tails)
    for fn, tails in [
        (every_axis, 1),
        (the_product_is_used_again, 1),
        (results_of_other_types, 1),
        (into_a_concatenation, 1),
        (masked_and_unaligned_loads, 1),
        (a_late_operand, 1),
        (library_functions, 1),
        (activations, 1),
        (a_slow_function_of_each_element, 0),
        (reads_other_tiles, 0),
        (reads_a_part, 0),
        (writes_a_factor, 1),
        (checks_an_index, 0),
    ]
}


def epilogues_in(report):
    return str(report).count(" with epilogue ")
