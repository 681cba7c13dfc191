"""Which calls our Triton kernels take from torch's libraries, and in which tiles.

The limits were fitted on an H100 and an H200, to where ours stopped being faster. They are
rules, not timings at run time, so that every process computes the same bits. Tilings go by the device's count of
multiprocessors, and each fits the 99 KiB of shared memory that all devices since Ampere give a block.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from devabs.compat.tensors import is_dense
from devabs.kernels import (
    attention,
    convolution,
    decode_attention,
    depthwise,
    grouped,
    matmul,
    row_stores,
    square_sums,
    vector,
)
from devabs.kernels.tiles import Tiling, steps, with_epilogue

Tensors = Sequence[torch.Tensor]

_SPLIT, _THIN = Tiling(16, 16, 64, 4, 4, 4), Tiling(16, 32, 128, 1, 4, 5)
_DEEP, _TALL, _SQUARE = Tiling(64, 32, 128, 1, 4, 4), Tiling(64, 32, 64, 1, 4, 4), Tiling(64, 64, 64, 1, 4, 3)
_ONE_ROW, _ONE_SHORT_ROW = Tiling(1, 8, 1024, 1, 8, 1), Tiling(1, 16, 256, 1, 4, 1)
_FEW_ROWS, _SINGLE = Tiling(16, 16, 256, 1, 2, 5), Tiling(16, 16, 64, 1, 4, 1)
_SQUARE_SINGLE, _LARGE = Tiling(64, 64, 16, 1, 4, 3), Tiling(128, 128, 64, 1, 8, 3)
_DEPTHWISE = Tiling(16, 32, 2, 7, 4, 1)
# By the bytes of an element, the operations past which a library's speed is worth a capture for each size.
_LONG = {2: 8e9, 4: 1e9}
_HALF = (torch.bfloat16, torch.float16)
_MB = 1e6
_SAVED_BY_AN_EPILOGUE = 24  # MB on top of each limit, for the launch that it saves


def choose(
    operator: str, calls: Sequence[Tensors], options: Mapping[str, Any], units: int
) -> Callable[..., None] | None:
    """Return what launches these calls together on a device with this many multiprocessors, if that pays."""
    if operator == "square sums":
        fits = len(calls) == 1 and all(is_dense(tensor) and 0 < tensor.numel() < 2**30 for tensor in calls[0])
        return square_sums.launch if fits else None
    if operator == "row stores":
        return row_stores.launch if _are_stored_together(calls) else None
    if operator == "attention sum":
        return decode_attention.launch_sum if len(calls) == 1 and calls[0][-1].stride(3) == 1 else None
    if operator.removeprefix("extended ").removesuffix(" with heads") == "attention parts":
        tiling = _for_attention_parts(calls[0]) if len(calls) == 1 else None
        launch_parts = decode_attention.launch_parts
        return tiling and functools.partial(launch_parts, tiling, options["scale"], options.get("heads", {}))
    if operator == "product with heads":
        found = _for_vectors(calls, units)
        return found and functools.partial(vector.launch, *found, options["heads"]["left"])
    plain = operator.removeprefix("sized ").removesuffix(" with tail")
    if not all(isinstance(size, int) for size in _fixed_sizes(plain, calls[0])):
        return None
    has_tail, is_needed = operator.endswith(" with tail"), not options.get("pads", True)
    launch = _choose(plain, calls, options, units, _SAVED_BY_AN_EPILOGUE * has_tail, is_needed)
    return functools.partial(with_epilogue, launch, options["tail"]) if launch and has_tail else launch


def _fixed_sizes(operator: str, call: Tensors) -> Sequence[Any]:
    """Those that a kernel's build depends on."""
    if operator.endswith("convolution"):
        return *call[1].shape, call[0].shape[1], call[2].shape[1]
    return call[-1].shape[3:] if operator == "attention" else ()


