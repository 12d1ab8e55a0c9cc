"""Pictures of quantized arrays. This needs the ``plot`` extra.

Each function draws on `ax`, or on a new figure, in the current matplotlib style, and returns the
axes. An array on a GPU is copied to the host.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ._array import QuantizedArray
from ._common import FLOAT32, Array, ceil_div
from ._compare import Comparison
from ._display import short_name
from ._loss import block_terms, repeated, tiles
from ._ops.inputs import host_array
from ._ops.repacking import codes_of
from ._scheme import element_of
from ._text import optional_module

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["code_usage", "element_grid", "error_map", "error_vs_bits", "scale_map"]

_MAP_CELLS = 256  # along each side; a larger map is pooled, so that no outlier is dropped


def _axes(ax: Axes | None, title: str, xlabel: str, ylabel: str) -> Axes:
    if ax is None:
        pyplot = optional_module("matplotlib.pyplot", "plot", "qarray.plot")
        ax = pyplot.subplots(figsize=(6.4, 3.4), layout="constrained")[1]
    ax.set_title(title, fontsize="medium", wrap=True)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def _on_host(q: QuantizedArray) -> QuantizedArray:
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"q must be a QuantizedArray, not {type(q).__name__}; see quantize()")
    if not q.size:
        raise ValueError(f"q has shape {q.shape}, so there is nothing to draw")
    return q.to_device("cpu") if q.ndim else q.to_device("cpu")[None]


def _with_original(x: Any, q: QuantizedArray) -> tuple[Array, QuantizedArray]:
    on_host, x = _on_host(q), host_array(x, "x")
    if x.shape != q.shape:
        raise ValueError(f"x has shape {x.shape} and q has {q.shape}; pass what q was made from")
    return np.atleast_1d(x), on_host


def element_grid(x: Any, q: QuantizedArray, *, ax: Axes | None = None) -> Axes:
    """The element type's values, as lines over a histogram of `x` in units of its scales."""
    x, q = _with_original(x, q)
    table = q._operand.element.levels
    margin = 0.12 * (table[-1] - table[0])
    edges = np.linspace(table[0] - margin, table[-1] + margin, 181)
    counts = np.zeros(len(edges) - 1)
    for index, tile in tiles(q._operand):
        slope, intercept = (repeated(term, tile) for term in block_terms(tile))
        with np.errstate(all="ignore"):
            scaled = (x[index].astype(np.float64) - intercept) / slope
        # Whatever is off the chart counts in its outermost bins.
        counts += np.histogram(scaled[np.isfinite(scaled)].clip(edges[0], edges[-1]), edges)[0]
    ax = _axes(ax, f"{short_name(q.scheme)}: grid over the data", "value / scale", "% of values")
    ax.stairs(100 * counts / q.size, edges, fill=True, color="C0", alpha=0.8, label="data")
    ax.vlines(
        table, 0, 1, transform=ax.get_xaxis_transform(), color="C1",
        linewidth=1 if len(table) <= 64 else 0.3, label=f"{element_of(q.scheme).name} values",
    )  # fmt: skip
    ax.legend(loc="upper right", fontsize="small", framealpha=0.95)
    return ax


def code_usage(q: QuantizedArray, *, ax: Axes | None = None) -> Axes:
    """The share of values that take each code, in order of the codes' values."""
    q = _on_host(q)
    table = element_of(q.scheme).table
    counts = np.zeros(len(table))
    for _, tile in tiles(q._operand):
        fields = codes_of(tile).view(np.uint8) & (len(table) - 1)
        counts += np.bincount(fields.ravel(), minlength=len(table))
    order = np.lexsort((~np.signbit(table), table))
    shares = counts[order] / q.size
    entropy = abs(sum(share * math.log2(share) for share in shares if share))
    title = f"{short_name(q.scheme)}: codes carry {entropy:.2f} of {element_of(q.scheme).bits} bits"
    ax = _axes(ax, title, "the code's value", "% of values")
    ax.bar(range(len(table)), 100 * shares, width=0.8 if len(table) <= 64 else 1)
    ticks = range(0, len(table), max(len(table) // 16, 1))
    labels = [f"{table[order[tick]]:.3g}" for tick in ticks]
    ax.set_xticks(ticks, labels, fontsize="small", rotation=90 * (max(map(len, labels)) > 4))
    return ax


def _heat_map(ax: Axes, values: Array, label: str, logarithmic: bool) -> Axes:
    """Draw magnitudes as a matrix, with the leading axes merged into rows."""
    matrix = values.reshape(-1, values.shape[-1])
    height, width = matrix.shape
    for axis, extent in enumerate((height, width)):
        matrix = np.maximum.reduceat(matrix, range(0, extent, ceil_div(extent, _MAP_CELLS)), axis)
    if matrix.shape != (height, width):
        label = f"largest {label} in a cell"
    positive = matrix[matrix > 0]
    norm = "log" if logarithmic and positive.size and positive.max() > 4 * positive.min() else None
    image = ax.imshow(
        matrix, norm=norm, aspect="auto", interpolation="nearest", extent=(0, width, height, 0)
    )
    ax.locator_params(integer=True)
    ax.figure.colorbar(image, ax=ax, label=label)
    return ax


def scale_map(q: QuantizedArray, *, ax: Axes | None = None) -> Axes:
    """The magnitude of each block's scale, with the global scale multiplied in."""
    q = _on_host(q)
    ax = _axes(ax, f"{short_name(q.scheme)}: scales", "block column", "block row")
    return _heat_map(ax, np.abs(block_terms(q._operand)[0]), "|scale|", logarithmic=True)


def error_map(x: Any, q: QuantizedArray, *, ax: Axes | None = None) -> Axes:
    """Where `q` differs from `x`, the array that it was made from."""
    x, q = _with_original(x, q)
    error = q.dequantize(dtype=FLOAT32)
    error -= x.astype(FLOAT32, copy=False)
    ax = _axes(ax, f"{short_name(q.scheme)}: error", "column", "row")
    return _heat_map(ax, np.abs(error, out=error), "|error|", logarithmic=False)


def error_vs_bits(comparison: Comparison, *, ax: Axes | None = None) -> Axes:
    """Each format of a `qarray.compare` result, as SQNR against bits per value."""
    if not isinstance(comparison, Comparison):
        raise TypeError(f"comparison must come from compare(), not a {type(comparison).__name__}")
    rows = sorted(comparison.values(), key=lambda row: -row.sqnr_db)
    ax = _axes(ax, "error against size", "bits per value", "SQNR, dB (higher is better)")
    # A legend in order of height, since formats of one size sit too close to label in place.
    for number, row in enumerate(rows):
        label = f"{row.scheme}  {row.sqnr_db:.1f} dB" if row.max_error else f"{row.scheme}  exact"
        ax.plot(row.bits_per_value, row.sqnr_db, "osD^vP*"[number % 7], label=label, alpha=0.9)
    ax.grid(alpha=0.3)
    ax.legend(
        loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small",
        ncols=ceil_div(len(rows), 12),
    )  # fmt: skip
    return ax
