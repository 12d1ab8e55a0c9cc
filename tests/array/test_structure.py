"""Indexing, reshaping and joining never re-round."""

import copy
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qarray as qa

from ..support import device_stand_in
from ..support.helpers import assert_same_array, assert_same_bits, every_preset, normal, varied
from ..support.memory import extra_bytes
from ..support.structure import assert_well_formed, on_reference, operations, quantized_arrays  # noqa: F401

many = settings(max_examples=10 * settings.default.max_examples)


def follow_chain(data, q, dense):
    for _ in range(4):
        function, *arguments = data.draw(operations(dense.shape))
        q, dense = function(q, *arguments), function(dense, *arguments)
        if isinstance(dense, np.generic):
            assert type(q) is type(dense)
            assert_same_bits(q, dense)
            return
        assert_well_formed(q.to_device("cpu"))
        assert_same_bits(q.to_device("cpu").dequantize(), dense)
        yield q


@many
@given(quantized_arrays(), st.data())
def test_a_chain_of_operations_matches_the_same_chain_on_the_dense_array(q, data):
    for result in follow_chain(data, q, q.dequantize()):
        assert (result.scheme.element, result.dtype) == (q.scheme.element, q.dtype)


@many
@given(quantized_arrays(), st.data())
def test_a_chain_on_a_device_stays_there(q, data):
    with pytest.MonkeyPatch.context() as patch:
        device_stand_in.install(patch)
        for result in follow_chain(data, q.to_device("cuda"), q.dequantize()):
            assert result.device == "cuda:0"


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@given(quantized_arrays(), st.data())
def test_a_chain_on_a_real_gpu_stays_there(target, q, data):
    for result in follow_chain(data, target.put(q), q.dequantize()):
        assert result.device.startswith("cuda")


def test_structure_downloads_nothing_from_a_device(monkeypatch):
    device_stand_in.install(monkeypatch)
    q, device = qa.quantize(varied(8, 96), "nvfp4").to_device("cuda"), device_stand_in.DEVICE
    before = device.downloaded
    np.concatenate([q[[3, 1], 5:70:3], q[::-1, 1:23]]).T.reshape(4, -1)[:, 2].copy()
    assert device.downloaded == before
    assert pickle.loads(pickle.dumps(q)).device == "cuda:0"
    assert (q + 1).data.shape == (8, 96)
    with pytest.raises(ValueError, match="different devices"):
        q + np.ones(96)
    with pytest.raises(ValueError, match="different devices"):
        np.concatenate([q, q.to_device("cpu")])


@pytest.mark.parametrize(
    "key", [np.s_[::-1], np.s_[3:40:2], np.s_[:, 32:96], np.s_[:, 5:77], np.s_[[7, 7, 0]]]
)
def test_the_kernels_take_the_views_that_indexing_makes(target, key):
    with target.serving():
        q = qa.quantize(target.put(varied(40, 128)), "q4_0")
        want, view = target.get(q.dequantize())[key], q[key]
        x = normal(3, view.shape[1])
        assert_same_bits(target.get(view.dequantize()), want)
        product = target.get(target.put(x) @ view.T)
    np.testing.assert_allclose(product, x @ want.T, atol=1e-3)


@every_preset
def test_block_aligned_rows_are_views_in_the_same_scheme(preset):
    q = qa.quantize(varied(384, 128), preset)
    rows = q[128:256]
    assert np.shares_memory(rows.words, q.words)
    assert np.shares_memory(rows.scale_bits, q.scale_bits)
    assert rows.scheme == q.scheme


@every_preset
def test_splitting_on_block_edges_and_joining_gives_the_same_array(preset):
    q = qa.quantize(varied(256, 64), preset)
    assert_same_array(np.concatenate(np.split(q, 2)), q)


