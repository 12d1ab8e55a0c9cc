"""NumPy's rules for `matmul`, reduced to 2-D calls of a back end."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import backends
from .._common import BFLOAT16, FLOAT32, FLOAT64, Array, DType, Shape
from .._parts import Parts
from .._parts.packing import pack
from .._parts.spans import PANEL_VALUES, panels
from ..backends.protocol import Backend, Shortcuts, Shuffled
from .dequantize import decode
from .inputs import check_out, check_same_device, output_dtype, real_array

MOST_SHORTCUTS = 32  # kept with each weight matrix


class Oriented(NamedTuple):
    """Preshuffled `[N, K]` weights, or their transpose."""

    weights: Shuffled
    transposed: bool

    @property
    def shape(self) -> Shape:
        return self.weights.shape[::-1] if self.transposed else self.weights.shape

    @property
    def dtype(self) -> DType:
        return self.weights.dtype

    @property
    def shortcuts(self) -> dict[Any, Any] | None:
        return self.weights.shortcuts if self.transposed else None

    def unshuffled(self) -> Parts:
        parts = self.weights.backend.unshuffle(self.weights)
        return parts.swapped if self.transposed else parts


Operand: TypeAlias = Array | Parts | Oriented


class Quantized:
    """The base of the classes that `matmul` takes without decoding them."""

    __slots__ = ("_operand",)
    _operand: Any
    __array_priority__ = 1000.0  # above CuPy's, so that its operators defer to ours

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and method == "__call__" and not options:  # `ndarray @ q`
            return matmul(*inputs)
        from .._array.dispatch import array_ufunc

        return array_ufunc(ufunc, method, inputs, options)


def matmul(a: Any, b: Any, *, dtype: Any = None, out: Array | None = None) -> Any:
    """The matrix product of `a` and `b`, either or both quantized. Also ``a @ b``.

    The result is the product of the operands dequantized to float32, under NumPy's rules for
    vectors, batches and broadcasting. Sums are float32 or exact, or float64 if an operand or the
    result is. No operand is quantized unasked, or decoded whole.

    Parameters
    ----------
    a, b
        A `QuantizedArray`, a `PreshuffledMatrix` or a dense array each, on one device.
    dtype
        float16, bfloat16, float32 or float64. By default `out`'s, or else the promotion of the
        operands' dtypes, where float16 with bfloat16 gives float32.
    out
        An array of the result's shape to write into and return.

    Examples
    --------
    >>> import qarray as qa
    >>> w = qa.quantize([[1.0, -8.0], [2.0, 4.0]], "q4_0")
    >>> qa.matmul(np.ones(2, np.float32), w.T)
    array([-7.,  6.], dtype=float32)
    """
    kind: Any = None
    if dtype is None and out is None and isinstance(b, Quantized):
        left, right = a._operand if isinstance(a, Quantized) else a, b._operand
        if type(left) is np.ndarray:
            kind = (backends.host(), left.shape, left.strides, left.dtype)
        elif type(left) is Parts and type(left.words) is np.ndarray:
            kind = (
                backends.host(),
                left.shape,
                left.axis,
                left.block_shape,
                left.dtype,
                left.scheme,
            )
        known = right.shortcuts
        if known and (shortcut := known.get(kind)):
            return shortcut(left)

    left = a._operand if isinstance(a, Quantized) else real_array(a, "a")
    right = b._operand if isinstance(b, Quantized) else real_array(b, "b")
    backend, other = _backend_of(left), _backend_of(right)
    if backend is not other:
        check_same_device(backend, other, "a and b")
    shape, promoted = _result_of(left.shape, right.shape, left.dtype, right.dtype)

    if out is None:
        result = target = backend.empty(shape, promoted if dtype is None else output_dtype(dtype))
    else:
        result = target = check_out(out, shape, dtype, backend)
        dense = [x for x in (left, right) if not isinstance(x, Parts | Oriented)]
        if any(backend.xp.may_share_memory(target, x) for x in dense):
            result = backend.empty(shape, target.dtype)

    if 0 in left.shape or 0 in right.shape:
        with backend.active():
            result.fill(0)
    else:
        _multiply(backend, left, right, result, promoted is FLOAT64 or result.dtype == FLOAT64)
        if kind and promoted is not FLOAT64:
            _remember(backend, kind, left, right, promoted)
    if out is None:
        return result if shape else result[()]
    if result is not target:
        with backend.active():
            target[...] = result
    return out


def _remember(backend: Backend, kind: Any, left: Any, right: Any, dtype: DType) -> None:
    """Keep a shortcut with `right` for left operands of this kind, if the back end has one."""
    if not isinstance(backend, Shortcuts) or len(left.shape) != 2 or len(right.shape) != 2:
        return
    owner = right
    weights: Any = _swapped(right)
    if isinstance(right, Oriented):
        if not right.transposed:
            return
        owner = weights = right.weights
    elif _rank_as_weights(left) > _rank_as_weights(weights):
        return
    if shortcut := backend.multiplier_for(left, weights, dtype):
        if owner.shortcuts is None or len(owner.shortcuts) >= MOST_SHORTCUTS:
            owner.shortcuts = {}
        owner.shortcuts[kind] = shortcut


def _backend_of(operand: Operand) -> Backend:
    if isinstance(operand, Oriented):
        return operand.weights.backend
    return backends.for_array(operand.words if isinstance(operand, Parts) else operand)


@lru_cache(maxsize=1024)
def _result_of(left: Shape, right: Shape, left_type: DType, right_type: DType) -> tuple[Shape, Any]:
    shapes = f"a has shape {left} and b has shape {right}"
    if not left or not right:
        raise ValueError(f"matmul needs operands of rank 1 or more, but {shapes}; use * to scale")
    if left[-1] != (depth := right[-2:][0]):
        advice = "; did you mean b.T?" if len(right) > 1 and left[-1] == right[-1] else ""
        raise ValueError(f"matmul's inner sizes differ, {left[-1]} and {depth}: {shapes}{advice}")
    try:
        batch = np.broadcast_shapes(left[:-2], right[:-2])
    except ValueError:
        raise ValueError(f"matmul's batch dimensions do not broadcast: {shapes}") from None
    return (*batch, *left[-2:-1], *right[1:][-1:]), _promote(left_type, right_type)


def _promote(left: DType, right: DType) -> DType:
    try:
        promoted = np.promote_types(left, right)
    except TypeError:  # ml_dtypes' types have no common type with some of NumPy's
        wide = not (np.can_cast(left, FLOAT32) and np.can_cast(right, FLOAT32))
        return FLOAT64 if wide else FLOAT32
    if promoted.kind == "f" and promoted.itemsize > 1:
        return FLOAT64 if promoted.itemsize >= 8 else promoted.newbyteorder("=")
    return BFLOAT16 if promoted == BFLOAT16 else FLOAT32 if promoted.itemsize < 4 else FLOAT64


def _multiply(backend: Backend, left: Any, right: Any, out: Array, wide: bool) -> None:
    if len(right.shape) == 1:
        right, out = _with_axis(right, 1), out[..., None]
    if len(left.shape) == 1:
        left, out = _with_axis(left, 0), out[..., None, :]
    if len(left.shape) > 2 and len(right.shape) == 2 and out.flags.c_contiguous:
        left = _stacked(backend, left)
        out = out.reshape(*left.shape[:-1], -1)
    if out.ndim == 2:
        _multiply_matrices(backend, left, _swapped(right), out, wide)
        return
    for index in np.ndindex(out.shape[:-2]):
        a, b = _matrix_at(backend, left, index), _matrix_at(backend, right, index)
        _multiply_matrices(backend, a, _swapped(b), out[index], wide)


def _with_axis(vector: Array | Parts, axis: int) -> Operand:
    if isinstance(vector, Parts):
        return vector.insert_axis(axis)
    return vector[:, None] if axis else vector[None]


def _swapped(matrix: Operand) -> Operand:
    if isinstance(matrix, Parts):
        return matrix.swapped
    if isinstance(matrix, Oriented):
        return Oriented(matrix.weights, not matrix.transposed)
    return matrix.T


def _stacked(backend: Backend, batch: Array | Parts) -> Operand:
    """A batch of matrices as one tall matrix if it can be, so the weights are read only once."""
    rows, depth = math.prod(batch.shape[:-1]), batch.shape[-1]
    if not isinstance(batch, Parts):
        if not batch.flags.c_contiguous and batch.nbytes > 8 * PANEL_VALUES:
            return batch
        with backend.active():
            return batch.reshape(rows, depth)
    if batch.axis != batch.ndim - 1 or not batch.words.flags.c_contiguous:
        return batch
    if set(batch.block_shape[:-1]) == {1}:
        height = 1
    elif math.prod(batch.scale_bits.shape[:-1]) == 1:
        height = rows
    else:
        return batch
    with backend.active():
        return batch.rearranged(
            (rows, depth),
            1,
            (height, batch.block_shape[-1]),
            batch.words.reshape(rows, -1),
            lambda grid: backend.xp.ascontiguousarray(grid).reshape(-1, grid.shape[-1]),
        )


def _matrix_at(backend: Backend, batch: Array | Parts, index: Shape) -> Operand:
    lead = batch.shape[:-2]
    if not lead:
        return batch
    index = tuple(i % extent for i, extent in zip(index[-len(lead) :], lead, strict=True))
    if not isinstance(batch, Parts):
        return batch[index]
    packed_position = None
    for position in index:
        if batch.axis == 0 and packed_position is None and batch.ndim > 2:
            packed_position = position
        else:
            batch = batch.select(int(packed_position is not None), position)
    return batch if packed_position is None else _cross_section(backend, batch, packed_position)


def _cross_section(backend: Backend, stack: Parts, position: int) -> Parts:
    """One matrix of a stack that is packed along the stacking axis, repacked along its rows."""
    bits, (_, rows, length) = stack.element.bits, stack.shape
    xp, (word, shift) = backend.xp, divmod(position * bits, 32)
    with backend.active():
        fields = stack.words[word] >> shift
        if shift + bits > 32:
            fields |= stack.words[word + 1] << (32 - shift)
        words = pack(fields.astype(np.uint8), bits, xp)
        return stack.rearranged(
            (rows, length),
            1,
            stack.block_shape[1:],
            words,
            lambda grid: xp.ascontiguousarray(grid[position // stack.block_shape[0]]),
        )


def _multiply_matrices(backend: Backend, a: Any, b: Any, out: Array, wide: bool) -> None:
    """`out = a @ b.T`, with the operand that is best kept packed handed over as the weights."""
    if _rank_as_weights(a) > _rank_as_weights(b):
        a, b, out = b, a, out.T
    if isinstance(a, Oriented):
        a = a.unshuffled()
    if isinstance(b, Oriented):
        b = b.unshuffled() if b.transposed or wide else b.weights
    if not isinstance(b, Parts | Shuffled):
        with backend.active():
            xp, total = backend.xp, FLOAT64 if wide else FLOAT32
            out[...] = xp.asarray(a, total) @ xp.asarray(b, total).T
    elif wide:
        _multiply_in_float64(backend, a, b, out)
    else:
        backend.matmul(a, b, out)


def _rank_as_weights(operand: Operand) -> tuple[int, int]:
    if isinstance(operand, Parts):
        return 1, operand.shape[0]
    if isinstance(operand, Oriented):
        return 2 - operand.transposed, operand.shape[0]
    return 0, 0


def _multiply_in_float64(backend: Backend, a: Array | Parts, b: Any, out: Array) -> None:
    with backend.active():
        total = out if out.dtype == FLOAT64 else backend.empty(out.shape, FLOAT64)
        total.fill(0)
        if isinstance(a, Parts):
            for rows, depth, panel in panels(a):
                _add_product(backend, decode(backend, panel, FLOAT64), depth, b, total[rows])
        else:
            _add_product(backend, a, slice(0, a.shape[1]), b, total)
        if total is not out:
            out[...] = total


def _add_product(backend: Backend, a: Array, depth: slice, b: Parts, total: Array) -> None:
    """`total += a @ b[:, depth].T`."""
    for columns, span, panel in panels(b):
        start, stop = max(span.start, depth.start), min(span.stop, depth.stop)
        if start >= stop:
            continue
        weights = decode(backend, panel, FLOAT64)[:, start - span.start : stop - span.start]
        height = max(PANEL_VALUES // max(weights.shape), 1)
        for row in range(0, len(a), height):
            x = a[row : row + height, start - depth.start : stop - depth.start]
            total[row : row + height, columns] += x.astype(FLOAT64, copy=False) @ weights.T
