"""How far rounding can take a product from the exact one: at worst, and in practice.

The worst case grows as K, and for narrow sums it soon exceeds the product itself. Real roundings
fall either way and add up as √K, so errors are held to that too, as a root mean square.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._common import Array, DType

FLUSHED = 2.0**-126  # a GPU may take anything smaller for zero
_LUCK = 4  # n outputs may have 1 + this / √n times the usual error
_PARTIAL_SUMS = 8  # that are looked at, along K
_TENSOR_CORE_STEP = 16  # terms that are added at once, and then truncated rather than rounded


def float_type(value: Any) -> DType | None:
    """NumPy's type for a dtype of NumPy, ml_dtypes or torch, or its name."""
    name = str(value).removeprefix("torch.")
    try:
        dtype = np.dtype(getattr(ml_dtypes, name, name) if type(value) is not type else value)
        ml_dtypes.finfo(dtype)
    except (TypeError, ValueError):
        return None
    return dtype


class Precision(NamedTuple):
    unit: float  # the greatest relative error of one rounding
    least: float  # the greatest absolute one near zero

    @classmethod
    def of(cls, value: Any, argument: str) -> Precision:
        if type(value) is int and 0 < value <= 53:
            return cls(2.0**-value, FLUSHED)
        if (dtype := float_type(value)) is None:
            raise ValueError(
                f"{argument}={value!r} must be a float type, such as 'float16', "
                "or a number of significant bits from 1 to 53"
            )
        info = ml_dtypes.finfo(dtype)
        return cls(float(info.eps) / 2, max(float(info.smallest_subnormal) / 2, FLUSHED))

    def errors(self, values: Array) -> Array:
        """What rounding to nearest adds to each normal value."""
        fractions, exponents = np.frexp(values)
        return np.ldexp(np.rint(fractions / self.unit) * self.unit, exponents) - values

    def underflows(self, values: Array) -> Array:
        return self.least * ((values != 0) & (np.abs(values) * self.unit < self.least))


class Operand(NamedTuple):
    values: Array  # float64
    sizes: Array  # the law's, in which an affine operand's two terms count separately


class Bounds(NamedTuple):
    """For each output, in float64."""

    exact: Array
    most: Array  # that any one may be off
    usual: Array  # that many may be off, as a root mean square
    noise: Array  # below which `exact` may be zero, or is flushed to it

    def wrong(self, found: Array, dtype: DType | None) -> Array:
        """Which outputs are off by too much, alone or with their row, their column or all."""
        wrong = ~within(found, self.exact, self.most, dtype)
        top = np.inf if dtype is None else float(ml_dtypes.finfo(dtype).max)
        errors = np.abs(found.clip(-top, top) - self.exact.clip(-top, top))
        ratios = np.nan_to_num((errors - half_step(found, dtype)).clip(0) / self.usual, posinf=0)
        for axis in None, *range(-min(ratios.ndim, 2), 0):
            count = ratios.size if axis is None else ratios.shape[axis]
            norms = np.sqrt(np.sum(ratios**2, axis, keepdims=True))
            wrong = wrong | ((norms > np.sqrt(count) + _LUCK) & (ratios > 1))
        return np.asarray(wrong)

    def would_pass_a_wrong_answer(self, dtype: DType | None) -> bool:
        """Whether zeros would pass, or half of the product, where they are not the answer."""
        right = rounded(self.exact, dtype)
        for answer in np.zeros_like(right), rounded(self.exact / 2, dtype):
            differs = (np.abs(self.exact) > self.noise) & np.isfinite(right) & (answer != right)
            if differs.any() and not self.wrong(answer, dtype).any():
                return True
        return False


def bounds_of(a: Operand, b: Operand, sums: Precision, operands: Precision | None) -> Bounds:
    exact, total, depth = a.values @ b.values, a.sizes @ b.sizes, a.values.shape[-1]
    terms = np.sign(a.sizes) @ np.sign(b.sizes) + 8  # adding a zero rounds nothing
    partial = np.maximum(np.sqrt(a.sizes**2 @ b.sizes**2), _largest_partial_sum(a.values, b.values))

    # Sums of one sign, or of equal terms, round the same way again and again.
    drift = (partial / np.maximum(total, FLUSHED)) ** 2
    if sums.unit < 2.0**-11:  # only tensor cores sum in such widths
        drift = drift + 1 / _TENSOR_CORE_STEP
    usual = sums.unit * partial * (np.sqrt(terms) + terms * drift) + terms * sums.least
    usual = usual + np.sqrt(terms) * min(sums.unit, 2.0**-24) * total  # for any other order
    most = (depth + 8) * (sums.unit * total + sums.least)
    if operands is not None:
        unit = operands.unit
        lost = operands.underflows(a.values) @ b.sizes + a.sizes @ operands.underflows(b.values)
        most = most + (2 * unit + unit**2) * total + lost
        # Equal codes round alike, so their errors need not cancel.
        shifts = operands.errors(a.values) @ b.values, a.values @ operands.errors(b.values)
        usual = usual + unit * partial + np.abs(shifts[0]) + np.abs(shifts[1]) + lost
    noise = (depth + 8) * (2.0**-52 * total + 4 * FLUSHED)
    return Bounds(*map(np.asarray, (exact, np.minimum(most, (1 + _LUCK) * usual), usual, noise)))


def part_of_product(left: Array, right: Array, span: slice) -> Array:
    return left[..., span] @ (right[span] if right.ndim == 1 else right[..., span, :])


def _largest_partial_sum(left: Array, right: Array) -> Array:
    """Of those that a kernel is likely to hold: from the start of K, or of every other term."""
    largest, running = np.abs(part_of_product(left, right, slice(0, None, 2))), 0
    for start, stop in pairwise(np.linspace(0, left.shape[-1], _PARTIAL_SUMS + 1).astype(int)):
        running = running + part_of_product(left, right, slice(start, stop))
        largest = np.maximum(largest, np.abs(running))
    return largest


def half_step(values: Array, dtype: DType | None) -> Array:
    """The most that rounding each value to `dtype` moves it."""
    if dtype is None:
        return np.zeros_like(values)
    info = ml_dtypes.finfo(dtype)
    sizes = np.abs(values).clip(float(info.smallest_normal), float(info.max))
    return np.ldexp(1.0, np.frexp(sizes)[1] - info.nmant - 2)


def rounded(values: Array, dtype: DType | None) -> Array:
    values = np.asarray(values)
    if dtype is None:
        return values
    top, stored = float(ml_dtypes.finfo(dtype).max), values.astype(dtype).astype(np.float64)
    return np.where(np.isnan(stored), values.clip(-top, top), stored)  # FP8 with no infinity


def within(found: Array, want: Array, bound: Array, dtype: DType | None) -> Array:
    # Rounding is monotonic, so it keeps a sum between the rounded ends.
    low, high = rounded(want - bound, dtype), rounded(want + bound, dtype)
    # Whether infinities cancel to NaN depends on the order of the sum.
    return np.where(np.isfinite(want), (low <= found) & (found <= high), ~np.isfinite(found))
