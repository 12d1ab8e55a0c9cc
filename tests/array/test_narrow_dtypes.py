"""float16 and bfloat16 are what an array decodes to, not what it is summed in or widened from."""

import numpy as np
import pytest

import qarray as qa

from ..support.helpers import BFLOAT16, assert_same_bits, normal
from ..support.structure import on_reference  # noqa: F401
from ..support.targets import REFERENCE, exact

narrow = pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
REDUCTIONS = {
    "sum": np.sum,
    "sum down": lambda a: a.sum(0),
    "sum by position": lambda a: np.sum(a, 0, None, None, True),
    "mean": lambda a: a.mean(0),
    "std": np.std,
    "var": lambda a: np.var(a, ddof=1),
    "nansum": lambda a: np.nansum(a, 0),
    "nanmean": lambda a: np.nanmean(a, 0),
    "nanstd": np.nanstd,
    "nanvar": np.nanvar,
    "average": lambda a: np.average(a, 0, np.ones(len(a), a.dtype)),
    "cumsum": lambda a: np.cumsum(a, 0),
    "norm": lambda a: np.linalg.norm(a, axis=0),
    "percentile": lambda a: np.percentile(a, 99.3),
    "add.reduce": np.add.reduce,
    "add.accumulate": np.add.accumulate,
    "add.reduceat": lambda a: np.add.reduceat(a, [0, 100]),
    "hypot.reduce": np.hypot.reduce,
}


def positive(dtype):
    return REFERENCE.quantize((np.abs(normal(4096, 16)) + 0.1).astype(dtype), "nvfp4")


@narrow
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_and_scans_round_once_to_numpys_type(name, dtype):
    q, reduce = positive(dtype), REDUCTIONS[name]
    got, numpys = reduce(q), reduce(q.dequantize()[:128]).dtype
    if (name, numpys) == ("percentile", np.float64):
        pytest.skip("this NumPy gives float64 here, where later ones give float32, as we do")
    assert got.dtype == numpys
    rounding = 2.0**-8 if dtype == BFLOAT16 else 2.0**-11
    np.testing.assert_allclose(got.astype(float), reduce(exact(q)), rtol=rounding + 2e-5)


@narrow
def test_a_narrow_dtype_or_out_is_only_the_results(dtype):
    q, out = positive(np.float32), np.empty(16, dtype)
    want = q.dequantize().sum(0).astype(dtype)
    assert_same_bits(q.sum(0, dtype=dtype), want)
    assert np.sum(q, 0, out=out) is out
    assert_same_bits(out, want)
    with pytest.raises(ValueError, match=r"out has shape \(16,\)"):
        np.sum(q, out=out)


@narrow
@pytest.mark.parametrize("wanted", ["f2", BFLOAT16, "f4", ">f4", "f8", "c8"], ids=str)
def test_another_type_is_decoded_to_without_a_rounding_between(dtype, wanted):
    q = positive(dtype)[:8]
    want = exact(q).astype(np.float32).astype(wanted)
    for got in q.astype(wanted), np.asarray(q, wanted), np.astype(q, wanted):
        assert got.dtype == wanted
        assert got.tobytes() == want.tobytes()


@narrow
def test_a_wider_dtype_argument_decodes_straight_to_it(dtype):
    q = positive(dtype)[:8]
    assert_same_bits(np.add(q, 0, dtype=np.float32), exact(q).astype(np.float32))
    assert_same_bits(q.sum(0, dtype=np.float64), exact(q).sum(0))


@narrow
def test_comparisons_still_see_the_arrays_own_type(dtype):
    q = positive(dtype)[:8]
    assert np.array_equal(q, q.dequantize())
    assert_same_bits(q.max(), q.dequantize().max())


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_arithmetic_takes_the_narrow_values_and_gives_float32(dtype):
    w = (normal(576, 576) * 0.05).astype(dtype)
    q = qa.quantize(w, "nvfp4")
    values, wide = q.dequantize().astype(np.float32), w.astype(np.float32)
    assert ((q - w) ** 2).mean() == pytest.approx(np.mean((values - wide) ** 2, dtype=float))
    for function in (
        lambda a: w - a, lambda a: a * 3, lambda a: a**2, abs, np.exp, np.diff,
        lambda a: np.clip(a, -0.03, 0.03), lambda a: np.subtract.outer(a[0], w[0]),
    ):  # fmt: skip
        assert_same_bits(function(q), function(values))
    assert_same_bits(np.subtract(q, w, out=np.empty_like(w)), (values - wide).astype(dtype))
    assert np.where(w > 0, q, w).dtype == dtype  # which only chooses
