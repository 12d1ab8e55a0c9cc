"""The layouts of other tools' kernels, in memory."""

import numpy as np
import pytest

import qarray as qa
from qarray.interop.packing import pack, unpack

from ..support.helpers import GOLDEN, assert_same_array, assert_same_bits, needs_golden, normal

LAYOUTS = [
    ("gptq", 2),
    ("gptq", 3),
    ("gptq", 4),
    ("gptq", 8),
    ("awq", 4),
    ("marlin", 4),
    ("marlin", 8),
]


def weights(element="int4", block=32, affine=None):
    scheme = qa.Scheme(element, block=block, scale="float16", affine=affine)
    return qa.quantize(normal(128, 96).astype(np.float16), scheme)


@pytest.mark.parametrize(("layout", "bits"), LAYOUTS)
@pytest.mark.parametrize(
    ("element", "affine"), [("int", None), ("uint", "zero_point"), ("int", "zero_point")]
)
@pytest.mark.parametrize("block", [48, -1])
def test_unpack_gives_the_same_bits(layout, bits, element, affine, block):
    q = weights(f"{element}{bits}", block, affine)
    assert_same_array(unpack(pack(q, layout), layout, q.scheme, shape=q.shape), q)


@pytest.mark.parametrize("layout", ["gptq", "awq", "marlin"])
def test_the_tensors_stay_on_the_device(target, layout):
    q = target.put(weights())
    tensors = pack(q, layout)
    assert {type(array) for array in tensors.values()} == {type(q.words)}
    assert_same_array(target.get(unpack(tensors, layout, q.scheme, shape=q.shape)), weights())


@needs_golden
@pytest.mark.parametrize("layout", ["gptq", "awq"])
def test_the_real_tools_tensors(layout):
    golden = np.load(GOLDEN / f"{layout}_int4.npz")
    theirs = {"qweight": golden["codes"], "qzeros": golden["zero_points"]}
    theirs["scales"] = golden["scales"].astype(np.float16)
    theirs |= {name: golden[name] for name in {"g_idx"} & set(golden)}
    scheme = qa.Scheme("uint4", block=64, scale="float16", affine="zero_point")
    q = unpack(theirs, layout, scheme, shape=(32, 256))
    np.testing.assert_array_equal(q.dequantize(), golden["dequantized"])
    ours = pack(q, layout)
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_same_bits(ours[name], theirs[name])


def test_each_marlin_lane_reads_its_mma_fragments_and_their_scales():
    q = weights()
    tensors, codes = pack(q, "marlin"), q.codes()
    stored = tensors["B"].reshape(6, 2, 32, 4)  # in's tile, out's tile, lane, fragment
    for down, across, lane, fragment in np.ndindex(stored.shape):
        for half, in_half, pair in np.ndindex(2, 2, 2):
            row = 64 * across + 16 * fragment + 8 * half + lane // 4
            column = 16 * down + 8 * in_half + 2 * (lane % 4) + pair
            field = stored[down, across, lane, fragment] >> 16 * pair + 8 * half + 4 * in_half & 15
            scale = tensors["s"][down // 2, 64 * across + 8 * (lane // 4) + 2 * fragment + half]
            assert (field - 8, scale) == (codes[row, column], q.scales[row, column // 32])


def with_tensors(change):
    q = weights("uint4", affine="zero_point")
    return unpack(pack(q, "gptq") | change, "gptq", q.scheme, shape=q.shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack(weights(), "exl2"), "unknown layout 'exl2'"),
        (lambda: pack(weights("nf4"), "gptq"), "gptq cannot hold"),
        (lambda: pack(weights("int8"), "awq"), "integers of 4 bits"),
        (lambda: pack(weights().T, "awq"), "or its transpose"),
        (lambda: pack(weights()[:96], "marlin"), "multiple of 64"),
        (lambda: pack(abs_weights(), "gptq"), "stores it less one"),
        (lambda: with_tensors({"g_idx": np.arange(96) % 3}), "act-order"),
        (lambda: with_tensors({"scales": np.ones((3, 128))}), "is float64 of shape"),
        (lambda: with_tensors({"scales": np.full((3, 128), np.nan, "f2")}), "NaN"),
        (lambda: unpack({}, "awq", "q4_0", shape=(8, 32)), "lacks 'scales'"),
        (
            lambda: unpack(pack(abs_weights(), "awq"), "awq", "q4_0", shape=(8, 32)),
            "use affine='zero_point'",
        ),
    ],
)
def test_what_a_layout_cannot_hold_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def abs_weights():
    return qa.quantize(np.abs(normal(8, 32)), weights("uint4", affine="zero_point").scheme)
