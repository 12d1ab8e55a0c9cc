"""`compare`: the size, error and speed of several formats on the same data."""

from __future__ import annotations

import html
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from . import backends
from ._array import QuantizedArray, quantize
from ._common import FLOAT32, Array
from ._float_mode import keeps_subnormals
from ._loss import Loss, measure
from ._ops.inputs import real_array
from ._scheme import Scheme, as_scheme, scheme_name
from ._text import html_table, text_table
from .backends.protocol import Backend

# One of each family. Every scheme costs a compilation the first time it is used.
DEFAULT_SCHEMES = ("q8_0", "fp8_row", "q4_0", "nf4", "nvfp4", "mxfp4")
_REPEATS, _ENOUGH_SECONDS = 5, 0.02


@dataclass(frozen=True)
class Row:
    """One format's results. `clipped` and `flushed` are shares of all values, from 0 to 1."""

    scheme: str
    bits_per_value: float
    nbytes: int
    sqnr_db: float
    max_error: float
    clipped: float
    flushed: float
    quantize_seconds: float
    dequantize_seconds: float
    matmul_seconds: float


class _Trial(NamedTuple):
    """One format on one tensor."""

    loss: Loss
    nbytes: int
    seconds: tuple[float, float, float]


def _row(scheme: str, trials: list[_Trial]) -> Row:
    loss = Loss()
    for trial in trials:
        loss = loss.plus(trial.loss)
    nbytes = sum(trial.nbytes for trial in trials)
    return Row(
        scheme, 8 * nbytes / loss.values, nbytes, loss.sqnr_db, loss.max_error,
        loss.clipped / loss.values, loss.flushed / loss.values,
        *(sum(trial.seconds[i] for trial in trials) for i in range(3)),
    )  # fmt: skip


class Comparison(Mapping[str, Row]):
    """A `Row` by scheme or its name, over all the tensors. It prints as a table.

    `tensors` has the same for each tensor, and `size` counts the values.
    """

    def __init__(self, trials: dict[str, dict[str, _Trial]]) -> None:
        self._trials = trials
        schemes = next(iter(trials.values()))
        self._rows = {name: _row(name, [t[name] for t in trials.values()]) for name in schemes}
        self.size = sum(next(iter(t.values())).loss.values for t in trials.values())

    @property
    def tensors(self) -> dict[str, Comparison]:
        return {name: Comparison({name: trials}) for name, trials in self._trials.items()}

    def __getitem__(self, scheme: Scheme | str) -> Row:
        return self._rows[scheme_name(scheme) if isinstance(scheme, Scheme) else scheme]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def _cells(self) -> list[list[str]]:
        header = ["scheme", "bits", "SQNR dB", "max error", "clipped", "flushed"]
        cells = [[*header, "quantize", "dequantize", "matmul"]]
        for row in self.values():
            seconds = row.quantize_seconds, row.dequantize_seconds, row.matmul_seconds
            sizes = f"{row.bits_per_value:.2f}", f"{row.sqnr_db:.2f}", f"{row.max_error:.3g}"
            shares = f"{row.clipped:.2%}", f"{row.flushed:.2%}"
            cells.append([row.scheme, *sizes, *shares, *map(_milliseconds, seconds)])
        return cells

    def _caption(self) -> str:
        count = len(self._trials)
        tensors = "1 tensor" if count == 1 else f"{count} tensors"
        return f"{self.size:,} values in {tensors}; matmul is one float32 vector times each tensor"

    def __repr__(self) -> str:
        return f"{text_table(self._cells())}\n{self._caption()}"

    def _repr_html_(self) -> str:
        caption = f'<div style="font-size:12px;opacity:.75">{html.escape(self._caption())}</div>'
        return f"<div>{html_table(self._cells(), header=True)}{caption}</div>"


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.{3 if seconds < 1e-3 else 2 if seconds < 0.1 else 0}f} ms"