def _choose(
    operator: str,
    calls: Sequence[Tensors],
    options: Mapping[str, Any],
    units: int,
    saved: float,
    is_needed: bool,
) -> Callable[..., None] | None:
    """``is_needed`` says that the library's call would take a capture for each size."""
    tensors = [tensor for call in calls for tensor in call]
    if any(not t.numel() or t.dtype != tensors[0].dtype or _extent(t) >= 2**30 for t in tensors):
        return None
    if _is_left_to_the_library(operator, tensors[0].dtype):
        return None
    if operator == "product" and (tiling := _for_matmuls(calls, units, saved, is_needed)):
        return functools.partial(matmul.launch, tiling)
    if len(calls) > 1:
        return None
    if operator == "convolution" and (tiling := _for_convolution(calls[0], options, units, saved, is_needed)):
        return functools.partial(convolution.launch, tiling, options["stride"], options["padding"])
    if operator == "depthwise convolution" and (tiling := _for_depthwise(calls[0], options)):
        return functools.partial(depthwise.launch, tiling, options["stride"], options["padding"])
    if operator == "grouped convolution" and (tiling := _for_groups(calls[0], options)):
        return functools.partial(grouped.launch, tiling, options["stride"], options["padding"])
    if operator == "attention" and (tiling := _for_attention(calls[0], units, is_needed)):
        return functools.partial(attention.launch, tiling, options["scale"], options["causal"])
    return None


def _is_left_to_the_library(operator: str, dtype: torch.dtype) -> bool:
    """Whether the program has chosen how such calls are done.

    Our kernels are deterministic and add up in float32, which every setting that only allows less precision permits.
    """
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    if operator.endswith("convolution"):
        return not cudnn.enabled
    if operator == "attention":
        kernels = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled, cuda.math_sdp_enabled
        return not all(is_enabled() for is_enabled in kernels)
    if dtype not in _HALF:
        return False
    name = "fp16" if dtype == torch.float16 else "bf16"
    may_split = getattr(cuda.matmul, f"allow_{name}_reduced_precision_reduction_split_k")
    return not may_split or (dtype == torch.float16 and cuda.matmul.allow_fp16_accumulation)


def _extent(tensor: torch.Tensor) -> int:
    return sum(size * stride for size, stride in zip(tensor.shape, tensor.stride()))


