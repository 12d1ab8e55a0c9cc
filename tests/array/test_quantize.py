"""What `quantize` and `dequantize` accept, and how they refuse the rest."""

import numpy as np
import pytest

import qarray as qa

from ..support.helpers import (
    BFLOAT16,
    assert_same_array,
    assert_same_bits,
    every_preset,
    normal,
    varied,
)

AFFINE = qa.Scheme("uint4", block=32, affine="zero_point")


@pytest.mark.parametrize("preset", ["q4_0", "nvfp4", "fp8_block"])
def test_any_layout_or_type_counts_as_its_contiguous_float32_copy(preset):
    x = np.rint(varied(70, 96) * 9) + np.float32(0)  # integers have no -0.0
    frozen = x.copy()
    frozen.flags.writeable = False
    unaligned = np.empty(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    unaligned[...] = x
    forms = [np.asfortranarray(x), x.astype(">f4"), frozen, unaligned, x.tolist(), memoryview(x)]
    for form in [*forms, x.astype(np.int64), x.astype(np.longdouble)]:
        assert_same_array(qa.quantize(form, preset), qa.quantize(x, preset))


def test_big_endian_float16_is_still_float16():
    x = normal(3, 40).astype(np.float16)
    assert_same_array(qa.quantize(x.astype(">f2"), "q4_0"), qa.quantize(x, "q4_0"))


def test_cpu_torch_tensors_work():
    torch = pytest.importorskip("torch", reason="torch is not installed")
    x = normal(4, 64)
    tensor = torch.tensor(x, requires_grad=True)
    assert_same_array(qa.quantize(tensor.T, "q4_0"), qa.quantize(x.T, "q4_0"))
    assert_same_array(
        qa.quantize(tensor.bfloat16(), "q4_0"), qa.quantize(x.astype(BFLOAT16), "q4_0")
    )


@every_preset
@pytest.mark.parametrize("shape", [(0,), (0, 32), (3, 0), (2, 0, 5)])
def test_empty_arrays_work(preset, shape):
    q = qa.quantize(np.zeros(shape), preset)
    assert q.dequantize().shape == q.codes().shape == q.T.shape[::-1] == shape
    assert q.words.size == 0


def test_a_scalar_works():
    q = qa.quantize(-2.0, "q4_0")
    assert (q.shape, q.ndim, q.size, q.nbytes, q.scales.shape) == ((), 0, 1, 6, ())
    assert (q.codes(), q.dequantize(), q.T.dequantize()) == (-8, -2, -2)
    assert qa.quantize(-2.0, "q4_0", scales=1).codes() == -2


def test_an_array_neither_aliases_its_inputs_nor_can_be_changed():
    x, scales, points = normal(2, 64), np.ones((2, 2), np.float32), np.full((2, 2), 7, np.uint8)
    q = qa.quantize(x, AFFINE, scales=scales, zero_points=points)
    before = q.dequantize()
    x[:], scales[:], points[:] = 0, 0, 0
    q.codes()[:] = 0
    for stored in q.words, q.scales, q.scale_bits, q.zero_points, q.T.words:
        with pytest.raises(ValueError, match="read-only"):
            stored[0] = 1
    with pytest.raises(AttributeError):
        q.words = None
    assert_same_bits(q.dequantize(), before)


def test_transposes_are_views_whose_scheme_follows():
    q = qa.quantize(varied(3, 8, 64), qa.Scheme("int4", block=(4, 32)))
    for view, axes in (q.T, (2, 1, 0)), (q.mT, (0, 2, 1)), (q.transpose(1, -1, 0), (1, 2, 0)):
        assert np.shares_memory(view.words, q.words)
        assert_same_bits(view.dequantize(), q.dequantize().transpose(axes))
        assert_same_array(
            qa.from_codes(view.codes(), view.scales, view.scheme, axis=view.axis), view
        )
    with pytest.raises(ValueError, match="each axis"):
        q.transpose(0, 0, 1)
    with pytest.raises(ValueError, match="2 or more"):
        _ = qa.quantize([1.0], "q4_0").mT


def test_the_first_non_finite_value_is_named_in_the_callers_axes():
    x = np.zeros((3, 40, 900))
    x[1, 39, 7], x[2, 0, 0] = 1e300, np.nan
    with pytest.raises(ValueError, match=r"1e\+300 at index \(1, 39, 7\)"):
        qa.quantize(x, "q4_0", axis=0)


def test_an_unsigned_element_refuses_negative_input():
    scheme, x = qa.Scheme("uint4", block=32), np.float32([[1, 2], [3, -4]])
    with pytest.raises(ValueError, match=r"-4.0 at index \(1, 1\).*affine"):
        qa.quantize(x, scheme)
    unchecked = qa.quantize(x, scheme, check_finite=False).dequantize()
    assert np.isnan(unchecked).tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize("method", ["peak", "ceil"])
def test_underflow_warns_only_when_even_the_largest_scale_is_lost(method):
    x = normal(2, 32) * np.float32(1e-9)
    with pytest.warns(RuntimeWarning, match="scale='float32'.*global scale") as caught:
        qa.quantize(x, "q4_0", method=method)
    assert caught[0].filename == __file__
    qa.quantize(x, "q4_0", method=method, check_finite=False)
    x[0, 0] = 1
    qa.quantize(x, "q4_0", method=method)


@pytest.mark.parametrize(
    "x",
    [np.ones(4, complex), np.array([1.0, None]), ["1.0"], np.ma.masked_array([1.0, 2.0], [0, 1]),
     np.zeros(2, "f4,f4"), np.array(["2026"], "M8[Y]"), None, {1: 2}],
    ids=repr,
)  # fmt: skip
def test_input_that_is_not_plain_real_numbers_is_a_type_error(x):
    with pytest.raises(TypeError, match=r"^x "):
        qa.quantize(x, "q4_0")


@pytest.mark.parametrize(
    ("scheme", "options", "error", "message"),
    [
        ("q40", {}, ValueError, "unknown scheme 'q40': did you mean 'q4_0'"),
        (4, {}, TypeError, "scheme must be"),
        ("q4_0", {"method": "peek"}, ValueError, "did you mean 'peak'"),
        ("q4_0", {"axis": 2}, ValueError, "axis=2.*-2 to 1"),
        ("q4_0", {"axis": 1.0}, TypeError, "axis must be an integer"),
        ("q4_0", {"scales": np.ones(2)}, ValueError, r"scales has shape \(2,\).*\(2, 2\)"),
        ("q4_0", {"scales": [[1, 1], [1, np.inf]]}, ValueError, r"scales\[1, 1\] is inf"),
        ("q4_0", {"scales": 1e6}, ValueError, "65504.*global scale"),
        ("mxfp4", {"scales": 0}, ValueError, "positive"),
        ("nvfp4", {"scales": -1, "global_scale": 1}, ValueError, "never negative"),
        ("nvfp4", {"global_scale": 0}, ValueError, "global_scale is 0"),
        ("nvfp4", {"global_scale": [1, 2]}, ValueError, "global_scale has shape"),
        ("nvfp4", {"global_scale": 1e-9}, ValueError, "larger global_scale"),
        ("q4_0", {"scales": 1, "zero_points": 1}, ValueError, "affine='zero_point'"),
        (AFFINE, {"scales": 1, "offsets": 1}, ValueError, "affine='offset'"),
        (AFFINE, {"zero_points": 1}, ValueError, "pass scales too"),
        (AFFINE, {"scales": 1, "zero_points": 16}, ValueError, "is 16.*0 to 15"),
        (AFFINE, {"scales": 1, "zero_points": 1.5}, ValueError, "is 1.5.*integer"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named_with_its_value(scheme, options, error, message):
    with pytest.raises(error, match=message):
        qa.quantize(normal(2, 64), scheme, **options)


def test_a_given_scale_may_not_round_a_finite_value_to_infinity():
    with pytest.raises(ValueError, match="given scales"):
        qa.quantize(np.float16([65504]), "q4_0", scales=40000)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"out": np.empty((2, 63), "f4")}, ValueError, r"\(2, 63\).*\(2, 64\)"),
        ({"out": np.empty((2, 64), "i4")}, TypeError, "int32"),
        ({"out": np.empty((2, 64), ">f4")}, TypeError, "out's dtype"),
        ({"out": np.broadcast_to(np.float32(0), (2, 64))}, ValueError, "read-only"),
        ({"out": [0.0]}, TypeError, "out must be"),
        ({"out": np.empty((2, 64), "f4"), "dtype": "float16"}, ValueError, "only one"),
        ({"dtype": "flaot32"}, ValueError, "did you mean 'float32'"),
    ],
    ids=lambda value: "",
)
def test_dequantize_refuses_a_bad_output(options, error, message):
    with pytest.raises(error, match=message):
        qa.dequantize(qa.quantize(normal(2, 64), "q4_0"), **options)
