import numpy as np
import pytest

import qarray as qa
from qarray._scheme import element_of, scale_type_of
from qarray._scheme.elements import NAMES

from ..support.helpers import assert_same_array, normal, sqnr
from ..support.targets import REFERENCE


@pytest.mark.parametrize(
    ("preset", "gaussian", "student"),
    [("q4_0", 21.8, 19.03), ("nvfp4", 21.78, 21.61), ("mxfp4", 19.02, 17.83),
     ("iq4_nl", 22.66, 20.85), ("cb4", 23.5, 22.69)],
)  # fmt: skip
def test_the_search_reaches_its_accuracy(preset, gaussian, student):
    rng = np.random.default_rng(2026)
    for x, floor in (
        (rng.standard_normal((1024, 1024)), gaussian),
        (rng.standard_t(4, (1024, 1024)), student),
    ):
        assert sqnr(x, qa.quantize(x, preset, method="search").dequantize()) >= floor


@pytest.mark.parametrize(
    ("preset", "floors"),
    [("q2_k", (11.73, 10.69, 14.04)), ("q3_k", (16.87, 15.08, 18.22)),
     ("q4_k", (23.1, 21.46, 24.81)), ("q5_k", (29.27, 27.54, 30.7)),
     ("q6_k", (35.45, 33.26, 36.74)), ("iq4_xs", (22.56, 20.8, 23.73)),
     ("cb4_row", (23.97, 23.02, 25.73)), ("q4_1", (23.16, 21.54, 24.67))],
)  # fmt: skip
def test_integer_scales_and_affine_refits_reach_their_accuracy(preset, floors):
    rng = np.random.default_rng(2026)
    gaussian, student = rng.standard_normal((16, 1024)), rng.standard_t(4, (16, 1024))
    cases = (gaussian, None), (student, None), (gaussian, rng.lognormal(0, 1.5, 1024))
    for (x, importance), floor in zip(cases, floors, strict=True):
        y = REFERENCE.roundtrip(x, preset, method="search", importance=importance)
        root = 1 if importance is None else np.sqrt(importance)
        assert sqnr(x * root, y * root) >= floor


@pytest.mark.parametrize("preset", ["iq4_nl", "cb4", "cb4_row", "q2_k", "q6_k", "iq4_xs"])
def test_auto_searches_for_integer_codebooks_and_integer_scales(preset):
    x = normal(8, 64)
    searched = REFERENCE.quantize(x, preset, method="search")
    assert_same_array(REFERENCE.quantize(x, preset), searched)


def test_the_cb4_table_is_frozen():
    table = qa.from_codes(range(16), 1, "cb4", global_scale=1).dequantize()
    assert table.tolist() == [-30, -24, -19, -15, -11, -8, -5, -2, 0, 3, 6, 9, 12, 16, 21, 31]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"importance": np.ones(63)}, ValueError, r"\(63,\).*\(2, 64\)"),
        ({"importance": np.ones((3, 2, 64))}, ValueError, r"\(3, 2, 64\).*\(2, 64\)"),
        ({"importance": [[1], [-2]]}, ValueError, r"importance\[1, 0\] is -2"),
        ({"importance": np.nan}, ValueError, "importance is nan"),
        ({"importance": np.inf}, ValueError, "importance is inf"),
        ({"importance": 1j}, TypeError, "importance must hold real numbers"),
        ({"importance": 1, "method": "peak"}, ValueError, "method='peak'"),
        ({"importance": 1, "scales": 1}, ValueError, "scales rules one out"),
    ],
    ids=lambda value: "",
)
def test_bad_importance_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        qa.quantize(normal(2, 64), "q4_0", **options)


def test_importance_is_left_as_it_was_given():
    importance = np.float32([0, 4] * 32)
    qa.quantize(normal(2, 64), "q4_0", importance=importance)
    assert importance.tolist() == [0, 4] * 32


def heavy_tailed(shape, freedom):
    return np.random.default_rng(0).standard_t(freedom, shape).astype(np.float32)


def least_errors(x, levels, scales, lows=0):
    """Each row's least squared error under any of its `scales`, from sums over sorted values."""
    found = []
    for row, tried, low in zip(np.sort(x).astype(float), scales, lows + 0 * scales, strict=True):
        points = np.sort(tried[:, None] * levels + low[:, None])
        cuts = np.searchsorted(row, (points[:, 1:] + points[:, :-1]) / 2)
        cuts = np.pad(cuts, ((0, 0), (1, 1)), constant_values=(0, len(row)))
        sums = np.diff(np.append(0, row.cumsum())[cuts])
        found.append(row @ row + (points**2 * np.diff(cuts) - 2 * points * sums).sum(1).min())
    return np.array(found)