def _tiles(tiling: Tiling, m: int, widths: Sequence[int]) -> int:
    return -(-m // tiling.rows) * sum(-(-n // tiling.columns) for n in widths)


def _traffic(tiling: Tiling, m: int, widths: Sequence[int], k: int) -> int:
    """The bytes that all blocks move in half precision. Small tiles read their operands many times."""
    return 2 * _tiles(tiling, m, widths) * ((tiling.rows + tiling.columns) * k + tiling.rows * tiling.columns)


def _for_matmuls(calls: Sequence[Tensors], units: int, saved: float, is_needed: bool) -> Tiling | None:
    if len(calls) > matmul.MOST or len(set(map(_family, calls))) > 1 or not all(map(_has_rows, calls)):
        return None
    if (tiling := _for_small_matmuls(calls, units, saved)) or not is_needed or len(calls) > 1:
        return tiling
    left, _, out = calls[0][-3:]
    batches, m, n = map(int, (1, *out.shape)[-3:])
    if left.dtype not in (*_HALF, torch.float32) or 2 * batches * m * n * int(left.shape[-1]) > _LONG[left.itemsize]:
        return None
    if _tiles(_SINGLE, m, [n]) * batches <= 4 * units:
        return _SINGLE
    return _SQUARE if left.dtype in _HALF else _SQUARE_SINGLE


def _for_small_matmuls(calls: Sequence[Tensors], units: int, saved: float) -> Tiling | None:
    left, right, _ = calls[0][-3:]
    batches, m, k = map(int, (1, *left.shape)[-3:])
    if batches * len(calls) > 4096:
        return None
    widths = [int(call[-1].shape[-1]) for call in calls] * batches
    if left.shape[-2] == 1 and right.stride(-2) == 1 and left.dtype in (*_HALF, torch.float32):
        is_wasteful = -k % _ONE_ROW.depth > k // 4 and sum(widths) > 64 * units
        return None if k < 128 else _ONE_SHORT_ROW if is_wasteful else _ONE_ROW
    if left.dtype == torch.float32:
        return _SINGLE if k <= 128 and _tiles(_SINGLE, m, widths) <= 2 * units else None
    if left.dtype not in _HALF or not all(map(_is_aligned, calls)):
        return None
    if _tiles(_SPLIT, m, widths) <= units and k >= 192:
        tiling = _SPLIT
    elif _tiles(_THIN, m, widths) <= units or m <= 16:
        tiling = _THIN
    else:
        tiling = _DEEP
    if _traffic(tiling, m, widths, k) <= (20 + saved if len(calls) == 1 else 36) * _MB:
        return tiling
    return _FEW_ROWS if m <= _FEW_ROWS.rows and right.stride(-2) == 1 and k >= 4 * _FEW_ROWS.depth else None


def _for_vectors(calls: Sequence[Tensors], units: int) -> tuple[Tiling, int] | None:
    """For calls that ``_for_matmuls`` has taken. Also says how many blocks."""
    left, right, _ = calls[0][-3:]
    if len(calls) > vector.MOST or left.numel() != (k := left.shape[-1]) or right.stride(-2) != 1 or k > 8192:
        return None
    depth = max(1 << (k - 1).bit_length(), 128)
    warps = min(max(depth // 256, 4), _VECTOR["warps"])
    return Tiling(1, max(_VECTOR["each"] * 32 * warps // depth, 1), depth, 1, warps, 1), _VECTOR["threads"] // (
        32 * warps
    ) * units


_VECTOR = {"warps": 16, "each": 32, "threads": 1024}


def _are_stored_together(calls: Sequence[Tensors]) -> bool:
    _, row, cache = calls[0]
    layouts = {(steps(row), cache.shape, steps(cache), cache.dtype) for _, row, cache in calls}
    fits = row.stride(3) == cache.stride(3) == 1 and _extent(cache) < 2**30 and row[0].numel() <= 1 << 14
    return fits and len(layouts) == 1 and len(calls) <= row_stores.MOST


def _family(call: Tensors) -> object:
    """What the matmuls of one launch share."""
    left, right, out = call[-3:]
    return len(call), left.shape, steps(left), right.stride(), out.stride()[:-2]


def _has_rows(call: Tensors) -> bool:
    """Whether the left factor and the output lie row by row, and the bias is one row."""
    *bias, left, _, out = call
    for each in bias:
        if not each.dim() or each.shape[-1] != out.shape[-1] or (each.dim() > 1 and _has_columns(each)):
            return False
    return all(tensor.stride(-1) == 1 or tensor.shape[-1] == 1 for tensor in (*bias, left, out))


def _has_columns(bias: torch.Tensor) -> bool:
    return bias.shape[0] != 1 and bias.stride(0) != 0


def _is_aligned(call: Tensors) -> bool:
    """Triton loads whole vectors only where sizes and strides are multiples of 16."""
    left, right, _ = call[-3:]
    steps = [stride for t in (left, right) for size, stride in zip(t.shape, t.stride()) if size > 1 and stride != 1]
    run = right.shape[-2] if right.stride(-2) == 1 else right.shape[-1]
    offsets = (2 * tensor.storage_offset() for tensor in (left, right))
    return 1 in right.stride()[-2:] and not any(count % 16 for count in (*steps, *offsets, left.shape[-1], run))


def _for_convolution(
    call: Tensors, options: Mapping[str, Any], units: int, saved: float, is_needed: bool
) -> Tiling | None:
    image, weight, out = call
    if image.dtype not in _HALF or not _is_planar(image, options):
        return None
    if not all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in call):
        return None
    n = weight.shape[0]
    widths, m, k = [n], int(out.numel()) // n, weight.numel() // n
    if _tiles(_SPLIT, m, widths) <= units and k >= 384:
        tiling = _SPLIT
    elif _tiles(_THIN, m, widths) <= 1.5 * units:
        tiling = _THIN
    else:
        tiling = _TALL if _tiles(_TALL, m, widths) <= 1.5 * units else _SQUARE
    if is_needed:
        tiling = _LARGE if n >= _LARGE.columns and _tiles(_LARGE, m, widths) >= units else tiling
        return tiling if 2 * m * n * k <= _LONG[2] else None
    if image.shape[1] % 8 or n % 8:  # cuDNN first pads these, in further kernels
        limit = 64
    else:
        limit = 6 if k == image.shape[1] and tuple(options["stride"]) == (1, 1) else 22
    return tiling if _traffic(tiling, m, widths, k) <= (limit + saved) * _MB else None


def _for_depthwise(call: Tensors, options: Mapping[str, Any]) -> Tiling | None:
    image, weight, out = call
    if image.dtype not in (*_HALF, torch.float32) or not _is_planar(image, options) or weight.shape[3] > 15:
        return None
    if not all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in (image, out)):
        return None
    return _DEPTHWISE if 2 * int(out.numel()) * weight.shape[2] * weight.shape[3] <= _LONG[4] else None


def _for_groups(call: Tensors, options: Mapping[str, Any]) -> Tiling | None:
    image, weight, out = call
    if image.dtype not in _HALF or not _is_planar(image, options):
        return None
    if not all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in call):
        return None
    taken, made = weight.shape[1], weight.shape[0] * weight.shape[1] // image.shape[1]
    depth, columns = (max(16, 1 << (count - 1).bit_length()) for count in (taken, made))
    if max(depth, columns) > 64 or 2 * int(out.numel()) * weight.numel() // weight.shape[0] > _LONG[4]:
        return None
    return Tiling(64, columns, depth, 1, 4, 4)


def _is_planar(image: torch.Tensor, options: Mapping[str, Any]) -> bool:
    return image.dim() == 4 and len(options["stride"]) == len(options["padding"]) == 2


def _has_heads(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, widest: int = 128) -> bool:
    """Whether their heads are of a width, a grouping and a layout that our attention kernels read."""
    if key.shape != value.shape or key.shape[0] != query.shape[0] or query.shape[1] % key.shape[1]:
        return False
    width = int(query.shape[3])
    return not width % 16 and width <= widest and all(tensor.stride(3) == 1 for tensor in (query, key, value))


def _for_attention_parts(call: Tensors) -> Tiling | None:
    given, new = (call[:-4], call[-3:-1]) if len(call) > 5 else (call[:-1], ())
    query, key, value = given[-3:]
    if query.dtype not in (*_HALF, torch.float32) or _is_left_to_the_library("attention", query.dtype):
        return None
    if any(tensor.dtype != query.dtype for tensor in (*given, *new)) or any(
        _extent(tensor) >= 2**30 for tensor in call
    ):
        return None
    if not _has_heads(query, key, value, 512 // query.itemsize) or query.shape[1] > 16 * key.shape[1]:
        return None
    depth = 1 << (query.shape[3] - 1).bit_length()
    return Tiling(16, min(64, 8192 // depth), depth, 1, 4, 2) if all(row.stride(3) == 1 for row in new) else None


def _for_attention(call: Tensors, units: int, is_needed: bool) -> Tiling | None:
    query, key, value, out = call[-4:]
    (batch, heads, m, width), n = map(int, query.shape), int(key.shape[2])
    if not _has_heads(query, key, value) or out.stride(3) != 1:
        return None
    depth, keys = 1 << (width - 1).bit_length(), max(16, 1 << (n - 1).bit_length())
    if is_needed:
        keys = max(keys, 64)  # fewer builds, and the typical call is not the longest
        if query.dtype not in (*_HALF, torch.float32) or 4 * batch * heads * m * n * width > _LONG[query.itemsize]:
            return None
    if query.dtype == torch.float32 and query.shape[2] == 1:
        tiling, blocks, turns = Tiling(1, min(keys, 16384 // depth), depth, 1, 16, 2), units, 4
    elif query.dtype not in _HALF:
        return Tiling(16, 32, depth, 1, 4, 2) if is_needed else None
    elif batch * heads * -(-m // 16) <= units:
        tiling, blocks, turns = Tiling(16, min(keys, 8192 // depth), depth, 1, 4, 2), units, 2
    else:
        tiling, blocks, turns = Tiling(64, min(keys, 4096 // depth), depth, 1, 4, 2), 3 * units, 1
    is_small = batch * heads * -(-m // tiling.rows) <= blocks and n <= turns * tiling.columns
    return tiling if is_small or is_needed else None
