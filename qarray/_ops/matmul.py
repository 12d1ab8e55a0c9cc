"""NumPy's rules for `matmul`, reduced to one problem for a back end."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from operator import attrgetter, ge, itemgetter, methodcaller, or_
from typing import Any, NamedTuple

import numpy as np

from .. import backends
from .._common import BFLOAT16, FLOAT32, FLOAT64, Array, DType, Shape
from .._parts import Parts
from .._parts.spans import WINDOW_VALUES
from ..backends.batches import each_matrix
from ..backends.protocol import (
    Backend,
    Matmul,
    MatmulProblem,
    Shuffled,
    described,
    length_class,
)
from .deep_matmul import multiply_in_pieces, piece_depth
from .indexing import in_bounds, index_array
from .inputs import check_out, check_same_device, output_dtype
from .operand import Oriented, backend_of
from .plans import known, planned
from .wide_matmul import plan_by_decoding

View = Callable[[Any], Any]


def matmul(left: Any, right: Any, dtype: Any, out: Array | None, indices: Any) -> Any:
    """`left @ right[indices]`, or with no indices. Each is `Parts`, `Oriented` or dense."""
    if indices is not None:
        indices = _checked_indices(backend_of(right), indices, right.shape)
    if out is not None:
        return _multiply_into(left, right, dtype, out, indices)
    return _multiply(left, right, dtype if dtype is None else output_dtype(dtype), indices)


def _multiply(left: Any, right: Any, dtype: DType | None, indices: Array | None) -> Any:
    chosen = None if indices is None else indices.shape
    key = ("matmul", _key(left), _key(right), dtype, chosen, True)
    return planned(key, _plan, left, right, dtype, chosen, True)(left, right, indices)


def repeat_on_gpu(left: Array, right: Any) -> Any:
    """The plan of a CuPy array's `left @ right`, if such operands have been checked before."""
    dense = backends.for_array(left), left.shape, left.strides, left.dtype
    return known(("matmul", dense, _key(right), None, None, True))


def _multiply_into(left: Any, right: Any, dtype: Any, out: Array, indices: Array | None) -> Array:
    backend, chosen = _backend_for(left, right), None if indices is None else indices.shape
    target = check_out(out, _result_shape(left.shape, right.shape, chosen), dtype, backend)
    dense = [x for x in (left, right) if not isinstance(x, Parts | Oriented)]
    overlaps = any(backend.xp.may_share_memory(target, x) for x in dense)
    options = target.dtype, chosen, overlaps or target.flags.c_contiguous
    call = planned(("matmul", _key(left), _key(right), *options), _plan, left, right, *options)
    if overlaps:
        with backend.active():
            target[...] = call(left, right, indices)
    else:
        call(left, right, indices, target)
    return out


def _key(operand: Any) -> tuple[Any, ...]:
    kind = type(operand)
    if kind is Parts:
        return backends.for_array(operand.words), operand.layout, operand.words.strides
    if kind is Oriented:
        return operand.weights.kind, operand.transposed
    return backends.for_array(operand), operand.shape, operand.strides, operand.dtype


def _backend_for(left: Any, right: Any) -> Backend:
    backend, other = backend_of(left), backend_of(right)
    check_same_device(backend, other, "a and b")
    return other if type(right) is Oriented else backend  # only its maker can read it


def _checked_indices(backend: Backend, indices: Any, stack: Shape) -> Array:
    """The flat position of each matrix of `b[indices]`, on the device. A GPU is not waited for."""
    if len(stack) < 3:
        raise ValueError(f"indices choose among a stack of matrices, but b has shape {stack}")
    on_device = backends.is_device_array(indices)
    indices = indices if on_device else index_array(indices)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, not {indices.dtype}; use np.nonzero on a mask")
    if on_device:
        check_same_device(backend, backend_of(indices), "b and indices")
        if indices.size and not stack[0]:
            raise IndexError(f"every index is out of bounds, since b has shape {stack}")
    else:
        indices = backend.from_host(np.asarray(in_bounds(indices, 0, stack[0])))
    with backend.active():
        if indices.dtype == np.uint64:  # one out of range must not wrap into it, here or below
            indices = backend.xp.minimum(indices, stack[0])
        if indices.dtype != np.int64:
            indices = indices.astype(np.int64)
        if on_device and len(stack) > 3:
            indices = indices.clip(-stack[0] - 1, stack[0])
        for extent in stack[1:-2]:
            indices = indices[..., None] * extent + backend.xp.arange(extent)
    return indices