def compare(
    x: Any,
    schemes: Iterable[Scheme | str] | Scheme | str = DEFAULT_SCHEMES,
    *,
    axis: int = -1,
    method: str = "auto",
) -> Comparison:
    """Quantize `x` in each scheme, and report size, error and time.

    Parameters
    ----------
    x
        An array, or a mapping of arrays by name, such as `load` returns. A mapping is read a
        tensor at a time, and its results are totals.
    schemes
        Presets' names or `Scheme` objects.
    axis, method
        As for `quantize`.

    Returns
    -------
    A mapping from each scheme's name to its results, which prints as a table.

    Examples
    --------
    >>> table = compare(np.linspace(-1, 1, 4096).reshape(64, 64), ["q8_0", "q4_0"])
    >>> table["q4_0"].bits_per_value, table["q8_0"].sqnr_db > table["q4_0"].sqnr_db
    (4.5, True)
    """
    tensors = x.items() if isinstance(x, Mapping) else [("x", x)]
    return compare_each(tensors, schemes, axis=axis, method=method)


@keeps_subnormals
def compare_each(
    tensors: Iterable[tuple[str, Any]],
    schemes: Iterable[Scheme | str] | Scheme | str,
    starting: Callable[[str], None] = lambda scheme: None,
    **options: Any,
) -> Comparison:
    """`compare` over named tensors. `starting` hears of each scheme before it is tried."""
    listed = [schemes] if isinstance(schemes, str | Scheme) else schemes
    chosen = {scheme_name(scheme): scheme for scheme in map(as_scheme, listed)}
    if not chosen:
        raise ValueError("schemes is empty; name at least one, such as 'q4_0'")
    trials: dict[str, dict[str, _Trial]] = {}
    compiled: set[tuple[Any, ...]] = set()
    for name, tensor in tensors:
        x = tensor.dequantize() if isinstance(tensor, QuantizedArray) else real_array(tensor, name)
        if not x.size:
            continue
        trials[name] = {}
        for label, scheme in chosen.items():
            starting(label)
            # Which kernels a call needs depends on the geometry and the type as well.
            kind = scheme, x.shape, x.strides, x.dtype, backends.for_array(x).device
            try:
                trials[name][label] = _try(x, scheme, kind not in compiled, options)
            except ValueError as error:
                raise ValueError(f"tensor {name!r} in {label}: {error}") from None
            compiled.add(kind)
    if not trials:
        raise ValueError("x has no values to compare; pass an array that is not empty")
    return Comparison(trials)


def _try(x: Array, scheme: Scheme, cold: bool, options: dict[str, Any]) -> _Trial:
    backend = backends.for_array(x)
    q, quantizing = _timed(backend, cold, lambda: quantize(x, scheme, **options))
    lines = QuantizedArray(q._operand.lines())
    decoded = backend.empty(lines.shape, FLOAT32)
    _, decoding = _timed(backend, cold, lambda: lines.dequantize(out=decoded))
    weights = lines.reshape(-1, lines.shape[-1]).T
    vector = np.random.default_rng(0).standard_normal((1, lines.shape[-1]), np.float32)
    vector = backend.from_host(vector)
    _, multiplying = _timed(backend, cold, lambda: vector @ weights)
    values = np.moveaxis(backend.to_host(decoded), -1, q.axis)
    loss = measure(backend.to_host(x), values, q.to_device("cpu")._operand)
    return _Trial(loss, q.nbytes, (quantizing, decoding, multiplying))


def _timed(backend: Backend, cold: bool, call: Callable[[], Any]) -> tuple[Any, float]:
    """A call's result and its best time. If it may compile, it first runs off the clock."""

    def finished() -> Any:
        result = call()
        if backend.device != "cpu":
            with backend.active():
                backend.xp.cuda.get_current_stream().synchronize()
        return result

    if cold:
        finished()
    best, spent = math.inf, 0.0
    for _ in range(_REPEATS):
        start = time.perf_counter()
        result = finished()
        seconds = time.perf_counter() - start
        best, spent = min(best, seconds), spent + seconds
        if spent > _ENOUGH_SECONDS:
            break
    return result, best
