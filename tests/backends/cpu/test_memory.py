"""Kernels stay inside their buffers, and their temporaries stay small."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import qarray as qa
from qarray import backends
from qarray.backends.cpu import CpuBackend, matmul, matmul_plan, preshuffle, quantize, sheets

from ...support.helpers import assert_same_array, assert_same_bits, normal, varied
from ...support.memory import MIB, extra_bytes, fenced, fenced_copy, needs_mprotect
from ...support.targets import REFERENCE, Target, assert_obeys_law
from ..conformance.test_search import check_search
from .targets import CPU_TARGETS

MORE_FAMILIES = "nvfp4", "q8_0", "mxfp6_e2m3", "fp8_block", "int8_row", "q3_k", "q5_k"


@needs_mprotect
@pytest.mark.parametrize("name", CPU_TARGETS)
@pytest.mark.parametrize(
    "scheme", ["q4_0", *(pytest.param(name, marks=pytest.mark.thorough) for name in MORE_FAMILIES)]
)
def test_ragged_shapes_stay_between_guard_pages(monkeypatch, name, scheme):
    for at_end in True, False:
        target = CPU_TARGETS[name]()  # a new back end, whose plans cannot skip the fences

        def empty(shape, dtype, at_end=at_end):
            return fenced(shape, dtype, at_end)

        copy = partial(fenced_copy, at_end=at_end)
        for owner in target.backend, preshuffle:
            monkeypatch.setattr(owner, "empty", empty)
        monkeypatch.setattr(target.backend, "allocator", lambda *kind: partial(empty, *kind))
        monkeypatch.setattr(
            matmul_plan, "np", SimpleNamespace(empty=empty, uint8=np.uint8, dtype=np.dtype)
        )
        for rows, columns, depth in (
            (1, 1, 1),
            (1, 33, 75),
            (1, 19, 96),
            (21, 7, 529),
            (21, 45, 2049),
        ):
            w = target.check_codec(copy(varied(columns, depth)), scheme)
            x = copy(normal(rows, depth))
            for a in x, target.quantize(x, "int8_b32"):
                target.check_matmul(a, w.T)
                target.check_matmul(a, w.T, preshuffle=True)
            target.check_matmul(copy(normal(rows, columns)), w)
        target.check_codec(copy(varied(301, 259)), scheme, axis=0)


@pytest.mark.parametrize("block", [32, -1, None, (128, 128), (-1, 1), (3, 48)])
def test_staged_input_and_output_are_cut_on_block_edges(monkeypatch, block):
    monkeypatch.setattr(sheets, "STAGED_VALUES", 4096)
    target, x = Target(CpuBackend()), varied(131, 4500).astype(np.float64)
    q = target.check_codec(x, qa.Scheme("int8s", block=block))
    assert_same_bits(target.dequantize(q, np.float64), REFERENCE.dequantize(q, np.float64))
    target.check_codec(x.T.astype(np.float32).copy(), q.scheme, axis=0)


@pytest.mark.parametrize("activations", [None, "int8_b32", "fp8_block"])
def test_tall_activations_are_packed_a_slab_at_a_time(monkeypatch, activations):
    monkeypatch.setattr(matmul, "SLAB_VALUES", 21 * 256)
    x = qa.quantize(varied(147, 100), activations) if activations else normal(147, 100)
    w = qa.quantize(varied(200, 100), "q4_0")
    assert_obeys_law(x @ w.T, x, w.T)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.thorough
def test_temporaries_stay_under_32_mib(dtype):
    w = np.tile(normal(64, 8192).astype(dtype), (64, 1))  # 128 MiB as float32
    q, x = qa.quantize(w, "nvfp4"), w[:64].copy()
    calls = {
        "quantize": lambda: qa.quantize(w, "nvfp4"),
        "quantize across": lambda: qa.quantize(w, "nvfp4", axis=0),
        "dequantize": lambda: q.dequantize(dtype=dtype),
        "matmul": lambda: x @ q.T,
        "matmul across": lambda: x[:, :4096] @ q,
    }
    for name, call in calls.items():
        assert extra_bytes(call) < 32 * MIB, name


@pytest.mark.parametrize("activations", [None, "int8_b32"])
def test_a_short_inner_size_keeps_the_packed_activations_bounded(activations):
    x, w = normal(400_000, 2), qa.quantize(normal(1, 2), "int8_b32")
    x = qa.quantize(x, activations) if activations else x
    assert extra_bytes(lambda: qa.matmul(x, qa.preshuffle(w).T)) < 16 * MIB


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        (qa.Scheme("int4", block=None), np.float64),
        (qa.Scheme("int4", block=(50, 48)), np.float32),
        (qa.Scheme("uint3", block=-1, affine="offset"), np.float32),
    ],
    ids=["tensor", "tiles", "affine-rows"],
)
@pytest.mark.thorough
def test_a_search_of_blocks_that_no_unit_holds(monkeypatch, scheme, dtype):
    for module in sheets, quantize:
        monkeypatch.setattr(module, "STAGED_VALUES", 4096)
    x = varied(70 if scheme.block == (50, 48) else 3, 4200).astype(dtype)
    check_search(Target(CpuBackend()), x, scheme, varied(4200, seed=1) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["q4_0", "nvfp4", "int8_tensor"])
@pytest.mark.parametrize("shape", [(2**31 + 64,), (2**25 + 1, 64), (64, 2**25 + 1)])
def test_more_than_two_to_the_31_values(scheme, shape):
    assert isinstance(backends.host(), CpuBackend)
    x = np.zeros(shape, np.float16)
    x.flat[-1] = -1.5  # a positive peak would make its block's zeros negative in q4_0
    q = qa.quantize(x, scheme)
    y = q.dequantize()
    assert y.flat[-1] == -1.5
    assert np.count_nonzero(y.view(np.uint16)) == 1
    if len(shape) == 2:
        assert (np.ones(shape[1], np.float16) @ q.T)[-1] == -1.5


@pytest.mark.parametrize(
    ("preset", "block_bytes"),
    [("q2_k", 84), ("q3_k", 110), ("q4_k", 144), ("q5_k", 176), ("iq4_xs", 136)],
)
def test_preshuffled_k_quants_take_the_bytes_of_gguf(preset, block_bytes):
    q = qa.quantize(normal(64, 768), preset, method="peak")
    assert qa.preshuffle(q).nbytes == 64 * 3 * block_bytes
    ragged, rows = q[:45, :600], np.array([44, 0, 33])
    p = qa.preshuffle(ragged)
    assert_same_array(p.unshuffle(), ragged)
    assert_same_array(qa.QuantizedArray(p._operand.weights.lines_at(rows)), ragged[rows])
    assert_same_array(
        qa.QuantizedArray(p._operand.weights.columns(256, 600).plain()), ragged[:, 256:]
    )


@pytest.mark.parametrize("axis", [1, 2])
def test_attention_stores_no_whole_scores(axis):
    cache, query = qa.quantize(normal(2, 1 << 15, 32), "q8_0", axis=axis), normal(4, 256, 32)
    attend = partial(qa.attention, query, cache, cache, causal=True)
    assert extra_bytes(attend) < 32 * MIB  # the scores take 128 MiB