def _result_shape(left: Shape, right: Shape, chosen: Shape | None) -> Shape:
    name = "b"
    if chosen is not None:
        name, right = "b[indices]", (*chosen, *right[-2:])

    def shapes() -> str:
        return f"a has shape {left} and {name} has shape {right}"

    if not left or not right:
        raise ValueError(f"matmul needs operands of rank 1 or more, but {shapes()}; use * to scale")
    if left[-1] != (depth := right[-2:][0]):
        turned = "b.mT" if len(right) > 2 or chosen is not None else "b.T"
        advice = f"; did you mean {turned}?" if len(right) > 1 and left[-1] == right[-1] else ""
        raise ValueError(f"matmul's inner sizes differ, {left[-1]} and {depth}: {shapes()}{advice}")
    if (batch := _broadcast(left[:-2], right[:-2])) is None:
        raise ValueError(f"matmul's batch dimensions do not broadcast: {shapes()}")
    return (*batch, *left[-2:-1], *right[1:][-1:])


@lru_cache(maxsize=256)
def _broadcast(left: Shape, right: Shape) -> Shape | None:
    try:
        return np.broadcast_shapes(left, right)
    except ValueError:
        return None


@lru_cache(maxsize=256)
def promote(left: DType, right: DType) -> DType:
    try:
        promoted = np.promote_types(left, right)
    except TypeError:  # ml_dtypes' types have no common type with some of NumPy's
        wide = not (np.can_cast(left, FLOAT32) and np.can_cast(right, FLOAT32))
        return FLOAT64 if wide else FLOAT32
    if promoted.kind == "f" and promoted.itemsize > 1:
        return FLOAT64 if promoted.itemsize >= 8 else promoted.newbyteorder("=")
    return BFLOAT16 if promoted == BFLOAT16 else FLOAT32 if promoted.itemsize < 4 else FLOAT64


class _Viewed:
    """An array, and the views that have been applied to it."""

    def __init__(self, value: Any) -> None:
        self.value, self.views = value, list[View]()

    def apply(self, view: View) -> None:
        self.value = view(self.value)
        self.views.append(view)


def _chained(views: list[View]) -> View | None:
    if len(views) < 2:
        return views[0] if views else None
    return partial(reduce, lambda value, view: view(value), views)


def _call(
    allocate: Callable[[], Array], views: list[list[View]], exchanged: bool, multiply: Matmul
) -> Callable[..., Any]:
    """A checked product. `views` turn its operands and result into those of `out = a @ b.mT`."""
    of_left, of_right, of_result = map(_chained, views)

    def call(left: Any, right: Any, indices: Array | None, result: Array | None = None) -> Any:
        result = allocate() if result is None else result
        a, b = of_left(left) if of_left else left, of_right(right) if of_right else right
        out = of_result(result) if of_result else result
        if indices is not None:
            multiply(a, b, out, indices)
        elif exchanged:
            multiply(b, a, out)
        else:
            multiply(a, b, out)
        return result if result.ndim else result[()]

    return call


def _plan(
    left: Any, right: Any, dtype: Any, chosen: Shape | None, flat: bool
) -> Callable[..., Any]:
    """`chosen` is the shape of any indices, and `flat` says whether the result is C-contiguous."""
    backend = _backend_for(left, right)
    shape, promoted = (
        _result_shape(left.shape, right.shape, chosen),
        promote(left.dtype, right.dtype),
    )
    dtype = promoted if dtype is None else dtype
    allocate = backend.allocator(shape, dtype)
    if 0 in (*left.shape, *right.shape, *shape):
        return _call(allocate, [[], [], []], False, partial(_fill_with_zeros, backend))

    wide = FLOAT64 in (promoted, dtype)
    if step := piece_depth(left, right):
        deep = partial(multiply_in_pieces, backend, _multiply, step, FLOAT64 if wide else FLOAT32)
        return _call(allocate, [[], [], []], False, lambda a, b, out, i=None: deep(a, b, i, out))
    family = _family(left, right) if chosen is None else None
    product = backend, left, right, dtype, chosen, flat
    if family and (shared := planned(("any length", family, dtype), _for_any_length, *product)):
        return _call(allocate, *shared)
    views, exchanged, problem, packed = _arrange(*product)
    if packed:
        return _call(allocate, views, exchanged, backend.plan_matmul(problem))
    by_decoding = partial(plan_by_decoding, backend, wide)
    return _call(allocate, views, exchanged, each_matrix(backend, problem, by_decoding))


def _for_any_length(backend: Backend, *product: Any) -> tuple[Any, ...]:
    """`_call`'s last arguments for a whole `_family`, or none if the back end has no such plan."""
    views, exchanged, problem, packed = _arrange(backend, *product)
    multiply = backend.plan_for_any_length(problem) if packed and not exchanged else None
    return (views, exchanged, multiply) if multiply else ()


def _family(left: Any, right: Any) -> Any:
    """The key of a product with a stack of plain weights, but for how many lines they have."""
    if type(right) is not Parts or len(shape := right.layout.shape) < 3:
        return None
    scheme, _, axis, *rest = right.layout
    stack = backends.for_array(right.words), scheme, axis, *rest, shape[:-2]
    dense = type(left) is np.ndarray
    if axis != len(shape) - 2:
        rows = dense and (left.shape[:-1], left.strides[-1], left.dtype)
        return rows and (stack, length_class(shape[-2]), shape[-1], rows)
    # Which operand stays packed must not depend on what was multiplied before.
    stays = dense or (
        len(left.shape) > 1 and _merit_as_weights(left) <= _merit_as_weights(right.swapped)
    )
    return stays and (stack, shape[-2], length_class(shape[-1]), _key(left))


