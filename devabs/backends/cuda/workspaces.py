"""Drops the cuBLAS workspaces that torch keeps for our streams, and for no others.

Python can only clear them all, which frees memory under any graph that the user captured with one.
"""

import ctypes
import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from devabs.building import in_background, shared_library

_TORCH = Path(torch.__file__).parent
_FOR_STREAM = "_ZN2at4cuda30clearCublasWorkspacesForStreamEP" + (
    "12ihipStream_t" if torch.version.hip else "11CUstream_st"
)
_TABLES = ("_ZN2at4cuda33cublas_handle_stream_to_workspaceEv", "_ZN2at4cuda35cublaslt_handle_stream_to_workspaceEv")


@functools.cache
def torch_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(_TORCH / "lib" / f"libtorch_{'hip' if torch.version.hip else 'cuda'}.so"))


def start_building() -> None:
    in_background(_forget_one)


def forget(streams: Sequence[torch.cuda.Stream]) -> None:
    in_background(_forget_one).join()
    for stream in streams:
        _forget_one()(ctypes.c_void_p(stream.cuda_stream))


@functools.cache
def _forget_one() -> Callable[[ctypes.c_void_p], object]:
    try:
        return getattr(torch_library(), _FOR_STREAM, None) or _through_tables(torch_library())
    except (OSError, AttributeError) as error:
        warnings.warn(
            f"devabs cannot drop cuBLAS workspaces stream by stream ({error}), so each capture drops them all, as "
            "mode='reduce-overhead' does. That can break CUDA graphs that you captured yourself. "
            "Install g++, or upgrade to torch 2.13.",
            stacklevel=1,
        )
        return lambda stream: torch._C._cuda_clearCublasWorkspaces()


def _through_tables(library: ctypes.CDLL) -> Callable[[ctypes.c_void_p], None]:
    """torch 2.11 exports the tables but no function for one stream."""
    tables = []
    for symbol in _TABLES:
        getter = getattr(library, symbol)
        getter.restype = ctypes.c_void_p
        tables.append(ctypes.c_void_p(getter()))
    erase = ctypes.CDLL(str(_built(Path(__file__).with_suffix(".cpp")))).devabs_forget_stream

    def forget_one(stream: ctypes.c_void_p) -> None:
        for table in tables:
            erase(table, stream)

    return forget_one


def _built(source: Path) -> Path:
    header = (_TORCH / "include/ATen/cuda/CUDAContextLight.h").read_text()
    if "std::map<std::tuple<void*, void*>, at::DataPtr> map;\n  std::shared_mutex mutex;" not in header:
        raise OSError(f"torch {torch.__version__} lays its tables out in an unknown way")
    return shared_library(source, ["-O1", f"-I{_TORCH / 'include'}"], torch.__version__)
