"""``backward()`` inside a compiled function does all that autograd's would, whether or not it joins the graph."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import devabs

pytestmark = pytest.mark.long("cpu")


def a_hook_on_an_activation(model, x):
    (hidden := model(x)).register_hook(lambda grad: grad * 2)
    hidden.sum().backward()


def a_hook_on_a_weight(model, x):
    handle = model.bias.register_hook(lambda grad: grad * 3)
    model(x).sum().backward()
    handle.remove()


def a_retained_gradient(model, x):
    (hidden := model(x)).retain_grad()
    hidden.square().sum().backward()
    return hidden.grad


def a_retained_graph(model, x):
    (loss := model(x).square().sum()).backward(retain_graph=True)
    loss.backward()


def a_graph_that_is_used_after_the_break(model, x):
    (loss := F.embedding((x > 0).long(), model.weight).square().sum()).backward(retain_graph=True)
    torch._dynamo.graph_break()
    loss.backward()


def a_created_graph(model, x):
    model(x).square().sum().backward(create_graph=True)
    return model.weight.grad.requires_grad


def some_inputs(model, x):
    model(x).square().sum().backward(inputs=[model.bias])


def a_leaf_made_inside(model, x):
    model(x := x.clone().requires_grad_()).square().sum().backward()
    return x.grad


def one_gradient_for_two_weights(model, x):
    (model.bias + model.other).square().sum().backward()
    model.bias.grad.mul_(2)


def gradients_in_other_layouts(model, x):
    ((model.weight.t().contiguous() * x).sum() + model.bias.sum()).backward()


def a_reentrant_checkpoint(model, x):
    checkpoint(model, model(x), use_reentrant=True).sum().backward()


def a_sparse_gradient(model, x):
    F.embedding((x > 0).long(), model.weight, sparse=True).sum().backward()
    return model.weight.grad.is_sparse


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    "step",
    [
        a_hook_on_an_activation,
        a_hook_on_a_weight,
        a_retained_gradient,
        a_retained_graph,
        a_graph_that_is_used_after_the_break,
        a_created_graph,
        some_inputs,
        a_leaf_made_inside,
        one_gradient_for_two_weights,
        gradients_in_other_layouts,
        a_reentrant_checkpoint,
        a_sparse_gradient,
    ],
)
def test_it_leaves_eagers_gradients(step, place):
    def run(step):
        torch.manual_seed(0)
        model, x = nn.Linear(4, 4, device=place), torch.randn(4, 4, device=place)
        model.other = nn.Parameter(torch.randn(4, device=place))
        results = [step(model, x) for _ in range(3)]
        return results, {name: each.grad.to_dense() for name, each in model.named_parameters() if each.grad is not None}

    torch.testing.assert_close(run(devabs.compile(step)), run(step), check_stride=True)


@pytest.mark.parametrize("result", ["loss, leaf", "loss, leaf[0]", "loss, leaf * 2", "loss, loss"])
def test_a_leaf_that_the_function_makes(result, place):
    scope, weight, found = {}, torch.full((3,), 2.0, device=place, requires_grad=True), []
    exec(
        f"def fn(x, weight):\n    leaf = (x + 1).requires_grad_(); loss = (leaf * weight).sum()\n    return {result}",
        scope,
    )
    for run in (devabs.compile(scope["fn"]), scope["fn"]):
        loss, other = run(torch.ones(3, device=place), weight)
        weight.grad = None
        (loss + other.sum()).backward()
        found.append((weight.grad, other.requires_grad, other.grad if other.is_leaf else None))
    torch.testing.assert_close(*found)