class _Arranged(NamedTuple):
    """A product as a back end's problem."""

    views: list[list[View]]  # see `_call`
    exchanged: bool
    problem: MatmulProblem
    packed: bool  # whether the back end's kernels take it, or it must be decoded


def _arrange(
    backend: Backend, left: Any, right: Any, dtype: DType, chosen: Shape | None, flat: bool
) -> _Arranged:
    a, b, out = _Viewed(left), _Viewed(right), list[View]()
    if len(right.shape) == 1:
        b.apply(partial(_with_axis, 1))
        out.append(itemgetter((..., None)))
    if len(left.shape) == 1:
        a.apply(partial(_with_axis, 0))
        out.append(itemgetter((..., None, slice(None))))
    stacks = len(left.shape) > 2 and len(right.shape) <= 2 and not isinstance(left, Oriented)
    if stacks and flat and (tall := _stacking(left)):
        a.apply(tall)
        out.append(methodcaller("reshape", a.value.shape[0], -1))
    b.apply(attrgetter("swapped") if isinstance(right, Parts | Oriented) else _swapped)

    x, weights = a, b
    if exchanged := chosen is None and _merit_as_weights(a.value) > _merit_as_weights(b.value):
        x, weights = b, a
        out.append(_swapped)
    for operand in x, weights:
        if isinstance(operand.value, Oriented):
            usable = operand is weights and not operand.value.transposed
            if usable:  # whichever way the views so far have turned it
                operand.views.clear()
            operand.apply(attrgetter("weights") if usable else Oriented.unshuffled)

    leads = x.value.shape[:-2], weights.value.shape[:-2] if chosen is None else chosen
    operands = described(x.value), described(weights.value)
    problem = MatmulProblem(_broadcast(*leads) or (), *operands, dtype, chosen is not None)
    wide = FLOAT64 in (promote(left.dtype, right.dtype), dtype)
    packed = not wide and isinstance(weights.value, Parts | Shuffled)
    return _Arranged([a.views, b.views, out], exchanged, problem, packed)


def _fill_with_zeros(backend: Backend, a: Any, b: Any, out: Array, *indices: Array) -> None:
    with backend.active():
        out.fill(0)


def _with_axis(axis: int, vector: Array | Parts) -> Array | Parts:
    if isinstance(vector, Parts):
        return vector.insert_axis(axis)
    return vector[:, None] if axis else vector[None]


_swapped = methodcaller("swapaxes", -1, -2)


def _merit_as_weights(operand: Any) -> tuple[int, int]:
    """The operand of greater merit stays packed, and the other is decoded or laid out for it.

    Among plain ones that is the taller, unless the other's codes are narrower, which multiply
    faster, or affine, which only weights may be in an integer product.
    """
    if isinstance(operand, Oriented):
        return 2 - operand.transposed, operand.shape[-2]
    if not isinstance(operand, Parts):
        return 0, 0
    along_depth = operand.axis == operand.ndim - 1
    doublings = 8 - operand.element.bits + bool(operand.scheme.affine)
    return 1, operand.shape[-2] << doublings * along_depth


def _stacking(batch: Array | Parts) -> View | None:
    """A view of a batch as one tall matrix, if there is one, so that weights are read only once."""
    shape = math.prod(batch.shape[:-1]), batch.shape[-1]
    if not isinstance(batch, Parts):
        copies_much = not batch.flags.c_contiguous and batch.nbytes > 8 * WINDOW_VALUES
        return None if copies_much else partial(_tall_dense, shape)
    if batch.axis != batch.ndim - 1 or not batch.words.flags.c_contiguous:
        return None
    in_lines = [set(map(min, block[:-1], batch.shape)) == {1} for block in batch.layout.levels]
    wholes = [all(map(ge, block[:-1], batch.shape)) for block in batch.layout.levels]
    return partial(_tall_parts, shape) if all(map(or_, in_lines, wholes)) else None


def _tall_dense(shape: Shape, batch: Array) -> Array:
    with backend_of(batch).active():
        return batch.reshape(shape)


def _tall_parts(shape: Shape, batch: Parts) -> Parts:
    backend = backend_of(batch)

    def rows(array: Array) -> Array:
        return backend.xp.ascontiguousarray(array).reshape(-1, array.shape[-1])

    def regrid(edges: Shape) -> tuple[Shape, View]:
        in_lines = set(map(min, edges[:-1], batch.shape)) == {1}
        return (1 if in_lines else shape[0], edges[-1]), rows

    with backend.active():
        return batch.rearranged(shape, 1, rows(batch.words), regrid)