@pytest.mark.parametrize("transposed", [False, True])
def test_an_embedding_lookup_touches_only_its_rows(transposed):
    q = qa.from_words(np.zeros((1 << 16, 32), np.uint32), 1.0, "q4_0", shape=(1 << 16, 256))
    q = q.T if transposed else q[::2]
    tracemalloc.start()
    rows = q[:, np.array([[5, 9], [200, 5]])] if transposed else q[np.array([[5, 9], [200, 5]])]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows.size == 4 * 256
    assert rows.scheme == q.scheme
    assert peak < 50_000


def test_reshaping_across_a_block_and_transposing_keeps_the_values():
    q = qa.quantize(np.arange(32), "q4_0")
    assert_same_bits(q.reshape(2, 16).T.dequantize(), q.dequantize().reshape(2, 16).T)
    assert q.reshape(2, 16).scales.shape == (1, 1)


def test_reshaping_along_block_edges_is_a_view():
    q = qa.quantize(varied(6, 128), "q4_0")
    for shape in (2, 3, 128), (12, 64), (-1,):
        assert np.shares_memory(q.reshape(shape).words, q.words)
        assert q.reshape(shape).scheme == q.scheme


def test_a_shared_global_scale_stays_one_scalar():
    x = normal(4, 32)
    pieces = [qa.quantize(part, "nvfp4", global_scale=0.25) for part in (x, 100 * x)]
    whole = qa.quantize(np.vstack([x, 100 * x]), "nvfp4", global_scale=0.25)
    assert_same_array(np.vstack(pieces), whole)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("blocks", [(None, None), (32, (2, 8)), (-1, 3), ((4, 4), None)])
def test_arrays_with_different_blocks_and_packed_axes_join_exactly(blocks, axis):
    a = qa.quantize(varied(6, 40), qa.Scheme("int5", block=blocks[0]))
    b = qa.quantize(9 * varied(6, 40, seed=1), qa.Scheme("int5", block=blocks[1]), axis=0)
    joined = np.concatenate([a, b], axis)
    assert_well_formed(joined)
    assert_same_bits(joined.dequantize(), np.concatenate([a.dequantize(), b.dequantize()], axis))


def test_a_large_result_warns_when_its_bits_per_value_more_than_double():
    q = qa.from_words(np.zeros((1024, 128), np.uint32), 1.0, "q4_0", shape=(1024, 1024))
    with pytest.warns(RuntimeWarning, match="20 bits per value instead of 4.5") as caught:
        q[:, 1:]
    assert caught[0].filename == __file__
    assert q[:8, 1:].block_shape == (1, 1)  # small, so silent


def test_take_follows_numpy():
    q = qa.quantize(varied(5, 40), "q4_0")
    for indices, options in [
        ([3, 199], {}),
        ([[-1, 7]], {"axis": 1}),
        ([-7, 9], {"axis": 0, "mode": "wrap"}),
        ([-7, 9], {"axis": 0, "mode": "clip"}),
        ([True, False], {"axis": 0}),
        (2, {"axis": 0}),
    ]:
        assert_same_bits(q.take(indices, **options), q.dequantize().take(indices, **options))


def test_length_iteration_and_truth():
    q = qa.quantize(varied(3, 5000), "q4_0")
    assert len(q) == 3
    assert_same_bits(np.array([list(row) for row in q]), q.dequantize())
    assert q[2, 7] in q
    assert 1e9 not in q
    assert not qa.quantize([0.0], "q4_0")
    assert float(qa.quantize(-8.0, "q4_0")) == -8


@given(quantized_arrays())
def test_copies_and_pickles_have_the_same_bits_in_their_own_memory(q):
    for twin in q.copy(), copy.copy(q), copy.deepcopy(q), pickle.loads(pickle.dumps(q)):
        assert_well_formed(twin)
        assert_same_array(twin, q)
        assert not np.shares_memory(twin.words, q.words)


