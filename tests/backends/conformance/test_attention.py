"""Attention, against exact softmax over the values that the formula gives."""

import numpy as np
import pytest

import qarray as qa
from qarray._ops import plans

from ...support.helpers import BFLOAT16, normal, varied
from ...support.targets import REFERENCE, exact


def attend(target, query, keys, values, mask=None, **options):
    with target.serving():
        arrays = map(target.put, (query, keys, values))
        mask = None if mask is None else target.put(mask)
        return target.get(qa.attention(*arrays, mask=mask, **options))


@np.errstate(all="ignore")
def check(target, query, keys, values, mask=None, causal=False, scale=None):
    got = attend(target, query, keys, values, mask, causal=causal, scale=scale)
    q, (queries, width), length = exact(query), query.shape[-2:], keys.shape[-2]
    k, v = (exact(x).repeat(q.shape[-3] // x.shape[-3], -3) for x in (keys, values))
    added = np.zeros((queries, length))
    if causal:
        added[np.arange(length) > np.arange(queries)[:, None] + length - queries] = -np.inf
    if mask is not None:
        added = added + (np.where(mask, 0, -np.inf) if mask.dtype == bool else exact(mask))
    scale = width**-0.5 if scale is None else scale
    scores = scale * q @ k.mT + added
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    want = np.nan_to_num(weights / weights.sum(-1, keepdims=True)) @ v
    sizes = np.where(added > -np.inf, abs(scale) * abs(q) @ abs(k).mT + abs(added), 0)
    largest = sizes.max(-1, keepdims=True)
    bound = 2.0**-23 * ((width + 8) * largest + length + 32) * abs(v).max(-2, keepdims=True)
    assert (got.shape, got.dtype) == (want.shape, np.float32)
    assert (abs(got - want) <= bound).all()
    if largest.max() < 100:  # the bound is for the worst case, and roundings add up at random
        assert np.linalg.norm(got - want) <= 4e-6 * np.linalg.norm(want)
    return got


def cache(scheme, *shape, **options):
    arrays = varied(*shape, seed=1) / 4, varied(*shape, seed=2)
    return [REFERENCE.quantize(x, scheme, **options) for x in arrays]


@pytest.mark.parametrize(
    ("scheme", "width"),
    [
        ("q8_0", 128), ("q4_0", 80), ("nvfp4", 64), ("q4_k", 288), ("fp8_block", 160),
        ("int8_tensor", 7), (qa.Scheme("uint3", block=24, affine="zero_point"), 50),
        (qa.Scheme("nf4", block=(2, 3, 16), two_level=True, global_block=(2, 9, 32)), 64),
    ],
    ids=str,
)  # fmt: skip
def test_any_scheme_and_width(target, scheme, width):
    check(target, normal(2, 6, 1, width), *cache(scheme, 2, 3, 150, width))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("group", "queries", "length"),
    [(1, 1, 1), (4, 1, 33), (7, 1, 1100), (1, 5, 3), (3, 3, 97), (2, 45, 200), (4, 70, 1030)],
)
def test_any_number_of_queries_and_keys(target, group, queries, length, causal):
    check(target, normal(2 * group, queries, 32), *cache("q8_0", 2, length, 32), causal=causal)


@pytest.mark.parametrize("queries", [2, 20])
@pytest.mark.parametrize("dtype", [bool, np.float32, np.float16, np.float64])
def test_masks_broadcast_and_a_query_that_sees_nothing_gives_zeros(target, queries, dtype):
    query, stacks = normal(3, 4, queries, 32), cache("q8_0", 3, 2, 1050, 32)
    for shape in (3, 1, 1, 1050), (4, queries, 1050), (queries, 1), (1050,), ():
        given = np.asarray(normal(*shape, seed=3))
        mask = given > -0.5 if dtype is bool else np.where(given > -0.5, given, -np.inf)
        check(target, query, *stacks, np.asfortranarray(mask, dtype).reshape(shape), causal=True)
    mask = np.ones((3, 1, 1, 1050), dtype)
    mask[1], mask[2, ..., :700] = (False, False) if dtype is bool else (-np.inf, -np.inf)
    got = check(target, query, *stacks, mask)
    assert not got[1].any() and got[2].all()


def test_dense_strided_and_broadcast_operands(target):
    keys, values = cache("q8_0", 2, 40, 32)
    query = normal(5, 3, 4, 32).transpose(0, 2, 1, 3)
    check(target, query.astype(BFLOAT16), keys, normal(5, 2, 40, 19).astype(np.float16))
    check(target, query[:1], normal(5, 2, 80, 32)[:, :, ::2], values[::-1, ::-1], scale=-0.3)
    check(target, np.asfortranarray(query, np.float64), keys, values)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_cache_that_is_packed_along_another_axis(target, axis):
    stacks, mask = cache("q8_0", 2, 2100, 8, axis=axis), normal(4, 3, 2100, seed=4)
    check(target, normal(4, 3, 8), *stacks, mask, causal=True)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("queries", [1, 20])
def test_huge_scores_and_values_give_finite_results(target, queries, axis):
    query, x = normal(2, queries, 32), normal(2, 1100, 32, seed=1)
    for asked, size in (1e4, 1), (1e30, 1e30), (1, 5e37), (1e-30, 1e30):
        keys = REFERENCE.quantize(x * np.float32(size), "int8_b32", axis=axis)
        got = check(target, query * np.float32(asked), keys, keys)
        if asked * size > 1e9:  # so one key takes all the weight
            best = (exact(query) @ exact(keys).mT).argmax(-1)
            np.testing.assert_allclose(got, exact(keys)[[[0], [1]], best], rtol=1e-6)
    big = REFERENCE.quantize(np.abs(x) * np.float32(5e37), "int8_b32", axis=axis)
    check(target, 0 * query, big, big)
    lowest = np.full(1100, np.finfo(np.float32).min)
    assert np.isfinite(attend(target, query, keys, keys, lowest)).all()


def test_nan_reaches_only_the_queries_that_see_it(target):
    query, x = normal(1, 3, 32), normal(1, 40, 32, seed=1)
    values = REFERENCE.quantize(x, "q8_0")
    x[0, -1, 0] = np.nan
    got = attend(
        target, query, REFERENCE.quantize(x, "q8_0", check_finite=False), values, causal=True
    )
    assert np.isnan(got[0]).all(-1).tolist() == np.isnan(got[0]).any(-1).tolist() == [0, 0, 1]


def test_empty_operands(target):
    keys, _ = cache("q8_0", 2, 5, 32)
    assert not attend(target, normal(4, 3, 32), keys[:, :0], keys[:, :0]).any()
    assert attend(target, normal(4, 0, 32), keys, keys).shape == (4, 0, 32)


@pytest.mark.parametrize("scheme", ["q8_0", "fp8_tensor"])
def test_a_new_length_plans_nothing(target, scheme):
    query = normal(4, 1, 32)
    stacks = [cache(scheme, 2, length, 32) for length in (2, 3, 31, 500, 2500)]
    check(target, query, *stacks[0])
    before = set(plans._plans)
    for pair in stacks[1:]:
        check(target, query, *pair)
    assert set(plans._plans) <= before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": normal(3, 32)}, r"query has shape \(3, 32\)"),
        ({"query": normal(3, 1, 32)}, "2 heads of keys must divide the 3 of query"),
        ({"keys": normal(2, 5, 16)}, "keys must be as wide as query"),
        ({"values": normal(1, 5, 32)}, "values must have as many heads"),
        ({"values": normal(2, 6, 32)}, "keys has length 5 and values has 6"),
        ({"keys": normal(2, 2, 5, 32), "query": normal(3, 4, 1, 32)}, "do not broadcast"),
        ({"mask": np.ones((4, 5), bool)}, r"mask has shape \(4, 5\)"),
        ({"mask": np.ones(5, int)}, r"mask.astype\(bool\)"),
        ({"scale": np.nan}, "scale must be a finite number"),
        ({"keys": qa.GrowingArray("q8_0", (2, 0, 32))}, "pass keys.array"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    arguments = {"query": normal(4, 1, 32), "keys": normal(2, 5, 32), "values": normal(2, 5, 32)}
    with pytest.raises((ValueError, TypeError), match=message), REFERENCE.serving():
        qa.attention(**arguments | change)
