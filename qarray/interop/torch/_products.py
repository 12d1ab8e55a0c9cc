"""What quantized layers compute, on real tensors and with no gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..._array import matmul, quantize
from ..._array.torch_tensors import as_tensor
from ..._common import FLOAT32, Array
from ..._float_mode import keeps_subnormals
from ..._ops.plans import planned
from ..._parts import Parts
from ..._scheme import Scheme
from ...backends.protocol import MatmulProblem, described
from ._weights import NUMPY_DTYPES, Weights

_MOST_REMEMBERED = 1 << 16  # bytes of activations
_last_quantized: tuple[Any, Any] = None, None


def product(
    x: torch.Tensor,
    weights: Weights,
    activations: Scheme | None,
    indices: torch.Tensor | None = None,
    backward: bool = False,
) -> torch.Tensor:
    """``x @ weights.T``, or ``x @ weights`` if `backward`, in `x`'s dtype.

    For a stack, `x` is a matrix whose row i meets the matrix at ``indices[i]``.
    """
    plain = weights.on_host and indices is None and not backward
    if plain and x.dtype is torch.float32 and x.numel():
        return torch.from_numpy(host_product(x.numpy(force=True), weights, activations))
    right = weights.transposed.mT if backward else weights.transposed
    x = x.detach()
    rows: Any = x.reshape(-1, x.shape[-1]) if indices is None else x[:, None]
    if activations is not None:  # checking would wait for a GPU
        rows = quantize(rows, activations, check_finite=weights.on_host)
    y = matmul(rows, right, dtype=NUMPY_DTYPES[x.dtype], indices=indices)
    return as_tensor(y, x).reshape(*x.shape[:-1], right.shape[-1])


@keeps_subnormals
def host_product(x: Array, weights: Weights, activations: Scheme | None) -> Array:
    """The same for a matrix of weights and float32 values, of which there are some.

    This runs hundreds of times a token, each time with the interpreter flushed from the caches. So
    the weights keep their last plan, which saves `matmul` describing both operands to find it.
    """
    rows = x.reshape(-1, x.shape[-1])
    key = rows.shape, rows.strides, id(activations)
    if activations is not None:
        rows = _quantized(rows, activations)
    if (plan := weights.plans.get(key)) is None:
        plan = _plan(rows, weights, activations)
        weights.plans = {key: plan}
    y = plan[0]()
    plan[1](rows, weights.shuffled, y)
    return y.reshape((*x.shape[:-1], -1))


def _plan(
    rows: Array | Parts, weights: Weights, activations: Any
) -> tuple[Callable[..., Any], ...]:
    """An allocator and a product. It keeps `activations` alive, so that their id stays theirs."""
    backend = weights.shuffled.backend
    problem = MatmulProblem((), described(rows), described(weights.shuffled), FLOAT32)
    multiply = planned(("layer", backend, problem), backend.plan_matmul, problem)
    return backend.allocator((rows.shape[0], weights.shape[0]), FLOAT32), multiply, activations


def _quantized(rows: Array, scheme: Scheme) -> Parts:
    """Neighbouring layers, such as a query, a key and a value, often get the same few rows."""
    global _last_quantized
    if rows.nbytes > _MOST_REMEMBERED:
        return quantize(rows, scheme)._operand
    key, (last, parts) = (scheme, rows.shape, rows.tobytes()), _last_quantized
    if key != last:
        parts = quantize(rows, scheme)._operand
        _last_quantized = key, parts
    return parts


def lookup(indices: torch.Tensor, weights: Weights, dtype: torch.dtype) -> torch.Tensor:
    """The rows of a matrix at `indices`, decoded."""
    (count, width), flat = weights.shape, indices.numpy(force=True).ravel().astype(np.int64)
    if not flat.size:
        return indices.new_empty((*indices.shape, width), dtype=dtype)
    if flat.view(np.uint64).max() >= count:
        raise IndexError(
            f"input holds {flat[(flat < 0) | (flat >= count)][0]}, but the embedding has {count} "
            f"rows; pass indices from 0 to {count - 1}"
        )
    rows = weights.rows(flat).dequantize(dtype=NUMPY_DTYPES[dtype])
    return as_tensor(rows, indices).contiguous().reshape(*indices.shape, width)
