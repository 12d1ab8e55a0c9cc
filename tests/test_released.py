"""What a release pickled keeps opening. The files were written by commit 56e0ccd."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import qarray as qa

from .support.helpers import assert_same_array
from .support.structure import on_reference  # noqa: F401

DATA = Path(__file__).parent / "data"


@pytest.fixture
def released():
    return pickle.loads((DATA / "version1.pickle").read_bytes())


def test_arrays(released):
    assert {k: q.dequantize().tolist() for k, q in released["arrays"].items()} == released["values"]


def test_a_preshuffled_matrix(released):
    assert_same_array(released["preshuffled"].unshuffle(), released["arrays"]["nvfp4"].T)


def test_a_comparison_and_an_explanation(released):
    assert repr(released["comparison"]) == released["comparison_text"]
    assert repr(released["comparison"].tensors["x"]) == released["comparison_text"]
    assert repr(released["explanation"]) == released["explanation_text"]
    assert released["explanation"] == released["arrays"]["nvfp4"].explain((3, 21))


def test_new_pickles_use_the_same_names(released):
    p = released["preshuffled"]
    makers = [value.__reduce__()[0] for value in (p, p.unshuffle(), p.unshuffle().scheme)]
    assert [f.__module__ for f in makers] == [
        f"qarray._{m}" for m in ("preshuffled", "array", "scheme")
    ]


def test_a_pickle_whose_arrays_do_not_fit_its_shape_is_refused(released):
    restore, (*head, words, scales, affine, outer) = released["arrays"]["nvfp4"].__reduce__()
    with pytest.raises(ValueError, match=r"corrupt: words is uint32 of shape \(4, 5\)"):
        restore(*head, words[:-1], scales, affine, outer)


def test_a_torch_model_and_its_state_dict():
    torch = pytest.importorskip("torch")
    from qarray.interop.torch import quantize_model

    saved = torch.load(DATA / "model1.pt", weights_only=False)
    layers = torch.nn.Linear(32, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4, bias=False)
    fresh = torch.nn.Sequential(*layers)
    quantize_model(fresh, qa.presets["nvfp4"], activations="int8_b32")
    fresh.load_state_dict(torch.load(DATA / "state_dict1.pt"))
    for model in saved["model"], fresh:
        got = model(torch.linspace(-1, 1, 64).reshape(2, 32))
        np.testing.assert_allclose(got, saved["output"], rtol=1e-5)
