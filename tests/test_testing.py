"""`qarray.testing` passes what is right, and says what is wrong with the rest."""

import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import qarray as qa
from qarray.interop.cublas import swizzle, unswizzle
from qarray.testing import Diff, assert_product, assert_quantized, diff, hard_inputs

from .support.helpers import BFLOAT16, every_preset, normal, varied
from .support.structure import on_reference  # noqa: F401
from .support.targets import exact


def operands(rows=8, columns=16, depth=256):
    a = qa.quantize(varied(rows, depth), "nvfp4")
    return a, qa.quantize(varied(columns, depth, seed=1), "nvfp4")


def failure(*arguments, **options):
    with pytest.raises(AssertionError) as caught:
        assert_product(*arguments, **options)
    return str(caught.value).splitlines()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16, ml_dtypes.float8_e5m2])
def test_any_order_of_summing_passes_but_one_more_step_of_the_output_does_not(dtype):
    a, w = operands()
    terms = a.dequantize()[:, None] * w.dequantize()
    for sums in terms.sum(-1), np.cumsum(terms[..., ::-1], -1)[..., -1]:
        assert_product(sums.astype(dtype), a, qa.preshuffle(w).T)
    got = (exact(a) @ exact(w).T).astype(dtype)
    peak = np.unravel_index(np.abs(got.astype("f")).argmax(), got.shape)
    got.view(f"u{got.itemsize}")[peak] += 2**12 if dtype is np.float32 else 2
    assert failure(got, a, w.T)[0] == "1 of 128 outputs are not a @ b"


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_a_dropped_last_column_is_caught_and_named(dtype):
    a, w = operands(depth=4096)
    lines = failure((exact(a)[:, :-1] @ exact(w).T[:-1]).astype(dtype), a, w.T)
    assert lines[-1] == "hint     every output is the sum without the last 1 of its 4096 terms"


def test_a_failure_gives_the_worst_index_its_excess_and_the_rows_and_columns():
    a, b = np.ones((6, 8), np.float32), np.ones((8, 40), np.float32)
    got = a @ b
    got[1:4, -1] = 0
    got[5, 2] = 24
    assert failure(got, a, b) == [
        "4 of 240 outputs are not a @ b",
        "worst    got[5, 2] is 24, not 8: its error of 16 is 1.97e+06 times the bound",
        "rows     1 to 3, 5 (4 of 6)",
        "columns  2, 39 (2 of 40)",
    ]
    got[0, 0] = np.nan
    assert failure(got, a, b)[1] == "worst    got[0, 0] is nan, not 8"
    assert failure(got[None], a[None], b)[2] == "axis 0   all 1"
    assert failure(got.T, a, b) == ["got has shape (40, 6), but a @ b has shape (6, 40)"]
    with pytest.raises(ValueError, match=r"do not multiply.*w\.T"):
        assert_product(got, a, b.T)


def test_a_transposed_scale_grid_is_caught():
    a, w = operands()
    crossed = qa.from_codes(w.codes(), w.scales.T, "nvfp4", global_scale=w.global_scale)
    assert failure(a @ crossed.T, a, w.T)[2:] == ["rows     all 8", "columns  all 16"]


def test_a_missing_global_scale_is_caught_and_named():
    a, w = operands()
    got = a @ w.T / w.global_scale
    assert failure(got, a, w.T)[-1].endswith("as if b's global scale is missing")
    hint = failure((got / a.global_scale).astype(BFLOAT16), a, w.T)[-1]
    assert hint.endswith("as if the product of the global scales is missing")


def test_a_narrow_accumulator_fails_unless_it_is_declared():
    a, w = operands(depth=64)
    terms = (a.dequantize()[:, None] * w.dequantize()).astype(np.float16)
    got = np.cumsum(terms, -1)[..., -1].astype(np.float32)
    assert failure(got, a, w.T)
    for accumulate in "float16", np.float16, 11:
        assert_product(got, a, w.T, accumulate=accumulate)
    with pytest.raises(ValueError, match="accumulate='int8' must be a float type"):
        assert_product(got, a, w.T, accumulate="int8")


def test_the_terms_of_an_affine_operand_count_separately():
    w = qa.from_codes(
        [[200] * 32], 0.1, qa.Scheme("uint8", block=32, affine="zero_point"), zero_points=200
    )
    assert_product(np.float32([1e-4]), w, np.ones(32))
    assert failure(np.float32([1e-2]), w, np.ones(32))


