"""Products whose one row is larger than the memory that a product may take."""

import numpy as np
import pytest

import qarray as qa
from qarray._array import contractions
from qarray._ops import deep_matmul, plans

from ...support.helpers import normal, varied
from ...support.memory import MIB, extra_bytes
from ...support.targets import REFERENCE, assert_obeys_law, exact


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(deep_matmul, "PIECE_VALUES", 4096)
    monkeypatch.setattr(contractions, "MERGED_VALUES", 1024)
    monkeypatch.setattr(plans, "_plans", {})


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("preset", ["q4_k", "nvfp4", "fp8_block", "int8_row", "q4_0@48"])
def test_pieces_of_k_add_up(target, preset):
    w, x = REFERENCE.quantize(varied(2, 7, 4400), preset, method="peak"), normal(3, 4400)
    for preshuffle in False, True:
        target.check_matmul(x, w[0].T, preshuffle=preshuffle)
    target.check_matmul(x, w.mT)
    target.check_matmul(w[0], x[0])
    target.check_matmul(w[0], w[1].T, dtype=np.float16)
    target.check_matmul(x, REFERENCE.quantize(varied(4400, 32), preset, method="peak"))
    with target.serving():
        stack, indices = qa.preshuffle(target.put(w)), np.array([1, 0, 1])
        got = qa.matmul(target.put(x[:, None]), stack.mT, indices=target.put(indices))
    assert_obeys_law(target.get(got), x[:, None], w[indices].mT)


PRODUCTS = {
    "vdot": np.vdot,
    "vdot with a line": lambda a, b: np.vdot(a, b.reshape(-1)),
    "transposes": lambda a, b: np.vdot(a.T, b.T),
    "einsum": lambda a, b: np.einsum("ij,ij", a, b),
    "tensordot": np.tensordot,
    "lines": lambda a, b: a.reshape(-1) @ b.reshape(-1),
}


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(("preset", "width"), [("q4_k", 512), ("fp8_block", 200), ("q4_0", 101)])
def test_a_product_over_every_value(name, preset, width):
    with REFERENCE.serving():
        q = qa.quantize(varied(37, width), preset)
        for other in q, varied(37, width) + 1:
            want = np.vdot(exact(q), exact(other))
            assert PRODUCTS[name](q, other) == pytest.approx(want, rel=1e-6)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_over_every_value_decodes_nothing_whole(name):
    x = np.tile(normal(64, 4096), (64, 1))  # 64 MiB
    q = qa.quantize(x, "q4_k", method="peak")
    for other in q, x:
        assert extra_bytes(lambda other=other: PRODUCTS[name](q, other)) < 32 * MIB