def test_a_pickle_depends_on_the_bits_alone():
    q = qa.quantize(varied(8, 64), "nvfp4")[::2]
    before = pickle.dumps(q, 5)
    assert not q.words.flags.writeable
    assert before == pickle.dumps(q, 5) == pickle.dumps(q.copy(), 5)
    assert q.nbytes < sys.getsizeof(q) < q.nbytes + 200


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: q[4], IndexError, "index 4 is out of bounds for axis 0 with size 4"),
        (lambda q: q[:, [0, -33]], IndexError, "index -33 is out of bounds"),
        (lambda q: q[np.array([2**64 - 1], np.uint64)], IndexError, "out of bounds"),
        (lambda q: q[0, 0, 0], IndexError, "too many indices"),
        (lambda q: q[..., ...], IndexError, "single ellipsis"),
        (lambda q: q[1.0], IndexError, "cannot index with 1.0"),
        (lambda q: q[[0, 1], [1, 2, 3]], IndexError, "do not broadcast"),
        (lambda q: q[[True, False]], IndexError, "has 2 items, but axis 0 has 4"),
        (lambda q: q[q.T > 0], IndexError, r"has shape \(32, 4\)"),
        (lambda q: q[[0], [32]], IndexError, "index 32 is out of bounds for axis 1"),
        (lambda q: q[3, 32], IndexError, "index 32 is out of bounds for axis 1"),
        (lambda q: q.item(), ValueError, "no single item"),
        (lambda q: np.tile(q, -1), ValueError, "reps=-1"),
        (lambda q: np.broadcast_to(q, (8, 32)), ValueError, "broadcast"),
        (lambda q: q.__setitem__(0, 1), TypeError, "immutable"),
        (lambda q: q.reshape(5, -1), ValueError, "multiply to 128"),
        (lambda q: q.reshape(-1, -1), ValueError, "at most one -1"),
        (lambda q: q.squeeze(0), ValueError, "size is not 1"),
        (lambda q: np.split(q, 3), ValueError, "array_split"),
        (lambda q: np.stack([q, q.T]), ValueError, "one shape"),
        (lambda q: np.concatenate([q, q.T]), ValueError, "only along axis 0"),
        (lambda q: np.concatenate([q, normal(4, 32)]), TypeError, "array 1 is a ndarray"),
        (lambda q: np.vstack([q, qa.quantize(q, "nf4")]), ValueError, "q4_0 and nf4"),
        (lambda q: np.vstack([q, qa.quantize(q.astype("f2"), "q4_0")]), ValueError, "float16"),
        (bool, ValueError, "no single truth value"),
        (lambda q: len(q[0, 0, ...]), TypeError, "no length"),
    ],
)
def test_a_mistake_gets_an_error_that_names_it(call, error, message):
    with pytest.raises(error, match=message):
        call(qa.quantize(normal(4, 32), "q4_0"))


@pytest.mark.filterwarnings("ignore:this cuts blocks")
@pytest.mark.parametrize(
    ("shape", "operation"),
    [
        ((1 << 20,), lambda a: a[:-1]),
        ((1 << 20,), lambda a: a[1:]),
        ((1 << 20,), lambda a: a[::-1]),
        ((1 << 20,), lambda a: a[16::3]),
        ((4, 1 << 18), lambda a: a[:, 8:]),
        ((256, 4096), lambda a: a[:, 3:]),
        ((256, 4096), lambda a: a.T.take([1, 5])),
        ((256, 4096), lambda a: a.T.ravel()),
        ((1 << 20,), lambda a: np.concatenate([a[:1], a])),
    ],
)
def test_repacking_takes_little_memory_beyond_its_result(shape, operation):
    q = qa.quantize(normal(*shape), "q4_0")
    assert_same_bits(operation(q).dequantize(), operation(q.dequantize()))
    assert extra_bytes(lambda: operation(q)) < 5 * q.size


@given(quantized_arrays(), st.data())
def test_taking_a_few_values_of_any_array(q, data):
    if q.size:
        indices = data.draw(st.lists(st.integers(-q.size, q.size - 1), max_size=5))
        for chosen in indices, np.reshape(indices, (1, -1)).astype(int), q.size - 1:
            got = np.take(q, chosen)
            assert_same_bits(got, np.take(q.dequantize(), chosen))
            if np.ndim(chosen):
                assert_well_formed(got)
