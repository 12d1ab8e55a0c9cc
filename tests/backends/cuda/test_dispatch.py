"""Real `cupy.ndarray`s, over host memory, through the public API and the real launch code."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import qarray as qa
from qarray import backends
from qarray.backends.cuda import devices
from qarray.backends.cuda.backend import CudaBackend
from qarray.backends.cuda.gpu import Gpu

from ...support.helpers import BFLOAT16, assert_same_array, assert_same_bits, normal, varied
from ...support.targets import REFERENCE, assert_obeys_law
from .emulator import Device, EmulatedGpu, host_view
from .targets import Hardware, emulated, on_hardware

cupy = pytest.importorskip("cupy")


def on_host(array):
    return host_view(array.data.ptr, array.shape, array.strides, array.dtype)


class CupyOnHost(EmulatedGpu):
    """CuPy's views work without a driver, but its copies and fills do not."""

    address = Gpu.address

    def empty(self, shape, dtype):
        memory = super().empty((int(np.prod(shape)) + 1,), dtype)
        owned = cupy.cuda.UnownedMemory(memory.ctypes.data, memory.nbytes, memory, self.index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(owned, 0))

    def zeros(self, shape, dtype):
        return self.upload(np.zeros(shape, dtype))

    def upload(self, array):
        there = self.empty(array.shape, array.dtype)
        on_host(there)[...] = array
        return there

    def download(self, array):
        return on_host(array).copy()


@pytest.fixture
def gpus(monkeypatch):
    emulated()  # skips without g++
    gpus = [CupyOnHost(arrays=cupy, index=index) for index in range(2)]
    monkeypatch.setattr(devices, "_backends", dict(enumerate(map(CudaBackend, gpus))))
    monkeypatch.setattr(devices, "count", lambda: 2)
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: 1)
    with backends.host_replaced_by(REFERENCE.backend):
        yield gpus


@pytest.mark.parametrize("preset", ["nvfp4", "nf4", "int8_tensor"])
def test_results_stay_on_the_device_of_the_input(gpus, preset):
    x = varied(40, 130)
    q, want = qa.quantize(gpus[1].upload(x)[::-2, 2:], preset), qa.quantize(x[::-2, 2:], preset)
    assert q.device == "cuda:1"
    assert_same_array(q.to_device("cpu"), want)
    for got, expected in (q.dequantize(), want.dequantize()), (q.codes(), want.codes()):
        assert isinstance(got, cupy.ndarray) and got.device.id == 1
        assert_same_bits(on_host(got), expected)
    for rows in 1, 20:
        activations = normal(rows, 128)
        product = gpus[1].upload(activations) @ q.T
        assert_obeys_law(on_host(product), activations, want.T)
    assert not gpus[0].launched


def test_preshuffled_weights_take_bfloat16_cupy_arrays(gpus):
    x, w = normal(3, 200).astype(BFLOAT16), qa.quantize(varied(130, 200), "q4_0")
    p = qa.preshuffle(w.to_device("cuda:0"))
    assert_obeys_law(gpus[0].download(gpus[0].upload(x) @ p.T), x, w.T)
    assert_same_array(p.unshuffle().to_device("cpu"), w)


def test_cupy_indices_choose_experts(gpus):
    x, w, chosen = normal(3, 1, 1, 64), qa.quantize(varied(4, 9, 64), "q4_0"), [[3, -1], [0, 2]]
    p, indices = qa.preshuffle(w.to_device("cuda:0")), gpus[0].upload(np.array([*chosen, [4, -5]]))
    got = gpus[0].download(qa.matmul(gpus[0].upload(x), p.mT, indices=indices))
    assert_obeys_law(got[:2], x[:2], w[np.array(chosen)].mT)
    assert np.isnan(got[2]).all()


def test_moves_keep_the_bits_and_cuda_means_the_current_gpu(gpus):
    q = qa.quantize(varied(5, 70), "nvfp4", axis=0)
    assert q.to_device("cuda").device == "cuda:1"
    assert q.to_device(cupy.cuda.Device(0)).device == "cuda:0"
    assert_same_array(q.to_device("cuda").to_device("cuda:0").to_device("cpu"), q)


