"""Finding CuPy and its GPUs, or saying what is missing."""

from __future__ import annotations

import sys
from typing import Any

from .backend import CudaBackend
from .gpu import Gpu

INSTALL = (
    'in a checkout of qarray, run pip install ".[cuda13]", '
    'or ".[cuda12]" if nvidia-smi shows CUDA 12'
)
NO_ROCM = (
    "device 'cuda' needs an NVIDIA GPU, but this {} is built for AMD's ROCm, for which qarray "
    "has no kernels; keep the arrays on device 'cpu'"
)

_backends: dict[int, CudaBackend] = {}


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        if getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None):
            raise ImportError(NO_ROCM.format("torch")) from error
        raise ImportError(f"device 'cuda' needs CuPy: {INSTALL}") from error
    return cupy


def count() -> int:
    """How many GPUs there are. Raises ImportError or RuntimeError if none can be used."""
    runtime = import_cupy().cuda.runtime
    if runtime.is_hip:
        raise RuntimeError(NO_ROCM.format("CuPy"))
    try:
        return runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"device 'cuda' needs an NVIDIA GPU and its driver, but CuPy reports {error}; "
            f"install the driver, and the CuPy that suits it: {INSTALL}"
        ) from None


def backend(index: int | None) -> CudaBackend:
    """The back end of a GPU, by default CuPy's current one."""
    if index in _backends:
        return _backends[index]
    available, cupy = count(), import_cupy()
    if index is None:
        return backend(cupy.cuda.runtime.getDevice())
    if index >= available:
        raise ValueError(
            f"device is 'cuda:{index}', but there is no such GPU; use 0 to {available - 1}"
        )
    return _backends.setdefault(index, CudaBackend(Gpu(cupy, index)))
