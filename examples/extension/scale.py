"""Builds and loads the example operators: ``python scale.py scale.so``, then ``scale.load("scale.so")``."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import devabs

HERE = Path(__file__).parent


def build(target: str | Path) -> None:
    """With nvcc, the CUDA kernel is built too. Nothing of devabs is linked."""
    home = Path(torch.__file__).parent
    if shutil.which("nvcc"):
        compiler = ["nvcc", "-Xcompiler=-fPIC", "-DWITH_CUDA", str(HERE / "scale_cuda.cu")]
    else:
        compiler = [os.environ.get("CXX", "g++"), "-fPIC"]
    flags = ["-std=c++20", "-shared", "-O2", "-DTORCH_TARGET_VERSION=0x020b000000000000"]
    paths = [f"-I{devabs.get_include()}", f"-I{home / 'include'}", f"-L{home / 'lib'}"]
    subprocess.run([*compiler, *flags, *paths, str(HERE / "scale.cpp"), "-ltorch_cpu", "-o", str(target)], check=True)


def load(library: str | Path) -> None:
    torch.ops.load_library(str(library))
    torch.library.register_fake("devabs_example::scale")(lambda x, factor, device=None: x.new_empty(x.shape))
    torch.library.register_fake("devabs_example::stream_id")(lambda x: torch.empty((), dtype=torch.int64))
    devabs.declare_op("devabs_example::scale", overlap=True)


if __name__ == "__main__":
    build(sys.argv[1])
