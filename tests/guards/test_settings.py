"""A change to one of torch's settings reaches a function that is warm."""

import contextlib
import re

import pytest
import torch
from helpers import ints, same, warm
from histories import setting
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import devabs

pytestmark = pytest.mark.devabs(capability="capture")

backends = torch.backends
CHANGES = {
    "cudnn.allow_tf32": lambda: setting(backends.cudnn, "allow_tf32", False),
    "cudnn.conv.fp32_precision": lambda: setting(backends.cudnn.conv, "fp32_precision", "ieee"),
    "cudnn.deterministic": lambda: setting(backends.cudnn, "deterministic", True),
    "cudnn.benchmark": lambda: setting(backends.cudnn, "benchmark", True),
    "cudnn.enabled": lambda: setting(backends.cudnn, "enabled", False),
    "allow_fp16_accumulation": lambda: setting(backends.cuda.matmul, "allow_fp16_accumulation", True),
    "mkldnn.enabled": lambda: setting(backends.mkldnn, "enabled", False),
    "mkldnn.conv.fp32_precision": lambda: setting(backends.mkldnn.conv, "fp32_precision", "bf16"),
    "math attention": lambda: sdpa_kernel(SDPBackend.MATH),
}


@pytest.mark.parametrize("door", ["compile", "load"])
def test_each_setting_has_captures_of_its_own(door, place, tmp_path, inference):
    def fn(x):
        return x @ x + 1

    x = ints(4, 4, device=place)
    if door == "load":
        devabs.export(fn, (x,), tmp_path / "f")
    fast = warm(devabs.load(tmp_path / "f") if door == "load" else devabs.compile(fn), x, calls=5)
    for name, change in CHANGES.items():
        before = fast.stats().captures
        for context in (change, contextlib.nullcontext, change):
            with context():
                same(warm(fast, x, calls=4)(x), fn(x))
        assert fast.stats().captures == before + 1, name
    assert fast.stats().graphs <= 1 and not fast.stats().fallbacks


def test_a_backward_follows_the_settings_of_its_own_time(place):
    w, fast = ints(4, 4, device=place).requires_grad_(), devabs.compile(lambda w: (w @ w).sum())
    for context in (contextlib.nullcontext, CHANGES["cudnn.deterministic"]):
        for _ in range(3):
            y = fast(w)
            with context():
                y.backward()
    assert fast.stats().captures == 3


def test_the_choice_of_attention_kernel(place, inference):
    def fn(q):
        return F.scaled_dot_product_attention(q, q, q)

    fast, q = devabs.compile(fn), torch.randn(2, 2, 16, 64, device=place, dtype=torch.bfloat16)
    for kernel in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(kernel):
            torch.testing.assert_close(warm(fast, q)(q), fn(q), rtol=0.02, atol=0.02)
            assert ("flash" in devabs.explain(fn, q).source) == (kernel == SDPBackend.FLASH_ATTENTION)
    assert fast.stats().graphs == 2


def test_the_library_for_a_convolution_decides_its_layout(place, inference):
    x, w = (ints(*shape, device=place).to(memory_format=torch.channels_last) for shape in ((2, 4, 8, 8), (4, 4, 3, 3)))
    fast = warm(devabs.compile(lambda x, w: F.conv2d(x, w).relu()), x, w)
    with CHANGES["cudnn.enabled"](), CHANGES["mkldnn.enabled"]():
        same(warm(fast, x, w)(x, w), F.conv2d(x, w).relu())
    assert fast.stats().graphs == 2


@pytest.mark.sim
def test_torch_has_no_setting_that_goes_unwatched():
    from devabs.compat import settings

    watched = {getattr(getter, "func", getter).__name__ for getter, _ in settings._ALL}
    # Each sets another that is watched, is read by tracing alone, or is no setting.
    others = r".*(allow_tf32|float32_matmul_precision|priority_order|default_backend|reserve_space_size)"
    libraries = r"_get_.*(cudnn|cublas|mkldnn|onednn|sdp|blas|linalg|precision|deterministic|miopen|nnpack)"
    found = {name for name in dir(torch._C) if re.match(libraries, name) and not re.match(others, name)}
    assert len(found) > 20 and found <= watched


@pytest.mark.sim
def test_every_change_shows_in_the_native_helper():
    from devabs.compat import settings

    settings.load_helper()

    def put(getter, value):
        if hasattr(getter, "args"):
            return torch._C._set_fp32_precision_setter(*getter.args, value)
        name = getter.__name__.replace("_get_", "_set_")
        for old, new in (
            ("mem_efficient_sdp_enabled", "sdp_use_mem_efficient"),
            (r"([a-z34]+)_sdp_enabled", r"sdp_use_\1"),
        ):
            name = re.sub(old, new, name)
        getattr(torch._C, name)(*(value if isinstance(value, tuple) else [value]))

    others = {
        bool: lambda old: not old,
        str: lambda old: "tf32" if old == "ieee" else "ieee",
        tuple: lambda old: (False, False),
    }
    changed = 0
    for getter, _ in settings._ALL:
        if type(old := getter()) in others and not re.search("warn_only|onednn|cpu_allow|depthwise", str(getter)):
            before, generation = settings.current(), settings._generation()
            assert settings._generation() == generation
            put(getter, others[type(old)](old))
            try:
                assert settings._generation() != generation and settings.current() != before, getter
            finally:
                put(getter, old)
            changed += 1
    assert changed > 20


def test_the_default_dtype_is_followed(place):
    fast, x = devabs.compile(lambda x: x + torch.ones(4, device=place) / 3), torch.zeros(4, device=place)
    try:
        for dtype in [torch.float32] * 3 + [torch.float64] * 3:
            torch.set_default_dtype(dtype)
            torch.testing.assert_close(fast(x), x + torch.ones(4, device=place) / 3)
    finally:
        torch.set_default_dtype(torch.float32)
