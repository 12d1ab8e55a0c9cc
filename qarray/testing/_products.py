"""`assert_product`: holding a kernel's output to the law of matmul."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._array import PreshuffledMatrix, QuantizedArray
from .._common import Array, DType
from .._float_mode import keeps_subnormals
from .._ops.inputs import host_array, is_torch_tensor
from ._bounds import Operand, Precision, bounds_of, float_type, half_step, part_of_product, within
from ._exact import values_and_sizes

_MOST_RUNS = 6  # of failing rows or columns that a message lists
_TILES = (16, 32, 64, 128, 256)  # along K, whose remainder a kernel may forget


@keeps_subnormals
def assert_product(
    got: Any, a: Any, b: Any, *, operands: Any = None, accumulate: Any = "float32"
) -> None:
    """Raise an AssertionError unless `got` is ``a @ b``, but for rounding.

    Each output may be ``(K + 8) * u * sum(|a| * |b|)`` from the exact product of the dequantized
    operands, where ``u`` is 2^-24 for float32 sums, and is then rounded once to its own dtype.
    The errors of each row, each column and the whole are also held to a bound that grows as √K.

    Parameters
    ----------
    got
        A NumPy, CuPy or torch array, in the dtype that the kernel wrote.
    a, b
        As for `qarray.matmul`, on any device. Weights of shape ``[N, K]`` go in as ``w.T``.
    operands
        The float type that the kernel rounds decoded operands to, or its number of significant
        bits: ``"float16"`` for a W4A16 kernel. That rounding is allowed once.
    accumulate
        Likewise for the type that it sums in. That rounding is allowed K times.

    Raises
    ------
    ValueError
        If `got` passes, but so would zeros or half of the product, so that nothing was shown.

    Examples
    --------
    >>> import qarray as qa
    >>> w = qa.quantize([[1.0, -8.0], [2.0, 4.0]], "q4_0")
    >>> assert_product([[-7.0, 6.0]], [[1.0, 1.0]], w.T)
    >>> assert_product([[-7.0, 0.0]], [[1.0, 1.0]], w.T)
    Traceback (most recent call last):
    AssertionError: 1 of 2 outputs are not a @ b
    worst    got[0, 1] is 0, not 6: its error of 6 is 1.68e+06 times the bound
    rows     all 1
    columns  1 (1 of 2)
    """
    __tracebackhide__ = True  # pytest then points at the caller
    sums = Precision.of(accumulate, "accumulate")
    decoded = None if operands is None else Precision.of(operands, "operands")
    left, right = Operand(*values_and_sizes(a, "a")), Operand(*values_and_sizes(b, "b"))
    with np.errstate(all="ignore"):
        try:
            bounds = bounds_of(left, right, sums, decoded)
        except ValueError:
            raise ValueError(
                f"a has shape {left.values.shape} and b has shape {right.values.shape}, which do "
                "not multiply; pass weights of shape [N, K] as w.T"
            ) from None
        (found, dtype), want, bound = _output(got), bounds.exact, bounds.most
        if found.shape != want.shape:
            raise AssertionError(f"got has shape {found.shape}, but a @ b has shape {want.shape}")
        if (wrong := bounds.wrong(found, dtype)).any():
            broken = np.where(within(found, want, bound, dtype), bounds.usual, bound)
            allowed = broken + half_step(want, dtype)
            lines = [*_located(found, want, allowed, wrong, right.values.ndim > 1)]
            lines += _factor_hint(found, want, bound, dtype, {"a": a, "b": b})
            lines += _tail_hint(found, want, bound, dtype, left.values, right.values)
            raise AssertionError("\n".join(lines))
        if bounds.would_pass_a_wrong_answer(dtype):
            raise ValueError(
                f"with accumulate={accumulate!r}, operands={operands!r} and K = "
                f"{left.values.shape[-1]}, rounding is as large as a @ b, so a wrong output would "
                "pass too; test a smaller K, more outputs, or values that cancel less. A kernel "
                "that sums in float32 needs only operands="
            )


def _output(got: Any) -> tuple[Array, DType | None]:
    """In float64, with the float type that it was rounded to."""
    if isinstance(got, QuantizedArray | PreshuffledMatrix):
        raise TypeError("got is quantized; pass the kernel's dense output first, then a and b")
    values = host_array(got, "got")
    dtype = got.dtype if is_torch_tensor(got) else values.dtype.newbyteorder("=")
    return values.astype(np.float64), float_type(dtype)


def _located(
    found: Array, want: Array, allowed: Array, wrong: Array, has_columns: bool
) -> Iterator[str]:
    error = np.abs(found - want)
    excess = np.where(wrong, np.nan_to_num(error / allowed, nan=np.inf), -1)
    worst = tuple(map(int, np.unravel_index(excess.argmax(), wrong.shape)))
    yield f"{wrong.sum():,} of {wrong.size:,} outputs are not a @ b"
    line = f"worst    got{list(worst) or ''} is {found[worst]:.7g}, not {want[worst]:.7g}"
    if np.isfinite(error[worst]):
        line += f": its error of {error[worst]:.3g} is {excess[worst]:.3g} times the bound"
    yield line
    names = ["rows", "columns"] if has_columns else ["rows"]
    for axis in range(-wrong.ndim, 0):
        name = names[axis] if -axis <= len(names) else f"axis {wrong.ndim + axis}"
        failing = np.moveaxis(wrong, axis, 0).reshape(wrong.shape[axis], -1).any(1)
        yield f"{name:<9}{_runs(failing)}"


def _runs(failing: Array) -> str:
    if failing.all():
        return f"all {len(failing)}"
    ends = np.flatnonzero(np.diff(failing, prepend=False, append=False)).reshape(-1, 2)
    runs = [f"{a}" if a + 1 == b else f"{a} to {b - 1}" for a, b in ends[:_MOST_RUNS]]
    more = ["..."] * (len(ends) > _MOST_RUNS)
    return f"{', '.join(runs + more)} ({failing.sum()} of {len(failing)})"


def _factor_hint(
    found: Array, want: Array, bound: Array, dtype: DType | None, operands: dict[str, Any]
) -> Iterator[str]:
    factor = np.vdot(found, want) / np.vdot(want, want)
    slack = abs(factor) * (bound + 0.01 * np.abs(want))
    if want.size < 4 or not 1e-3 < abs(factor - 1) < np.inf:
        return
    if not within(found, factor * want, slack, dtype).all():
        return
    if not factor:
        yield "hint     every output is zero"
        return
    scales = {
        f"{name}'s global scale": float(scale)
        for name, operand in operands.items()
        for plain in [operand.unshuffle() if isinstance(operand, PreshuffledMatrix) else operand]
        if (scale := getattr(plain, "global_scale", None)) is not None and not scale.ndim
    }
    if len(scales) > 1:
        scales["the product of the global scales"] = math.prod(scales.values())
    faults = {-1: "is missing", 1: "is applied twice", -2: "divides where it should multiply"}
    causes = [
        f", as if {name} {fault}"
        for name, scale in scales.items()
        for power, fault in faults.items()
        if abs(factor / np.float64(scale) ** power - 1) < 0.01
    ]
    yield f"hint     every output is {factor:.4g} times what it should be{''.join(causes[:1])}"


def _tail_hint(
    found: Array, want: Array, bound: Array, dtype: DType | None, left: Array, right: Array
) -> Iterator[str]:
    depth = left.shape[-1]
    for count in sorted({1, *(depth % tile or tile for tile in _TILES)}):
        tail = part_of_product(left, right, slice(-count, None))
        if count < depth and within(found, want - tail, bound, dtype).all():
            yield f"hint     every output is the sum without the last {count} of its {depth} terms"
            return
