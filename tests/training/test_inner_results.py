"""The gradient of a result from which the same graph computes another result."""

import pytest
import torch

import devabs

pytestmark = pytest.mark.long("cpu")


def network(x, weight, breaks=False):
    hidden = (x @ weight).tanh()
    if breaks:
        torch._dynamo.graph_break()
    return hidden.square().sum(), hidden


def by_a_hook(loss, hidden):
    found = []
    hidden.register_hook(found.append)
    loss.backward()
    return found


def retained(loss, hidden):
    hidden.retain_grad()
    loss.backward()
    return hidden.grad


@pytest.fixture
def given(place):
    return torch.randn(4, 8, device=place), torch.randn(8, 8, device=place, requires_grad=True)


@pytest.mark.parametrize("look", [by_a_hook, retained, torch.autograd.grad])
def test_it_is_refused_with_a_remedy_that_works(look, given):
    fast = devabs.compile(network)
    with pytest.raises(devabs.CompileError, match=r"test_inner_results\.py.*graph_break"):
        look(*fast(*given))
    assert given[1].grad is None
    torch.testing.assert_close(look(*fast(*given, True)), look(*network(*given)))


@pytest.mark.parametrize("look", [by_a_hook, retained, torch.autograd.grad])
def test_it_is_seen_where_the_later_result_is_unused(look, given):
    found = [look(hidden.sin().sum(), hidden) for _, hidden in (devabs.compile(network)(*given), network(*given))]
    torch.testing.assert_close(*found)