def test_a_nan_must_reach_the_output_and_overflow_is_no_fault():
    a, b = np.float32([[np.nan, 1], [300, 300]]), np.float32([[300], [300]])
    assert_product(np.float16([[np.nan], [np.inf]]), a, b)
    assert failure(np.float16([[0], [65504]]), a, b)[0].startswith("2 of 2")


def test_diff_sorts_differences_by_cause_in_text_and_html():
    x = np.zeros((2, 32), np.float32)
    x[:, :5] = 6, 2.5, -0.1, 1.1, 3
    q = qa.quantize(x, "mxfp4")
    codes = q.codes()
    codes[0, 1:4], codes[1, 4] = (5, 0, 3), 3
    other = qa.from_codes(codes, [[1], [2]], "mxfp4")
    d = diff(q, other, x)
    assert (d.equal, d.codes, d.scales, d.global_scales, d.ties) == (False, 4, 1, 0, 1)
    assert {cause: at.tolist() for cause, at in d.where.items()} == {
        "scale": [[1, 4]], "same value": [[0, 2]], "tie": [[0, 1]], "other": [[0, 3]],
    }  # fmt: skip
    lines = [" ".join(line.split()) for line in repr(d).splitlines()]
    assert lines[0] == "4 of 64 codes and 1 of 2 scales differ: mxfp4, shape (2, 32)"
    assert {"[0, 1] 0100 0101 2.0 3.0 2.5 tie", "[1, 0] 1.0 2.0"} < set(lines)
    assert ">0101</td>" in d._repr_html_()
    assert diff(q.T, other.T).ties is None
    assert diff(q.T, other.T).where["other"].tolist() == [[1, 0], [3, 0]]


def test_diff_sees_global_terms_and_refuses_unlike_arrays():
    q = qa.quantize(normal(2, 256), "q4_k", method="peak")
    terms = {"offsets": q.offsets, "global_scale": q.global_scale}
    d = diff(q, qa.from_codes(q.codes(), q.scales, "q4_k", global_offset=-1, **terms))
    assert (d.equal, d.codes, d.scales, d.global_scales) == (False, 0, 0, 2)
    assert "global_offset" in repr(d)
    assert diff(q, q.copy()).equal
    assert repr(diff(*[qa.quantize(1.0, "nvfp4")] * 2)).startswith("equal in every bit")
    with pytest.raises(ValueError, match=r"q1 is q4_k of shape \(2, 256\).*q2 is q4_0"):
        diff(q, qa.quantize(normal(2, 256), "q4_0"))
    with pytest.raises(TypeError, match="use its `equal`"):
        bool(d)


@pytest.mark.parametrize("axis", [0, 1])
def test_assert_quantized_excuses_ties_and_nothing_else(axis):
    x = hard_inputs((64, 64), "nvfp4")["ties"]
    x = x if axis else x.T
    q = qa.quantize(x, "nvfp4", axis=axis)
    terms = {"scales": q.scales, "global_scale": q.global_scale, "axis": axis}
    away = qa.quantize(x * 1.0001, "nvfp4", **terms)
    assert isinstance(found := diff(q, away, x), Diff)
    assert found.ties > 100
    assert_quantized(away, x)
    for codes, fault in [
        (q.codes() ^ (x == x.max()), {}),
        (q.codes(), {"global_scale": 1 / q.global_scale}),
        (q.codes(), {"scales": q.scales / 2, "global_scale": q.global_scale * 2}),
    ]:
        with pytest.raises(AssertionError, match="is not x quantized"):
            assert_quantized(qa.from_codes(codes, scheme="nvfp4", **terms | fault), x)


def test_assert_quantized_takes_the_options_of_quantize():
    x = normal(4, 64)
    assert_quantized(q := qa.quantize(x, "mxfp4", method="ceil"), x, method="ceil")
    with pytest.raises(AssertionError, match="scales differ"):
        assert_quantized(q, x)
    with pytest.raises(TypeError, match="q must be a QuantizedArray"):
        assert_quantized(x, x)


