"""What the CPU benchmarks share: inputs, checks and printing."""

from __future__ import annotations

import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import numpy as np

import qarray as qa
from qarray import backends

from . import peers
from .timing import THREADS, Array, Call, processor

Row = dict[str, Any]


def normal(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check(name: str, got: Array, want: Array, tolerance: float) -> None:
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    if not error < tolerance:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.2g}")


def available(makers: dict[str, Callable[[], Any]]) -> dict[str, Any]:
    made = {}
    for name, make in makers.items():
        try:
            made[name] = make()
        except (ImportError, peers.Unavailable) as why:
            print(f"skipping {name}: {why}", file=sys.stderr)
    return made


def measured(call: Call) -> tuple[float, float]:
    """The least seconds, and the MiB allocated beyond the result."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    tracemalloc.start()
    result = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(times), (peak - result.nbytes) / 2**20


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if value < 10 else f"{value:.1f}"
    return "×".join(map(str, value)) if isinstance(value, tuple) else str(value)


def print_table(rows: Iterator[Row]) -> list[Row]:
    """Print Markdown as the rows arrive, and return them."""
    kept: list[Row] = []
    for row in rows:
        if not kept:
            print(f"| {' | '.join(row)} |\n|{'---|' * len(row)}")
        print(f"| {' | '.join(map(_cell, row.values()))} |", flush=True)
        kept.append(row)
    return kept


def describe_machine() -> str:
    installed = {
        dist.name.lower().replace("_", "-"): dist.version for dist in metadata.distributions()
    }
    packages = [
        f"{p} {installed[p]}"
        for p in ("numpy", "numba", "ggml-python", "onnxruntime")
        if p in installed
    ]
    isa = backends.host().isa.name
    return f"{processor()}, {isa}, {THREADS} threads; {', '.join(packages)}"


def with_int8(x: Array, weights: Any, scheme: str = "int8_b32") -> Array:
    return qa.quantize(x, scheme) @ weights.T
