"""Any small float as a scale type, and `ternary`."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import qarray as qa
from qarray._scheme.elements import ML_DTYPES
from qarray._scheme.scale_types import SCALE_TYPES, ByteFloat

from ...support.helpers import assert_same_array, assert_same_bits, normal, varied
from ...support.targets import REFERENCE
from .test_codec import awkward_rows

BYTE_FLOATS = [name for name, scale in SCALE_TYPES.items() if isinstance(scale, ByteFloat)]


def values_and_ties(name):
    values = SCALE_TYPES[name].to_float(np.arange(256, dtype=np.uint8))
    values = np.unique(values[values > 0])
    marks = np.concatenate([values, (values[:-1] + values[1:]) / 2, values[:1] / 2])
    return np.concatenate([marks, np.nextafter(marks, 0), np.nextafter(marks, values[-1])])


@pytest.mark.parametrize("name", sorted(set(BYTE_FLOATS) & set(ML_DTYPES)))
def test_a_type_that_ml_dtypes_has_is_that_type(name):
    x = np.concatenate([values_and_ties(name), -values_and_ties(name)])
    assert_same_bits(SCALE_TYPES[name].to_bits(x), x.astype(ML_DTYPES[name]).view(np.uint8))
    assert SCALE_TYPES[name].largest == float(ml_dtypes.finfo(ML_DTYPES[name]).max)


def test_names_and_ends():
    assert (SCALE_TYPES["ue5m3"].smallest, SCALE_TYPES["ue5m3"].largest) == (2.0**-17, 114688)
    assert qa.Scheme("e2m1", block=32, scale="ue8m0") == qa.presets["mxfp4"]
    for name in "e5m3", "ue5m4", "e0m3":
        with pytest.raises(ValueError, match="out of range"):
            qa.Scheme("e2m1", block=16, scale=name)


def test_every_type_is_stored_and_read_back(tmp_path):
    arrays = {}
    for name in BYTE_FLOATS:
        scheme = qa.Scheme("int4", block=16, scale=name, two_level=True)
        q = arrays[name] = REFERENCE.quantize(varied(3, 64), scheme)
        again = qa.from_codes(q.codes(), q.scales, scheme, global_scale=q.global_scale)
        assert_same_array(pickle.loads(pickle.dumps(again)), q)
        assert q[1, 20] == REFERENCE.dequantize(q)[1, 20]
    qa.save(tmp_path / "all.safetensors", arrays)
    for name, q in qa.load(tmp_path / "all.safetensors").items():
        assert_same_array(q, arrays[name])
    assert len(arrays) == 61


@pytest.mark.parametrize("name", ["ue5m3", "e5m2", "e3m2", "e7m0", "ue1m7", "ue7m1", "e1m0"])
def test_scales_round_and_decode_as_the_reference(target, name):
    peaks = values_and_ties(name)
    x = np.linspace(-8, 7, 16, dtype=np.float32) * np.concatenate([peaks, -peaks])[:, None]
    target.check_codec(x, qa.Scheme("int4", block=16, scale=name), overflow="saturate")
    scheme = qa.Scheme("int4", block=16, scale=name, two_level=True)
    target.check_codec(awkward_rows(160), scheme, check_finite=False)
    w = target.check_codec(varied(70, 256), scheme, method="ceil")
    x = normal(3, 256).astype(np.float16)
    target.check_matmul(x, w.T, dtype="float32", preshuffle=True)
    target.check_matmul(REFERENCE.quantize(x, scheme), w.T, dtype="float32")
    searched = target.quantize(x, scheme, method="search")
    assert qa.sqnr(x, searched) >= qa.sqnr(x, REFERENCE.quantize(x, scheme))


def test_ternary_has_three_values_and_its_ties_go_to_zero(target):
    x, scheme = np.float32([-9, -0.6, -0.5, 0, 0.5, 0.6, 9]), qa.Scheme("ternary", block=None)
    assert (scheme.bits, set(scheme.values)) == (2, {-1, 0, 1})
    assert target.roundtrip(x, scheme, scales=1).tolist() == [-1, -1, 0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("block", "scale"), [(16, "float16"), (128, "float32"), (32, "e4m3"), (None, "float32")]
)
def test_the_ternary_search_is_never_worse_than_absmean(target, block, scale):
    x, scheme = np.sign(normal(8, 512)), qa.Scheme("ternary", block=block, scale=scale)
    x[::2] = np.random.default_rng(0).standard_t(3, (4, 512))
    x[1::2, ::16] *= 5  # so that absmean is the best scale, and far from the peak
    absmean = np.abs(x).reshape(-1, block or x.size).mean(1).reshape(8 if block else 1, -1)
    ours, bitnet = (
        np.square(y - x).reshape(absmean.size, -1).sum(1)
        for y in (target.roundtrip(x, scheme), REFERENCE.roundtrip(x, scheme, scales=absmean))
    )
    assert (ours <= bitnet * (1 + 2.0**-13)).all() and ours.sum() < bitnet.sum()