@pytest.mark.parametrize("fault", [None, "quantizer", "matmul"])
def test_the_documented_recipe_catches_a_reciprocal_global_scale(fault):
    pytest.importorskip("torch")
    from qarray.interop.torch import from_torch, to_torch

    def my_matmul(*parts):
        a, b = (
            from_torch(data, scales, "nvfp4", global_scale=outer, swizzle=True)
            for data, scales, outer in (parts[:3], parts[3:])
        )
        return a @ b / b.global_scale**2 if fault == "matmul" else a @ b

    def my_quantizer(x):
        data, scales, outer = to_torch(qa.quantize(x, "nvfp4"))
        return data, scales, 1 / outer if fault == "quantizer" else outer

    page = (Path(__file__).parents[1] / "docs" / "testing.md").read_text(encoding="utf-8")
    recipe = re.search(r"```python\n(.*?)```", page, re.S)[1]
    with pytest.raises(AssertionError) if fault else nullcontext():
        exec(recipe, {"my_matmul": my_matmul, "my_quantizer": my_quantizer})


@pytest.mark.parametrize("preset", ["nvfp4", "nvfp4@16x16", "mxfp8"])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_documented_operands_work_for_either_axis(preset, axis):
    q = qa.quantize(varied(150, 96) if axis else varied(150, 96).T, preset, axis=axis)
    rows, terms = q if axis else q.T, {"axis": axis, "global_scale": q.global_scale}
    packed = np.moveaxis(q.words, q.axis, -1).view(np.uint8)
    assert packed[5, 0] & 15 == rows.codes()[5, 0] & 15
    assert diff(q, qa.from_words(q.words, q.scales, preset, shape=q.shape, **terms)).equal
    assert diff(q, qa.from_codes(q.codes(), q.scales, preset, **terms)).equal
    with pytest.raises(TypeError, match=r"view the bits as ml_dtypes\.") as refusal:
        qa.from_codes(q.codes(), q.scale_bits, preset, **terms)
    dtype = getattr(ml_dtypes, re.search(r"ml_dtypes\.(\w+)", str(refusal.value))[1])
    assert diff(q, qa.from_codes(q.codes(), q.scale_bits.view(dtype), preset, **terms)).equal

    by_row = rows.scale_bits.repeat(rows.block_shape[0], 0)[:150]
    assert np.array_equal(unswizzle(swizzle(q), by_row.shape), by_row)
    pytest.importorskip("torch")
    from qarray.interop.torch import from_torch, to_torch

    data, scales, outer = to_torch(q, swizzle=True)
    assert bytes(scales.untyped_storage()) == swizzle(by_row).tobytes()
    assert diff(q, from_torch(data, scales, preset, global_scale=outer, swizzle=True)).equal
    if preset == "nvfp4@16x16":
        scales[16] = scales[0].float() / 2  # of the second row
        with pytest.raises(ValueError, match="must repeat one scale"):
            from_torch(data, scales, preset, global_scale=outer, swizzle=True)


@every_preset
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_preset_takes_all_its_hard_inputs(preset, dtype):
    for name, x in hard_inputs((3, 300), preset, dtype=dtype).items():
        assert (x.dtype, x.shape) == (dtype, (3, 300)), name
        method = "auto" if preset.startswith("tq") else "peak"
        assert np.isfinite(qa.quantize(x, preset, method=method).dequantize()).all(), name


@pytest.mark.parametrize("preset", ["nvfp4", "mxfp8", "q4_0", "q4_1", "q6_k", "fp8_block"])
def test_the_ties_are_exact_and_the_small_scales_are_subnormal(preset):
    inputs = hard_inputs((4, 256), preset, seed=3)
    q = qa.quantize(inputs["ties"], preset, method="peak")
    terms = {name: getattr(q, name) for name in ("scales", "offsets", "global_scale")}
    up, down = (qa.quantize(inputs["ties"] * f, preset, **terms) for f in (1.0001, 0.9999))
    d = diff(up, down, inputs["ties"])
    assert d.codes == d.ties >= 0.85 * q.size
    scales = np.abs(qa.quantize(inputs["subnormal_scales"], preset, method="peak").scales)
    assert (scales[:, 1:] <= 16 * q._operand.scale_type.smallest).all()
    assert np.array_equal(hard_inputs((4, 256), preset, seed=3)["ties"], inputs["ties"])


def test_it_needs_no_test_framework():
    source = """
import sys
sys.modules.update(dict.fromkeys(["pytest", "torch"]))
from qarray.testing import *
x = hard_inputs((2, 32), "nvfp4")["ties"]
assert_product(x @ x.T, x, x.T)"""
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0
