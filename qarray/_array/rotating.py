"""`hadamard`."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from .. import backends
from .._common import FLOAT32, FLOAT64, KERNEL_DTYPES, Array, Floats, as_integer
from .._float_mode import keeps_subnormals
from .._ops.inputs import host_array, is_torch_tensor, real_array
from .._ops.supplied import refuse
from .._scheme.blocks import check_axis
from .._scheme.noise import NOISE_BITS, keys_of, uniform
from ..backends.reference.hadamard import hadamard as in_array_operations
from .torch_tensors import Tensor, as_tensor, linear_map

LARGEST_BLOCK = 8192


@overload
def hadamard(
    x: Tensor, block: int, *, axis: int = ..., seed: int | None = ..., signs: Any = ...,
    inverse: bool = ...,
) -> Tensor: ...  # fmt: skip
@overload
def hadamard(
    x: ArrayLike, block: int, *, axis: int = ..., seed: int | None = ..., signs: Any = ...,
    inverse: bool = ...,
) -> Floats: ...  # fmt: skip
def hadamard(
    x: Any,
    block: int,
    *,
    axis: int = -1,
    seed: int | None = None,
    signs: Any = None,
    inverse: bool = False,
) -> Any:
    """Rotate each run of `block` values along `axis` by an orthonormal Hadamard matrix.

    This spreads an outlier over its block. Rotating both operands of a product alike, along the
    axis that it sums over, leaves the product unchanged.

    Parameters
    ----------
    x
        Dense real numbers. Floats of 16 bits or more keep their dtype, and others become float32.
        Sums are in float32, or float64 for float64, and are the same on every device.
        A torch tensor gives a tensor, through which gradients pass.
    block
        A power of two, up to 8192, that divides the axis.
    seed
        If given, the values first take random signs, which are the same in every block.
    signs
        Those signs themselves, in place of `seed`: `block` numbers, each 1 or -1.
    inverse
        Undo the transform that the other arguments describe.

    Examples
    --------
    >>> hadamard([8.0, 0.0, 0.0, 0.0], 4)
    array([4., 4., 4., 4.])
    """
    rotate = partial(_rotated, block=block, axis=axis, seed=seed, signs=signs)
    forward = partial(rotate, inverse=inverse)
    if is_torch_tensor(x):  # the matrix is orthonormal, so its transpose is its inverse
        return linear_map(forward, partial(rotate, inverse=not inverse), x)
    return forward(x)


def _signs(block: int, seed: int | None, given: Any) -> Array:
    if given is None:
        if seed is None:
            return np.ones(block)
        return np.where(uniform(keys_of(seed), block) >> NOISE_BITS - 1, 1.0, -1.0)
    if seed is not None:
        raise ValueError(f"seed={seed!r} would draw signs, but signs was given; drop one")
    signs = host_array(given, "signs").astype(FLOAT64)
    if signs.shape != (block,):
        raise ValueError(f"signs has shape {signs.shape}, but block={block} needs ({block},)")
    refuse(np.abs(signs) != 1, signs, "signs", "expected 1 or -1")
    return signs


@keeps_subnormals
def _rotated(x: Any, block: int, axis: int, seed: int | None, signs: Any, inverse: bool) -> Any:
    if getattr(x, "is_cuda", False):
        with backends.torch_bridge().on_stream_of(x, hands_back=False):
            return as_tensor(_rotated(real_array(x, "x"), block, axis, seed, signs, inverse), x)
    values = real_array(x, "x")
    axis, block = check_axis(axis, values.ndim), as_integer(block, "block")
    length = values.shape[axis] if values.ndim else 1
    if not 0 < block <= LARGEST_BLOCK or block & (block - 1):
        raise ValueError(f"block is {block}, but must be a power of two from 1 to {LARGEST_BLOCK}")
    if length % block:
        raise ValueError(
            f"block is {block}, which does not divide the {length} values along axis {axis} of "
            f"shape {values.shape}; use block={length & -length}, or pad both operands with zeros"
        )
    result = transformed(values, axis, *factors_of(_signs(block, seed, signs), inverse))
    return as_tensor(result, x) if is_torch_tensor(x) else result


def factors_of(signs: Array, inverse: bool) -> tuple[Array, Array]:
    """What multiplies a block before its sums, and after them."""
    # Shrinking first keeps every sum within the range of the result.
    shrink = np.full(len(signs), len(signs) ** -0.5)
    return (shrink, signs) if inverse else (shrink * signs, np.ones(len(signs)))


def transformed(x: Array, axis: int, before: Array, after: Array) -> Array:
    """The result lies in memory as `x` does, so a transposed array is not copied."""
    backend, dtype = backends.for_array(x), x.dtype.newbyteorder("=")
    wide = dtype.kind == "f" and dtype.itemsize > 4
    dtype = FLOAT64 if wide else dtype if dtype in KERNEL_DTYPES else FLOAT32
    order = sorted(range(x.ndim), key=lambda i: -abs(x.strides[i]))
    with backend.active():
        x = x.transpose(order).astype(dtype, order="C", copy=False)
        out = backend.empty(x.shape, dtype)
        if x.size:
            shape = -1, len(before), prod(x.shape[order.index(axis) + 1 :]) if order else 1
            factors = (
                backend.from_host(f.astype(FLOAT64 if wide else FLOAT32)) for f in (before, after)
            )
            transform: Any = in_array_operations if wide else backend.hadamard
            transform(x.reshape(shape), *factors, out.reshape(shape))
    return out.transpose([order.index(i) for i in range(x.ndim)])
