"""Quantizing and multiplying in chunks."""

import numpy as np
import pytest

pytest.importorskip("distributed")
import dask
import dask.array as da
from dask.base import tokenize
from dask.sizeof import sizeof
from distributed import Client, LocalCluster
from hypothesis import given, settings
from hypothesis import strategies as st

import qarray as qa
from qarray.interop.dask import quantize

from ..support.helpers import BFLOAT16, assert_same_array, every_preset, normal, quietly, varied
from ..support.strategies import schemes, seeds, values_for
from ..support.structure import on_reference  # noqa: F401
from ..support.targets import assert_obeys_law


@pytest.fixture(autouse=True)
def in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@every_preset
def test_chunks_compute_to_the_bits_of_one_piece(preset):
    x = varied(300, 200).astype(BFLOAT16)
    lazy = quantize(da.from_array(x, chunks=(140, 70)), preset)
    assert lazy.npartitions > 1
    assert_same_array(lazy.compute(), qa.quantize(x, preset))


@settings(max_examples=60)
@given(schemes(), st.lists(st.integers(1, 40), min_size=1, max_size=3), seeds, st.data())
def test_any_scheme_shape_and_chunking_gives_those_bits(scheme, shape, seed, data):
    x, axis = values_for(scheme, shape, seed), data.draw(st.integers(0, len(shape) - 1))
    chunks = tuple(data.draw(st.integers(max(n // 3, 1), n)) for n in shape)
    got = quietly(lambda: quantize(da.from_array(x, chunks), scheme, axis=axis).compute())
    assert_same_array(got, quietly(qa.quantize, x, scheme, axis=axis))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), ()])
def test_empty_and_0d_arrays(shape):
    x = normal(*shape)
    assert_same_array(quantize(da.from_array(x), "nvfp4").compute(), qa.quantize(x, "nvfp4"))


@pytest.mark.parametrize("shape", [(128,), (5, 128), (2, 3, 128)])
def test_a_product_never_decodes_a_chunk(shape, monkeypatch):
    w, x = varied(96, 128), normal(*shape)
    lazy = quantize(da.from_array(w, chunks=(40, 64)), "nvfp4")
    decode = qa.QuantizedArray.dequantize

    def only_if_empty(q, **options):
        assert not q.size
        return decode(q, **options)

    with monkeypatch.context() as patch:
        patch.setattr(qa.QuantizedArray, "dequantize", only_if_empty)
        product = (x @ lazy.T).compute()
    assert_obeys_law(product, x, qa.quantize(w, "nvfp4").T)


def test_lazy_slices_and_reductions_work():
    w = varied(96, 128)
    lazy, q = quantize(da.from_array(w, chunks=(40, 64)), "q4_0"), qa.quantize(w, "q4_0")
    assert_same_array(lazy[30:50, 32:].compute(), q[30:50, 32:])
    assert abs(lazy).max().compute() == abs(q).max()


def test_whole_rows_do_not_make_chunks_larger():
    lazy = quantize(da.zeros((4000, 4000), chunks=1000), "int8_row")
    assert lazy.chunksize == (250, 4000)


def test_dask_sees_the_true_size_and_a_stable_name():
    q = qa.quantize(normal(64, 64), "q4_0")
    assert q.nbytes <= sizeof(q) < 1.1 * q.nbytes
    assert tokenize(q) == tokenize(q.copy()) != tokenize(q[::-1])


def test_mistakes_are_named():
    x = normal(4, 64)
    with pytest.raises(TypeError, match="must be a Dask array"):
        quantize(x, "q4_0")
    with pytest.raises(ValueError, match="unknown method"):
        quantize(da.from_array(x), "q4_0", method="best")
    x[3, 40] = np.nan
    with pytest.raises(ValueError, match="not finite"):
        quantize(da.from_array(x, (2, 32)), "nvfp4")
    with pytest.raises(ValueError, match=r"starts at index \(2, 32\).*nan at index \(1, 8\)"):
        quantize(da.from_array(x, (2, 32)), "q4_0").compute()


def test_two_worker_processes():
    w, x = varied(256, 128), normal(3, 128)
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        with dask.config.set(scheduler=client):
            lazy = quantize(da.from_array(w, chunks=(32, 128)), "nvfp4").persist()
            whole, product = lazy.compute(), (x @ lazy.T).compute()
            assert all(client.has_what().values())
    assert_same_array(whole, qa.quantize(w, "nvfp4"))
    assert_obeys_law(product, x, whole.T)


@pytest.mark.parametrize("axis", [0, 1])
def test_each_chunk_takes_its_part_of_a_supplied_grid(axis):
    x = np.moveaxis(varied(6, 600), 1, axis)
    q = qa.quantize(x, "q4_k", axis=axis)
    terms = {"global_scale": 2 * q.global_scale, "global_offset": 2 * q.global_offset}
    lazy = quantize(da.from_array(x, (4, 300) if axis else (300, 4)), "q4_k", axis=axis, **terms)
    assert lazy.npartitions == 4
    assert_same_array(lazy.compute(), qa.quantize(x, "q4_k", axis=axis, **terms))
    with pytest.raises(ValueError, match="global_scale has shape"):
        quantize(da.from_array(x), "q6_k", global_scale=[1, 2])
