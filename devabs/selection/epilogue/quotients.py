"""``erf`` and ``tanh`` as quotients of polynomials, in Triton, for results of half precision.

The device's library branches for each element, and a tile has too few threads to hide that. The coefficients are
minimax fits. In float32 their relative error is under 5e-7.
"""

from collections.abc import Sequence

_TEMPLATE = """

@triton.jit
def {name}(x):
    if x.dtype == tl.float32:
        square = x * x
        inside = tl.clamp(x * ({above}) / ({below}), -1.0, 1.0)
        result = tl.where(tl.abs(x) < {limit}, inside, tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, x)))
    else:
        result = libdevice.{name}(x)
    return result
"""


def _polynomial(coefficients: Sequence[float]) -> str:
    first, *rest = coefficients
    return f"{first} + square * ({_polynomial(rest)})" if rest else str(first)


def _source(name: str, limit: float, above: Sequence[float], below: Sequence[float]) -> str:
    """Past ``limit``, the function rounds to 1."""
    return _TEMPLATE.format(name=name, limit=limit, above=_polynomial(above), below=_polynomial(below))


SOURCES = {
    "erf": _source(
        "erf",
        3.9,
        (1.12837915, 0.189665862, 0.0526679608, 0.00373830624, 0.000285061551, 2.06648391e-06),
        (1.0, 0.501419776, 0.113818565, 0.0149141972, 0.00115736697, 3.82700974e-05),
    ),
    "tanh": _source(
        "tanh",
        9.0,
        (0.99999998, 0.133810293, 0.00349559228, 2.06091449e-05, 1.33547379e-08),
        (1.0, 0.467143449, 0.0258769984, 0.000328564135, 7.77659172e-07),
    ),
}
