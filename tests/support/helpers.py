"""Inputs and assertions that the tests share."""

import os
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import qarray as qa
from qarray._scheme.trellises import TRELLISES
from qarray.testing import diff

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32_MAX = np.finfo(np.float32).max
GOLDEN = Path(__file__).resolve().parents[3] / "shared" / "golden"
THOROUGH = bool(os.environ.get("QARRAY_TEST_THOROUGH"))  # see conftest.py

needs_golden = pytest.mark.skipif(
    not GOLDEN.is_dir(), reason="the real tools' vectors (../shared/golden) are not here"
)
needs_links = pytest.mark.skipif(os.name != "posix", reason="on Windows, links need privileges")
every_preset = pytest.mark.parametrize("preset", list(qa.presets))
every_scalar_preset = pytest.mark.parametrize(
    "preset", [name for name, scheme in qa.presets.items() if scheme.element not in TRELLISES]
)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def varied(*shape, seed=0):
    """Normal values whose magnitude drifts, so that a neighbour's scale is a wrong scale."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape)
    for axis, extent in enumerate(shape):
        drift = 2 ** (1.5 * np.sin(np.arange(extent) * rng.uniform(0.05, 0.5) + rng.uniform(0, 6)))
        x = x * drift.reshape([-1 if i == axis else 1 for i in range(len(shape))])
    return np.asarray(x, np.float32)


def sqnr(x, y):
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    return 10 * np.log10(np.sum(x**2) / np.sum((x - y) ** 2))


def quietly(function, *args, **kwargs):
    """Call without the underflow warning, for tests that are about something else."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "even the largest scale underflows")
        return function(*args, **kwargs)


def assert_same_bits(got, want):
    """Equal bit for bit, signs of zeros included. Any NaN equals any other."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    bits = f"u{got.itemsize}"
    with np.errstate(invalid="ignore"):
        same = (got.view(bits) == want.view(bits)) | ((got != got) & (want != want))
    if not same.all():
        index = np.unravel_index(np.argmin(same), same.shape)
        pytest.fail(f"{np.sum(~same)} differ, first at {index}: {got[index]!r} != {want[index]!r}")


def assert_same_array(got, want):
    """Two quantized arrays store the same bits."""
    for name in ("shape", "axis", "block_shape", "scheme", "dtype"):
        assert getattr(got, name) == getattr(want, name), name
    for name in ("global_scale", "global_offset", "scale_bits", "zero_points", "offsets", "words"):
        if getattr(want, name) is None:
            assert getattr(got, name) is None, name
        else:
            try:
                assert_same_bits(getattr(got, name), getattr(want, name))
            except pytest.fail.Exception as failure:
                pytest.fail(f"{name}: {failure}\n{diff(got, want)}")
