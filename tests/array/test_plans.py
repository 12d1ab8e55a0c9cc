"""A repeated call reuses its plan. It must still give the first call's results and errors."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import qarray as qa
from qarray._ops import matmul, plans, quantize

from ..support.helpers import assert_same_array, assert_same_bits, normal, varied
from ..support.targets import REFERENCE, assert_obeys_law

AFFINE = qa.Scheme("uint4", block=32, scale="float16", affine="zero_point")


@pytest.mark.parametrize("scheme", ["q4_0", "nvfp4", "int8_row", "int8_tensor", AFFINE], ids=str)
@pytest.mark.parametrize("shape", [(1, 64), (64, 64), (5, 75), (2, 3, 64), (300, 1024)])
def test_repeated_quantizing_matches_the_reference(monkeypatch, scheme, shape):
    inputs = [varied(*shape, seed=seed) * 3**seed for seed in range(3)]
    want = [REFERENCE.quantize(x, scheme) for x in inputs]
    got = [qa.quantize(inputs[0], scheme)]
    monkeypatch.setattr(quantize, "_plan", None)  # planning again would now fail
    got += [qa.quantize(x, scheme) for x in inputs[1:]]
    for pair in zip(got, want, strict=True):
        assert_same_array(*pair)


def test_repeated_quantizing_still_reports_bad_values():
    x = normal(3, 64)
    qa.quantize(x, "q4_0")
    with pytest.warns(RuntimeWarning, match="underflows") as caught:
        qa.quantize(x * np.float32(1e-12), "q4_0")
    assert caught[0].filename == __file__
    x[2, 5] = np.nan
    with pytest.raises(ValueError, match=r"\(2, 5\)"):
        qa.quantize(x, "q4_0")
    with pytest.raises(TypeError, match="scheme must be"):
        qa.quantize(x, ["q4_0"])


@pytest.mark.parametrize("preshuffle", [False, True])
@pytest.mark.parametrize("rows", [1, 21])
def test_repeated_products_follow_their_operands(monkeypatch, rows, preshuffle):
    w = qa.quantize(varied(96, 96), "q4_0")
    weights = qa.preshuffle(w) if preshuffle else w

    def operands(seed):
        x = varied(rows, 96, seed=seed)
        return [x, x.astype(np.float16), qa.quantize(x, "int8_b32"), qa.quantize(x, "nvfp4")]

    for x in operands(0):
        x @ weights.T
    for x in normal(96, rows).T, normal(rows, 96).astype(np.float64):  # other kinds, same shape
        assert_obeys_law(x @ weights.T, x, w.T)
    assert_obeys_law(normal(rows, 96) @ weights, normal(rows, 96), w)
    later = operands(1)
    monkeypatch.setattr(matmul, "_plan", None)
    for x, got in [(x, x @ weights.T) for x in later]:
        assert_obeys_law(got, x, w.T)


def test_a_used_matrix_still_pickles_and_is_freed_at_once():
    w, x = qa.quantize(varied(40, 96), "q4_0"), normal(1, 96)
    assert_same_bits(x @ w.T, x @ pickle.loads(pickle.dumps(w)).T)
    words = weakref.ref(w._operand.words)
    gc.disable()
    try:
        del w
        assert words() is None
    finally:
        gc.enable()


def test_one_plan_serves_every_matrix_of_a_layout(monkeypatch):
    x, (first, second) = (
        normal(1, 96),
        (qa.quantize(varied(40, 96, seed=s), "q4_0") for s in (1, 2)),
    )
    x @ first.T
    monkeypatch.setattr(matmul, "_plan", None)
    assert_obeys_law(x @ second.T, x, second.T)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 8)
    monkeypatch.setattr(plans, "_plans", {})
    for length in range(1, 40):
        REFERENCE.roundtrip(normal(length), "q4_0")
        assert 0 < len(plans._plans) <= 8


def test_a_new_length_of_a_cache_asks_the_back_end_for_no_plan(monkeypatch):
    cache = qa.quantize(varied(2, 64, 64), "q8_0")
    for length in range(33, 65):
        keys, query, weights = cache[:, :length], normal(2, 1, 64), normal(2, 1, length)
        assert_obeys_law(query @ keys.mT, query, keys.mT)
        assert_obeys_law(weights @ keys, weights, keys)
        monkeypatch.setattr(matmul, "_arrange", None)
