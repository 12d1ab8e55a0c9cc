import numpy as np
import pytest

import qarray as qa

from ..support.helpers import assert_same_array, normal, sqnr


@pytest.mark.parametrize(
    ("preset", "gaussian", "student"),
    [("q4_0", 21.74, 19.0), ("nvfp4", 21.71, 21.57), ("mxfp4", 18.95, 17.8),
     ("iq4_nl", 22.35, 20.7), ("cb4", 23.5, 22.6)],
)  # fmt: skip
def test_the_search_reaches_its_accuracy(preset, gaussian, student):
    rng = np.random.default_rng(2026)
    for x, floor in (
        (rng.standard_normal((1024, 1024)), gaussian),
        (rng.standard_t(4, (1024, 1024)), student),
    ):
        assert sqnr(x, qa.quantize(x, preset, method="search").dequantize()) >= floor


@pytest.mark.parametrize("preset", ["iq4_nl", "cb4"])
def test_auto_searches_for_the_integer_codebooks(preset):
    x = normal(8, 64)
    assert_same_array(qa.quantize(x, preset), qa.quantize(x, preset, method="search"))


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