def test_nothing_moves_unasked(gpus):
    x = normal(2, 64)
    q = qa.quantize(x, "q4_0").to_device("cuda:0")
    with pytest.raises(ValueError, match="cpu and cuda:0"):
        x @ q.T
    with pytest.raises(ValueError, match="cuda:1 and cuda:0"):
        gpus[1].upload(x) @ q.T
    with pytest.raises(ValueError, match="different devices"):
        q.dequantize(out=x)
    with pytest.raises(TypeError, match="to_device"):
        np.asarray(q)


def test_bad_devices_are_named(gpus, monkeypatch):
    q = qa.quantize([1.0], "q4_0")
    with pytest.raises(ValueError, match=r"'cuda:2'.*0 to 1"):
        q.to_device("cuda:2")
    with pytest.raises(ValueError, match="unknown device 'gpu'"):
        q.to_device("gpu")
    monkeypatch.setattr(Device, "compute_capability", "75")
    with pytest.raises(RuntimeError, match=r"sm_75.*sm_80"):
        EmulatedGpu()


def test_the_target_for_a_gpu_keeps_strides_and_alignment(gpus):
    target = Hardware(SimpleNamespace(asarray=gpus[0].upload, ndarray=cupy.ndarray))
    x = normal(6, 9)
    for view in x[::-2, 1:], x.T, x[:, ::-3], np.broadcast_to(x[1], (3, 9)):
        there = target.put(view)
        assert (there.strides, there.data.ptr % 16) == (view.strides, view.ctypes.data % 16)
        assert_same_bits(on_host(there), view)


def test_cupy_has_what_the_emulator_stands_in_for():
    for name, stand_in in vars(EmulatedGpu().xp.cuda).items():
        if name != "cublas":  # merely looking it up would load the library
            real = getattr(cupy.cuda, name)
            members = vars(stand_in) if name in ("driver", "device") else {}
            assert all(hasattr(real, member) for member in members), name
    assert cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES == 8
    assert hasattr(cupy.cuda.Module, "get_function") and hasattr(cupy.cuda.Function, "ptr")


def test_a_missing_driver_is_explained(monkeypatch):
    def no_driver():
        raise cupy.cuda.runtime.CUDARuntimeError(35)

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", no_driver)
    with pytest.raises(RuntimeError, match=r"driver.*cuda13.*cuda12"):
        backends.for_device("cuda")


def test_without_cupy_asking_for_cuda_says_what_to_install():
    script = (
        "import sys; sys.modules['cupy'] = None; import qarray as qa;"
        "qa.from_codes([1], 1.0, 'q4_0').to_device('cuda')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: device 'cuda' needs CuPy" in done.stderr
    assert '".[cuda13]"' in done.stderr


def test_hardware_work_goes_on_the_current_stream_and_does_not_wait():
    cuda = on_hardware()
    x, stream = varied(8, 256).astype(BFLOAT16), cupy.cuda.Stream(non_blocking=True)
    with stream:
        there = cuda.put(x)

        def work():
            q = qa.quantize(there, "nvfp4", check_finite=False)
            return qa.matmul(there, qa.preshuffle(q).T, dtype=np.float32)

        work()  # loads the kernels
        stream.begin_capture()  # a wait is now an error, and other streams' work is left out
        result = work()
        graph = stream.end_capture()
        result.fill(np.nan)
        graph.launch(stream)
        assert_obeys_law(result.get(), x, REFERENCE.quantize(x, "nvfp4").T)


def test_hardware_graphs_follow_the_indices_that_they_find():
    cuda = on_hardware()
    x, w = normal(3, 1, 64), REFERENCE.quantize(varied(4, 9, 64), "q4_0")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, b, indices = cuda.put(x), cuda.put(w).mT, cupy.zeros(3, np.int32)
        qa.matmul(a, b, indices=indices)  # loads the kernels
        stream.begin_capture()
        result = qa.matmul(a, b, indices=indices)
        graph = stream.end_capture()
        indices.fill(2)
        graph.launch(stream)
        assert_obeys_law(result.get(), x, w[2].T)


def test_hardware_indexes_past_32_bits():
    on_hardware()
    if cupy.cuda.Device().mem_info[0] < 8 << 30:
        pytest.skip("needs 8 GiB of free GPU memory")
    x = cupy.zeros(2**31 + 64, np.float16)
    x[-1] = -8
    q = qa.quantize(x, "q4_0")
    x[-64:] = 1
    assert q.dequantize(out=x)[-64:].get().tolist() == [0] * 63 + [-8]
