"""NumPy's protocols, so that `ndarray @ q` reaches the kernels and nothing decodes silently."""

from __future__ import annotations

from typing import Any

import numpy as np

from ._matmul import matmul


def _unsupported(name: str) -> TypeError:
    return TypeError(f"numpy.{name} does not take quantized arrays; call dequantize() first")


def array_ufunc(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    if ufunc is np.matmul and method == "__call__" and options.keys() <= {"dtype", "out"}:
        return matmul(*inputs, dtype=options.get("dtype"), out=options.get("out", [None])[0])
    raise _unsupported(ufunc.__name__)


def array_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function is np.transpose:
        return args[0].transpose(kwargs.get("axes", args[1] if args[1:] else None))
    raise _unsupported(function.__name__)