def shortfall(x, scheme, swept):
    error = ((x.astype(float) - REFERENCE.roundtrip(x, scheme, method="search")) ** 2).sum()
    return 10 * np.log10(error / swept.sum())


@pytest.mark.parametrize("element", NAMES)
@pytest.mark.parametrize(("shape", "freedom"), [((16, 256), 3), ((1, 1 << 14), 4), ((2, 4096), 2)])
def test_long_blocks_are_within_a_fifth_of_a_decibel_of_a_fine_sweep(element, shape, freedom):
    scheme, x = qa.Scheme(element, block=-1), heavy_tailed(shape, freedom)
    x = np.abs(x) if element.startswith("uint") else x
    factors = np.geomspace(0.002, 2.5, 500)
    scales = REFERENCE.quantize(x, scheme, method="peak").scales * np.append(factors, -factors)
    assert shortfall(x, scheme, least_errors(x, element_of(scheme).levels, scales)) < 0.2


@pytest.mark.parametrize("scale", ["e8m0", "e4m3", "bfloat16"])
def test_long_blocks_find_the_best_of_a_coarse_scale_type(scale):
    scheme, x = qa.Scheme("int3", block=-1, scale=scale), heavy_tailed((2, 8192), 4)
    stored = scale_type_of(scheme)
    scales = np.unique(stored.to_float(stored.to_bits(np.geomspace(0.05, 30, 2000))))
    scales = np.tile(np.append(scales, -scales) if stored.signed else scales, (2, 1))
    assert shortfall(x, scheme, least_errors(x, element_of(scheme).levels, scales)) < 0.2


@pytest.mark.parametrize("element", ["uint2", "uint3", "uint4", "uint6"])
@pytest.mark.parametrize(("affine", "centre"), [("zero_point", 0), ("offset", 0), ("offset", 50)])
@pytest.mark.parametrize("skewed", [False, True])
def test_long_affine_blocks_too(element, affine, centre, skewed):
    scheme, x = qa.Scheme(element, block=-1, affine=affine), heavy_tailed((4, 4096), 4)
    x, levels = np.abs(x) if skewed else x, element_of(scheme).levels
    places = levels if affine == "zero_point" else np.linspace(-1, levels[-1], 40)
    factors, places = (a.ravel() for a in np.meshgrid(np.geomspace(0.01, 1.5, 100), places))
    scales = np.ptp(x, axis=1, keepdims=True) / levels[-1] * factors
    assert shortfall(x + centre, scheme, least_errors(x, levels, scales, -places * scales)) < 0.2


def posit(bits, exponent_bits):
    """Its values by code, with 0 for NaR."""

    def value(code, half=2 ** (bits - 1)):
        if code % half == 0:
            return 0.0
        text = format(min(code, 2 * half - code), f"0{bits - 1}b")
        run = len(text) - len(text.lstrip(text[0]))
        rest = text[run + 1 :].ljust(12, "0")
        power = (run - 1 if text[0] == "1" else -run) << exponent_bits
        power += int("0" + rest[:exponent_bits], 2)
        fraction = int(rest[exponent_bits:], 2) / 2 ** (12 - exponent_bits)
        return (-1) ** (code > half) * 2.0**power * (1 + fraction)

    return tuple(map(value, range(2**bits)))


@pytest.mark.parametrize("table", [(8, 2), (8, 1), (8, 0), (6, 1), (5, 2), (4, 1), (4, 0)], ids=str)
@pytest.mark.parametrize("block", [None, -1])
@pytest.mark.parametrize("tails", [3, 100])
def test_the_search_finds_the_scale_of_a_tapered_table(table, block, tails):
    scheme = qa.Scheme(posit(*table), block=block)
    x = np.random.default_rng(0).standard_t(tails, (2, 4096)).astype(np.float32) * 0.02
    swept = max(
        sqnr(x, REFERENCE.roundtrip(x, scheme, scales=scale))
        for scale in 0.02 * 2 ** np.arange(-6, 6, 1 / 16)
    )
    assert sqnr(x, qa.quantize(x, scheme, method="search").dequantize()) > swept - 0.2
    assert sqnr(x, qa.quantize(x, scheme).dequantize()) > swept - 6
