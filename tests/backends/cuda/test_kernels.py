"""Cases aimed at the edges of each CUDA kernel, emulated and on a GPU."""

import numpy as np
import pytest

import qarray as qa
from qarray._scheme import element_of
from qarray.backends.cuda import matmul

from ...support.helpers import BFLOAT16, assert_same_bits, every_preset, normal, varied
from ...support.targets import REFERENCE, exact
from .targets import CUDA_TARGETS, emulated

FOUR_BIT = ["q4_0", "iq4_nl", "int4_g128", "int4_g128_e4m3", "mxfp4", "nvfp4"]
halves = pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)


@pytest.fixture(scope="module", params=list(CUDA_TARGETS))
def cuda(request):
    return CUDA_TARGETS[request.param]()


def weights(lines, depth, scheme):
    x = varied(lines, depth, seed=1)
    return REFERENCE.quantize(np.abs(x) if "uint" in repr(scheme) else x, scheme)


def kernels_run(action):
    target = emulated()
    action(target)
    return [kernel.name for kernel in target.backend.gpu.launched]


@halves
@pytest.mark.parametrize(
    "scheme",
    [*FOUR_BIT, *(qa.Scheme("uint4", block=block) for block in (64, 256, -1))],
    ids=str,
)
def test_tensor_cores_keep_the_law_without_rounding_the_weights(cuda, scheme, dtype):
    x, w = normal(9, 700).astype(dtype), weights(137, 700, scheme)
    cuda.check_matmul(x, w.T, dtype=np.float32, preshuffle=True)


@pytest.mark.parametrize("rows", [1, 16, 17, 33, 65])
@pytest.mark.parametrize("depth", [8, 128, 385, 512, 1160])
def test_tensor_cores_at_the_edges_of_tiles_and_of_the_ring(cuda, rows, depth):
    poisoned = np.full((rows, depth // 8 * 8 + 8), np.nan, BFLOAT16)
    poisoned[:, :depth] = normal(rows, depth)
    out = np.full((33, rows), np.nan, np.float32).T
    cuda.check_matmul(poisoned[:, :depth], weights(33, depth, "q4_0").T, out=out, preshuffle=True)


@pytest.mark.parametrize(
    "activations",
    ["fp8_row", "fp8_tensor", "int8_row", qa.Scheme("e5m2", block=(3, -1), two_level=True)],
    ids=str,
)
@pytest.mark.parametrize("depth", [300, 1100])
def test_row_scales_are_fused(cuda, activations, depth):
    x, w = REFERENCE.quantize(varied(11, depth), activations), weights(20, depth, "int4_g128_e4m3")
    cuda.check_matmul(x, w.T, preshuffle=True)


@halves
def test_a_table_that_16_bits_cannot_hold_is_rounded_to_them(cuda, dtype):
    codes = np.resize(np.arange(16), (19, 64))
    w = qa.from_codes(codes, 2.0, "nf4")
    got = cuda.matmul(np.eye(64, dtype=dtype), w.T, np.float32, preshuffle=True)
    np.testing.assert_array_equal(got, exact(w).T.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("element", ["int8s", "int4", "e4m3", "e5m2", "e2m1"])
def test_dividing_by_a_reciprocal_rounds_as_division_does(cuda, element):
    scheme, rng = qa.Scheme(element, block=128), np.random.default_rng(0)
    table = element_of(scheme).table
    levels = np.unique(table[np.isfinite(table)])
    peaks = (rng.uniform(1, 2, 600) * 2.0 ** rng.integers(-66, 66, 600)).astype(np.float32)
    peaks = -peaks[:, None] * np.abs(levels).max()
    scales = REFERENCE.quantize(peaks, scheme).scales
    ties = rng.choice((levels[:-1] + levels[1:]) / 2, (600, 125)) * scales
    near = (ties.view(np.int32) + rng.integers(-2, 3, ties.shape, np.int32)).view(np.float32)
    tiny = np.broadcast_to(np.float32([-0.0, -1e-45]), (600, 2))
    q = cuda.check_codec(np.hstack([peaks, near.clip(peaks, -peaks), tiny]), scheme)
    assert_same_bits(q.scales, scales)


@pytest.mark.parametrize("scheme", ["q4_0", "fp8_block", qa.Scheme("int3", block=(5, 48))], ids=str)
def test_products_larger_than_a_panel(cuda, scheme, monkeypatch):
    monkeypatch.setattr(matmul, "SLAB_VALUES", 8192)
    w = weights(270, 400, scheme)
    for x in normal(50, 400), normal(50, 800)[:, ::2], weights(50, 400, "int8_b32"):
        cuda.check_matmul(x, w.T, preshuffle=True)
    cuda.check_matmul(normal(50, 270), w, dtype=np.float16)


@pytest.mark.parametrize("scheme", ["q4_0", "nf4", "mxfp8", qa.Scheme("uint5", block=8)], ids=str)
def test_codes_and_scales_are_read_on_the_device(cuda, scheme):
    q = weights(5, 70, scheme).T
    with cuda.serving():
        there = cuda.put(q)
        codes, scales = cuda.get(there.codes()), cuda.get(there.scales)
    assert_same_bits(codes, q.codes())
    assert_same_bits(scales, q.scales)


@every_preset
def test_presets_take_the_fused_kernels(preset):
    scheme, x = qa.presets[preset], varied(130, 256)
    passes = ["block_ranges", "choose_global_scale"] * scheme.two_level
    passes += (
        ["quantize_blocks"] if scheme.block else ["block_ranges", "choose_scales", "encode_runs"]
    )
    passes += ["spoil_globals"] * ("int" in scheme.scale)
    assert kernels_run(lambda cuda: cuda.quantize(x, preset, method="peak")) == passes
    w = weights(9, 256, preset)
    fused = "matvec" if element_of(scheme).bits in (4, 8) else "dequantize"
    assert kernels_run(lambda cuda: cuda.matmul(x[:3], w.T)) == [fused]
    if element_of(scheme).bits == 4:
        ran = kernels_run(lambda cuda: cuda.matmul(x[:3].astype("f2"), w.T, preshuffle=True))
        assert ran[-1] == ("matvec" if scheme.affine or scheme.global_block else "tensor_matmul")


def test_only_the_finite_check_and_a_first_self_check_wait_for_the_device():
    cuda, x = emulated(), varied(20, 256)
    gpu, w = cuda.backend.gpu, weights(20, 256, "nvfp4")
    cuda.matmul(x.astype(BFLOAT16), w.T, preshuffle=True)
    gpu.waits = 0
    cuda.roundtrip(x, "nvfp4", check_finite=False)
    for activations in x, x[:1], x.astype(BFLOAT16):
        cuda.matmul(activations, w.T, preshuffle=True)
    assert gpu.waits == 0
    cuda.quantize(x, "nvfp4")
    assert gpu.waits == 1
    assert (gpu.xp.cuda.cublas.math_mode, gpu.xp.cuda.cublas.pointer_mode) == (3, 1)


def test_a_faulty_tensor_core_kernel_warns_once_and_is_not_used():
    cuda = emulated(edits={"tensor_matmul.cu": ("2 * step + lane / 8 % 2", "2 * step")})
    x, w = normal(5, 256).astype(BFLOAT16), weights(20, 256, "q4_0")
    with pytest.warns(RuntimeWarning, match="failed its self-check"):
        cuda.check_matmul(x, w.T, preshuffle=True)
    cuda.backend.gpu.launched.clear()
    cuda.check_matmul(x, w.T, preshuffle=True)
    assert [kernel.name for kernel in cuda.backend.gpu.launched][-1] == "matvec"
