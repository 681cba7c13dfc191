"""torch's own layers, where a trace would not do what eager does: fast paths in inference, and lazy weights."""

import functools

import pytest
import torch
from torch import nn

import devabs

pytestmark = [
    pytest.mark.devabs(capability="capture"),
    pytest.mark.usefixtures("inference"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "error::devabs.MiscompileWarning"),
]


def close(got, want):
    torch.testing.assert_close(got, want, equal_nan=True, atol=1e-4, rtol=1e-4)


def padding(place, length, *lengths):
    return (torch.arange(length) >= torch.tensor(lengths)[:, None]).to(place)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_an_encoder_gives_zeros_for_its_padding(backend, place):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2, nn.LayerNorm(16))
    fast = devabs.compile(model.to(place).eval(), backend=backend, fullgraph=True, replay="require")
    nn.init.normal_(model.norm.bias)
    at_the_end = padding(place, 5, 5, 3, 0)
    for mask in (at_the_end, padding(place, 5, 1, 4, 2), padding(place, 5, 5, 3, 1).flip(1), at_the_end):
        x = torch.randn(3, 5, 16, device=place)
        x[1, 4] = torch.nan if mask is at_the_end else 0
        close(fast(x, src_key_padding_mask=mask), model(x, src_key_padding_mask=mask))
    with torch.enable_grad():
        close(fast(x := x.nan_to_num(), None, at_the_end), model(x, None, at_the_end))


@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_an_encoders_layer_is_taken_apart(activation, norm_first, place):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.1, activation, batch_first=True, norm_first=norm_first)
    layer.to(place).eval()

    def fn(x, keys, scores):
        return layer(x), layer(x, None, keys), layer(x, scores), layer(x, scores.expand(6, 5, 5) != 0, keys)

    fast = devabs.compile(fn, replay="require")
    for _ in range(3):
        scores = torch.randn(5, 5, device=place).triu(1)  # The fast path takes a bias for a mask.
        given = torch.randn(3, 5, 16, device=place), padding(place, 5, 5, 3, 0), scores
        close(fast(*given), fn(*given))
    assert "_transformer_encoder_layer_fwd(" not in devabs.explain(fn, *given).source


def test_attention_gives_its_weights_or_none(place):
    layer = nn.MultiheadAttention(16, 2, batch_first=True).to(place).eval()

    def fn(x, keys):
        out, weights = layer(x, x, x, keys, need_weights=False)
        return out, weights is None, layer(x, x, x), layer(x, x, x, keys, average_attn_weights=False)

    fast = devabs.compile(fn, replay="require")
    for length in (5, 5, 7, 4):
        given = torch.randn(3, length, 16, device=place), padding(place, length, 4, 3, 0)
        close(fast(*given), fn(*given))
    assert "_native_multi_head_attention(" not in devabs.explain(fn, *given).source


@pytest.mark.parametrize("trains", [False, True])
def test_a_transformer_with_a_causal_mask_is_one_graph(trains, place):
    model = nn.Transformer(16, 2, 1, 1, 32, 0.0, batch_first=True).to(place).train(trains)
    fast, causal = (
        devabs.compile(model, fullgraph=True, replay="require"),
        model.generate_square_subsequent_mask(4, place),
    )
    for mask in (causal, causal.T.contiguous(), causal):
        given, found = (torch.randn(2, 5, 16, device=place), torch.randn(2, 4, 16, device=place)), []
        for run in (fast, model):
            with torch.set_grad_enabled(trains):
                out = run(*given, tgt_mask=mask, src_key_padding_mask=padding(place, 5, 5, 3))
                found.append((out, trains and torch.autograd.grad(out[..., 0].sum(), list(model.parameters()))))
        close(*found)


@pytest.mark.parametrize("compile", [devabs.compile, functools.partial(torch.compile, backend="devabs")])
def test_lazy_layers_draw_eagers_weights(compile, place):
    def twins(compile):
        torch.manual_seed(0)
        models = [nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.LazyLinear(2)).to(place) for _ in range(2)]
        return [compile(model)(torch.ones(3, 5, device=place)) for model in models], torch.rand(2, device=place)

    close(twins(compile), twins(lambda model: model))
