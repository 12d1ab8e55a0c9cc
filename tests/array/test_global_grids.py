"""Grids of global scales and integer scale types, through the constructors and structure."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qarray as qa

from ..support.helpers import assert_same_array, assert_same_bits, normal, varied
from ..support.structure import assert_well_formed, on_reference, operations, quantized_arrays  # noqa: F401

PER_ROW = replace(qa.presets["nvfp4"], global_block=-1)
CODES = np.arange(1024).reshape(2, 512) % 16
TERMS = {"scales": 3, "offsets": 2, "global_scale": [[1, 2], [0, -4]], "global_offset": -0.5}


def q4_k(**changes):
    return qa.from_codes(CODES, scheme="q4_k", **TERMS | changes)


def test_each_value_decodes_under_its_own_global_terms():
    q = q4_k()
    want = CODES * 3 * np.repeat(TERMS["global_scale"], 256, 1) - 1
    np.testing.assert_array_equal(q.dequantize(), want)
    assert_same_bits(q.global_scale, np.float32(TERMS["global_scale"]))
    assert_same_bits(q.global_offset, np.full((2, 2), -0.5, np.float32))
    assert_same_bits(q.T.global_scale, q.global_scale.T)
    assert not q.global_scale.flags.writeable
    assert q.bits_per_value == 4.625


@pytest.mark.parametrize("global_type", ["float32", "float16"])
def test_without_a_global_block_the_terms_are_float32_scalars(global_type):
    scheme = replace(qa.presets["q4_k"], global_block=None, global_type=global_type)
    for x in normal(3, 64), normal(0, 64):
        q = qa.quantize(x, scheme)
        assert type(q.global_scale) is type(q.global_offset) is np.float32
    assert qa.quantize(normal(3, 64), "nvfp4").global_offset is None


def test_an_empty_array_has_an_empty_grid():
    q = qa.quantize(normal(0, 512), "q4_k")
    assert q.global_scale.shape == q.global_offset.shape == (0, 2)


def test_bytes_are_numbers_under_an_integer_scale_type():
    q = qa.from_codes(np.ones(32, int), np.int8([-128, 127]), "q6_k", global_scale=1)
    assert q.dequantize()[::16].tolist() == [-128, 127]
    assert_same_array(q4_k(scales=np.uint8(3)), q4_k())


def test_quantize_rounds_supplied_terms_to_their_types():
    q = qa.quantize(normal(2, 256), "q6_k", scales=2.6, global_scale=[[0.1], [-0.3]])
    assert set(q.scales.ravel()) == {3}
    assert_same_bits(q.global_scale, np.float16([[0.1], [-0.3]]).astype(np.float32))


def test_a_supplied_grid_follows_the_packed_axis():
    x, grid = normal(32, 3), np.float32([[0.01, 0.02, 0.04]])
    q = qa.quantize(x, PER_ROW, axis=0, global_scale=grid)
    for i in range(3):
        want = qa.quantize(x[:, i], "nvfp4", global_scale=grid[0, i])
        assert_same_bits(q.dequantize()[:, i], want.dequantize())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": 64}, r"scales\[0, 0\] is 64.*0 to 63"),
        ({"scales": 1.5}, "scales.* is 1.5.*an integer"),
        ({"offsets": -1}, "offsets.* is -1.*0 to 63"),
        ({"global_scale": [1, 2]}, r"global_scale has shape \(2,\).*\(2, 2\).*global block"),
        ({"global_scale": 0.1}, "global_scale.*float16 holds exactly"),
        ({"global_scale": 1e5}, "global_scale.* is 100000.*global_type='float32'"),
        ({"global_scale": 1e-9}, "global_scale.* is 1e-09.*global_type='float32'"),
        ({"global_offset": np.nan}, "global_offset.* is nan"),
        ({"global_offset": None}, "only one was given; pass both"),
    ],
)
def test_a_bad_term_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        q4_k(**changes)


@pytest.mark.parametrize(
    ("scheme", "terms", "message"),
    [
        ("q6_k", {"global_scale": 1, "global_offset": 1}, "q6_k has none"),
        ("nvfp4", {"global_scale": [[1], [2]]}, "give the scheme a global_block"),
        (PER_ROW, {"global_scale": [[1], [-2]]}, r"global_scale\[1, 0\] is -2.*positive"),
        ("q4_k", {"global_scale": -1, "global_offset": 1}, "no uint6 scale can undo its sign"),
        ("q6_k", {"global_scale": 1, "scales": np.nan}, "scales.* is nan"),
    ],
)
def test_quantize_names_a_term_that_does_not_suit_the_scheme(scheme, terms, message):
    with pytest.raises(ValueError, match=message):
        qa.quantize(normal(2, 256), scheme, **terms)


def test_an_offset_that_overflows_is_refused():
    scheme = replace(qa.presets["q4_k"], global_type="float32")
    with pytest.raises(ValueError, match=r"global_offset \* offsets\[0, 0\] is inf"):
        qa.from_codes(CODES, scheme=scheme, **TERMS | {"global_offset": 3e38})


def test_stacking_gives_each_expert_its_global_scale():
    experts = [qa.quantize(10**i * normal(4, 32, seed=i), "nvfp4") for i in range(3)]
    stack = np.stack(experts)
    assert stack.global_scale.tolist() == [[[q.global_scale]] for q in experts]
    assert stack.nbytes == sum(q.nbytes for q in experts)
    x = np.stack([10**i * normal(4, 32, seed=i) for i in range(3)])
    assert_same_array(qa.quantize(x, stack.scheme), stack)


@pytest.mark.parametrize("axis", [0, 1])
def test_scalars_and_grids_join_exactly_even_inside_blocks(axis):
    pieces = [qa.quantize(varied(6, 40), "nvfp4"), qa.quantize(99 * varied(6, 40), PER_ROW)] * 2
    joined = np.concatenate(pieces, axis)
    assert_well_formed(joined)
    assert_same_bits(joined.dequantize(), np.concatenate([q.dequantize() for q in pieces], axis))


def test_an_index_that_cuts_global_blocks_shrinks_them():
    q = q4_k()
    assert q[:, 256:].scheme == q.scheme
    assert q[:, 192:].scheme == replace(q.scheme, global_block=64)
    assert q[0, 192:].global_scale.tolist() == [1, 2, 2, 2, 2]


@given(quantized_arrays(), st.data())
def test_any_derived_array_is_rebuilt_from_its_attributes_and_from_its_pickle(q, data):
    function, *arguments = data.draw(operations(q.shape))
    if isinstance(derived := function(q, *arguments), qa.QuantizedArray) and derived.size:
        q = derived
    names = "scales scheme axis dtype global_scale global_offset zero_points offsets"
    options = {name: getattr(q, name) for name in names.split()}
    if q.size:
        assert_same_bits(qa.from_codes(q.codes(), **options).dequantize(), q.dequantize())
    assert_same_array(pickle.loads(pickle.dumps(q)), q)


def test_explain_and_the_html_view_show_both_global_terms():
    lines = repr(q4_k().explain((1, 261))).splitlines()
    assert "global scale  global_scale[1, 1] = -4.0" in lines
    assert "global offset global_offset[1, 1] = -0.5" in lines
    assert lines[-1].endswith("5.0 * (3.0 * -4.0) + 2.0 * -0.5 = -61.0 in float32")
    assert "float16, grid 2 × 2, each with its global offset" in q4_k()._repr_html_()


def test_clipping_is_judged_under_each_blocks_own_global_terms():
    x = normal(8, 512) * np.logspace(-2, 2, 8, dtype=np.float32)[:, None]
    for row in qa.compare(x, ["q4_k", "q6_k", "cb4_row"], method="ceil").values():
        assert row.clipped < 0.01
