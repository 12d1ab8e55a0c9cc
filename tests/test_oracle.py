"""Under every setting, `assert_product` passes the kernels that it describes, and no broken one."""

from functools import cache

import numpy as np
import pytest

import qarray as qa
from qarray.testing import assert_product

from .support.helpers import BFLOAT16, normal
from .support.targets import REFERENCE, exact

HALF = np.dtype(np.float16)
SETTINGS = {
    "default": {},
    "float16 operands": {"operands": HALF},
    "bfloat16 operands": {"operands": BFLOAT16},
    "tf32 operands": {"operands": 11},
    "14-bit sums": {"accumulate": 14},
    "float16 sums": {"accumulate": HALF},
    "bfloat16 sums": {"accumulate": BFLOAT16},
    "all float16": {"operands": HALF, "accumulate": HALF},
    "all bfloat16": {"operands": BFLOAT16, "accumulate": BFLOAT16},
}
every_setting = pytest.mark.parametrize("setting", SETTINGS)
every_depth = pytest.mark.parametrize("depth", [64, 256, 1024, 4096, 16384])


@cache
def operands(depth, signs="mixed"):
    x, w = normal(8, depth, seed=1), normal(32, depth) * 0.02
    x, w = (x if signs == "mixed" else np.abs(x)), (np.abs(w) if signs == "positive" else w)
    return x, REFERENCE.quantize(w, "int4_g128@32" if signs == "mixed" else "int4_g128@row")


def narrowed(values, precision, how=np.rint):
    if isinstance(precision, int):
        fractions, exponents = np.frexp(values)
        return np.ldexp(how(np.ldexp(fractions, precision)), exponents - precision)
    return values.astype(precision).astype(np.float64)


def kernel(x, w, operands=np.float32, accumulate=np.float32):
    """Sums a term at a time, or as an FP8 tensor core does: 32 at a time, and truncating."""
    x, w = narrowed(exact(x), operands), narrowed(exact(w), operands)
    sums, step = 0, 32 if isinstance(accumulate, int) else 1
    for k in range(0, x.shape[1], step):
        sums = narrowed(sums + x[:, k : k + step] @ w[:, k : k + step].T, accumulate, np.trunc)
    return sums.astype(np.float32)


def with_weights(change):
    return lambda x, w: x @ change(w.codes().astype(float), w.scales.repeat(32, 1)).T


def with_outputs(change):
    return lambda x, w: change(x @ exact(w).T)


def swapped(values):
    return values[:, np.arange(values.shape[1]) ^ 1]


def without(count):
    return lambda x, w: x[:, :-count] @ exact(w)[:, :-count].T


GARBAGE = {
    "zeros": with_outputs(np.zeros_like),
    "half": with_outputs(lambda y: y / 2),
    "negated": with_outputs(np.negative),
    "noise": with_outputs(lambda y: normal(*y.shape, seed=5) * y.std()),
    "swapped outputs": with_outputs(swapped),
    "swapped nibbles": with_weights(lambda codes, scales: swapped(codes) * scales),
    "unsigned codes": with_weights(lambda codes, scales: codes % 16 * scales),
    "a neighbour's scale": with_weights(lambda codes, scales: codes * np.roll(scales, 32, 1)),
    "half of K": lambda x, w: without(x.shape[1] // 2)(x, w),
}
# These are smaller than the rounding of a long sum in 16 bits, but no other setting may pass them.
SLIPS = {
    "the last 16 terms": without(16),
    "a column of zeros": with_outputs(lambda y: y * (np.arange(32) != 7)),
    "a row of zeros": with_outputs(lambda y: y * (np.arange(8) != 7)[:, None]),
    "codes off by one": with_weights(lambda codes, scales: (codes + 1) * scales),
    "2% too large": with_outputs(lambda y: y * 1.02),
}


@every_depth
@every_setting
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_no_planted_fault_passes(depth, setting, dtype):
    options, (x, w) = SETTINGS[setting], operands(depth)
    faults = GARBAGE if "accumulate" in options else GARBAGE | SLIPS
    refusals = (AssertionError, ValueError) if "accumulate" in options else AssertionError
    for name, fault in faults.items():
        with pytest.raises(refusals):
            assert_product(fault(x, w).astype(dtype), x, w.T, **options)
            pytest.fail(f"{name} passed")


@every_depth
@every_setting
@pytest.mark.parametrize("signs", ["mixed", "positive inputs", "positive"])
def test_a_right_kernel_passes_unless_its_sums_are_mostly_rounding(depth, setting, signs):
    options, (x, w) = SETTINGS[setting], operands(depth, signs)
    try:
        assert_product(kernel(x, w, **options), x, w.T, **options)
    except ValueError:
        longest = {BFLOAT16: 1024, HALF: 16384}[options["accumulate"]] if signs == "mixed" else 0
        assert depth > max(longest, 64)
        assert "accumulate" in options


@every_depth
def test_rounded_operands_must_be_declared(depth):
    x, w = operands(depth)
    got = kernel(x, w, operands=BFLOAT16)
    for options in {}, {"operands": HALF}:
        with pytest.raises(AssertionError):
            assert_product(got, x, w.T, **options)


def test_a_check_that_could_not_fail_is_refused_even_for_the_right_answer():
    x, w = operands(16384)
    with pytest.raises(ValueError, match=r"accumulate='bfloat16'.*K = 16384.*smaller K"):
        assert_product(x @ exact(w).T, x, w.T, accumulate="bfloat16")
    with pytest.raises(ValueError, match="cancel less"):
        assert_product(np.float32(0), [1e8, 1, -1e8], [1, 1, 1])
    with pytest.raises(ValueError, match="operands='int8' must be a float type"):
        assert_product(x @ exact(w).T, x, w.T, operands="int8")


@pytest.mark.parametrize("preset", ["nvfp4", "mxfp8", "q4_1", "int8_row"])
def test_float32_sums_of_hard_inputs_pass_in_any_order(preset):
    inputs = qa.testing.hard_inputs((6, 2048), preset)
    for x in inputs["normal"], inputs["constant"], inputs["positive"]:
        for values in inputs.values():
            w = REFERENCE.quantize(values, preset)
            terms = x[:, None] * REFERENCE.dequantize(w)
            for sums in (
                terms.sum(-1),
                terms.cumsum(-1)[..., -1],
                np.sort(terms).cumsum(-1)[..., -1],
            ):
                assert_product(sums, x, w.T)
