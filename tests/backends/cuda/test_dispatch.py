"""CuPy arrays through the public API: devices, and what is said when there is none."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import qarray as qa
from qarray import backends
from qarray.backends.cuda import devices
from qarray.backends.cuda.gpu import Gpu

from ...support.helpers import BFLOAT16, assert_same_array, assert_same_bits, normal, varied
from ...support.targets import REFERENCE, assert_obeys_law
from .emulator.memory import host_view
from .targets import HAS_GPU, emulator

cupy = pytest.importorskip("cupy")


@pytest.fixture(autouse=True)
def reference_on_the_host():
    with REFERENCE.serving():
        yield


def on_second_gpu(array):
    emulator()  # which has two
    with cupy.cuda.Device(1):
        backends.for_device("cuda").gpu.pinned = "fixed"
        return cupy.asarray(array)


@pytest.mark.parametrize("preset", ["nvfp4", "nf4", "int8_tensor"])
def test_results_stay_on_the_device_of_the_input(preset):
    x, runtime = varied(40, 130), emulator()
    q, want = qa.quantize(on_second_gpu(x)[::-2, 2:], preset), qa.quantize(x[::-2, 2:], preset)
    assert q.device == "cuda:1"
    assert {launch.device for launch in runtime.launches} == {1}
    assert_same_array(q.to_device("cpu"), want)
    for got, expected in (q.dequantize(), want.dequantize()), (q.codes(), want.codes()):
        assert isinstance(got, cupy.ndarray) and got.device.id == 1
        assert_same_bits(got.get(), expected)
    for rows in 1, 1, 20:
        activations = normal(rows, 128)
        assert_obeys_law((on_second_gpu(activations) @ q.T).get(), activations, want.T)
    assert cupy.cuda.Device().id == 0


def test_cupy_indices_choose_experts(cuda):
    x, w, chosen = normal(3, 1, 1, 64), qa.quantize(varied(4, 9, 64), "q4_0"), [[3, -1], [0, 2]]
    p, indices = qa.preshuffle(cuda.put(w)), cuda.put(np.array([*chosen, [4, -5]]).T).T
    got = qa.matmul(cuda.put(x), p.mT, indices=indices).get()
    assert_obeys_law(got[:2], x[:2], w[np.array(chosen)].mT)
    assert np.isnan(got[2]).all()


def test_moves_keep_the_bits_and_cuda_means_the_current_gpu():
    q, _ = qa.quantize(varied(5, 70), "nvfp4", axis=0), emulator()
    with cupy.cuda.Device(1):
        assert q.to_device("cuda").device == "cuda:1"
        assert q.to_device(cupy.cuda.Device(0)).device == "cuda:0"
        assert_same_array(q.to_device("cuda").to_device("cuda:0").to_device("cpu"), q)


def test_nothing_moves_unasked():
    x, elsewhere = normal(2, 64), on_second_gpu(normal(2, 64))
    q = qa.quantize(x, "q4_0").to_device("cuda:0")
    with pytest.raises(ValueError, match="cpu and cuda:0"):
        x @ q.T
    with pytest.raises(ValueError, match="cuda:1 and cuda:0"):
        elsewhere @ q.T
    with pytest.raises(ValueError, match="different devices"):
        q.dequantize(out=x)
    with pytest.raises(TypeError, match="to_device"):
        np.asarray(q)


def test_bad_devices_are_named(monkeypatch):
    q = qa.quantize([1.0], "q4_0")
    monkeypatch.setattr(emulator(), "arch", 70)
    with pytest.raises(ValueError, match=r"'cuda:2'.*0 to 1"):
        q.to_device("cuda:2")
    with pytest.raises(ValueError, match="unknown device 'gpu'"):
        q.to_device("gpu")
    with pytest.raises(RuntimeError, match=r"sm_70.*sm_75"):
        Gpu(cupy, 0)


def test_a_t4_takes_the_fused_kernels_within_its_shared_memory(cuda, monkeypatch, no_plans):
    monkeypatch.setattr(runtime := emulator(), "arch", 75)
    monkeypatch.setattr(devices, "_backends", {})
    monkeypatch.setattr(backends, "_gpus", {})
    monkeypatch.setenv("QARRAY_CUDA_MATMUL", "tensor")
    w = cuda.check_codec(varied(130, 256), "fp8_block")
    cuda.check_matmul(normal(3, 256).astype(BFLOAT16), w.T, dtype=np.float32, preshuffle=True)
    cuda.check_matmul(normal(17, 256).astype(BFLOAT16), w.T, dtype=np.float32, preshuffle=True)
    names = [launch.kernel.name for launch in runtime.launches]
    assert names == ["quantize_blocks", "dequantize", "matvec", "convert", "dequantize", "cublas"]


def test_a_plan_follows_its_operands_addresses_strides_and_alignment(cuda):
    x, w = normal(3, 160).astype(BFLOAT16), qa.quantize(varied(20, 256), "q4_0")
    there, weights = cuda.put(x), cuda.put(w)
    for start, lines in (0, np.s_[:9]), (8, np.s_[9:18]), (1, np.s_[:18:2]), (0, np.s_[9:18]):
        rows, key = np.s_[:, start : start + 128], (lines, slice(128, None))
        got = qa.matmul(there[rows], weights[key].T, dtype=np.float32).get()
        assert_obeys_law(got, x[rows], w[key].T)
        assert_same_array(cuda.get(qa.quantize(there[rows], "q8_0")), qa.quantize(x[rows], "q8_0"))
    assert_obeys_law((weights @ weights.T).get(), w, w.T)  # one array twice, and then two
    assert_obeys_law((weights @ cuda.put(w[::-1].copy()).T).get(), w, w[::-1].T)


def test_the_target_keeps_strides_and_alignment(cuda):
    x, _ = normal(6, 9), emulator()
    for view in x[::-2, 1:], x.T, x[:, ::-3], np.broadcast_to(x[1], (3, 9)):
        there = cuda.put(view)
        assert (there.strides, there.data.ptr % 16) == (view.strides, view.ctypes.data % 16)
        assert_same_bits(host_view(there.data.ptr, there.shape, there.strides, there.dtype), view)


def test_a_missing_driver_is_explained(monkeypatch):
    def no_driver():
        raise cupy.cuda.runtime.CUDARuntimeError(35)

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", no_driver)
    with pytest.raises(RuntimeError, match=r"driver.*cuda13.*cuda12"):
        backends.for_device("cuda")


def test_rocm_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(cupy.cuda.runtime, "is_hip", True)
    with pytest.raises(RuntimeError, match=r"NVIDIA.*CuPy is built for AMD's ROCm.*'cpu'"):
        backends.for_device("cuda")
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(version=SimpleNamespace(hip="7.0")))
    with pytest.raises(ImportError, match="torch is built for AMD's ROCm"):
        backends.for_device("cuda")


def test_without_cupy_asking_for_cuda_says_what_to_install():
    script = (
        "import sys; sys.modules['cupy'] = None; import qarray as qa;"
        "qa.from_codes([1], 1.0, 'q4_0').to_device('cuda')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: device 'cuda' needs CuPy" in done.stderr
    assert '".[cuda13]"' in done.stderr


def test_indexes_past_32_bits():
    if not HAS_GPU:
        pytest.skip("needs a GPU, since the emulator would take hours")
    if cupy.cuda.Device().mem_info[0] < 8 << 30:
        pytest.skip("needs 8 GiB of free GPU memory")
    x = cupy.zeros(2**31 + 64, np.float16)
    x[-1] = -8
    q = qa.quantize(x, "q4_0")
    x[-64:] = 1
    assert q.dequantize(out=x)[-64:].get().tolist() == [0] * 63 + [-8]


def test_a_repeated_product_follows_its_operands_and_still_refuses_wrong_ones(cuda):
    x, w = normal(2, 64), qa.quantize(varied(9, 64), "q4_0")
    there = cuda.put(w)
    for weights in there, qa.preshuffle(there):
        for rows in x, 2 * x, x[::-1], x[:1], x.astype(np.float16), x:
            assert_obeys_law((cuda.put(rows) @ weights.T).get(), rows, w.T)
        with pytest.raises(ValueError, match="inner sizes differ"):
            cuda.put(x) @ weights
    with pytest.raises(ValueError, match="cuda:0 and cpu"):
        cuda.put(x) @ w.T
