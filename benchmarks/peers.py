"""Our CPU peers as callables: ggml (llama.cpp's kernels), onnxruntime and NumPy's BLAS.

ggml comes from the ggml-python package, which pip builds for this processor.
"""

from __future__ import annotations

import ctypes as C
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from .timing import THREADS, Array, Call, cold_copies, rotate, split


class Unavailable(Exception):
    """This peer cannot run on this machine."""


@dataclass(frozen=True)
class Matmul:
    """One peer's quantized form of a weight matrix."""

    bind: Callable[[Array], Call]  # x -> call for x @ w.T, on its own copy of the weights
    dense: Callable[[], Array]  # the float32 weights that the codes stand for
    nbytes: int
    activations: Literal["f32", "int8"]  # what x is rounded to before multiplying

    def cold(self, x: Array) -> Call:
        """Like bind, but each call finds its weights evicted from the caches."""
        return rotate([self.bind(x) for _ in range(cold_copies(self.nbytes))])


@dataclass(frozen=True)
class Codec:
    """One peer's round trip."""

    quantize: Call
    dequantize: Call


def _symmetric(w: Array, bits: int, block: int) -> tuple[Array, Array]:
    """Int8 codes [N, K/block, block] and their scales [N, K/block, 1]."""
    blocks = w.reshape(len(w), -1, block)
    peak = np.maximum(np.abs(blocks).max(-1, keepdims=True), np.float32(1e-30))
    scales = peak / np.float32(2 ** (bits - 1) - 1)
    return np.rint(blocks / scales).astype(np.int8), scales


# ggml

GGML_TYPES = {"Q4_0": 2, "Q8_0": 8, "IQ4_NL": 20, "MXFP4": 39, "NVFP4": 40}
GGML_TYPES |= {"Q2_K": 10, "Q3_K": 11, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14, "IQ4_XS": 23}
_P, _INT, _I64, _SIZE = C.c_void_p, C.c_int, C.c_int64, C.c_size_t


class _InitParams(C.Structure):
    _fields_ = [("size", _SIZE), ("buffer", _P), ("no_alloc", C.c_bool)]


class _Traits(C.Structure):
    _fields_ = [
        ("name", C.c_char_p),
        ("block", _I64),
        ("interleave", _I64),
        ("block_bytes", _SIZE),
        ("quantized", C.c_bool),
        ("to_float", C.CFUNCTYPE(None, _P, _P, _I64)),
    ]


_GGML_API: dict[str, tuple[Any, ...]] = {  # result type, then argument types
    "init": (_P, _InitParams),
    "free": (None, _P),
    "new_tensor_2d": (_P, _P, _INT, _I64, _I64),
    "new_tensor_3d": (_P, _P, _INT, _I64, _I64, _I64),
    "mul_mat": (_P, _P, _P, _P),
    "mul_mat_id": (_P, _P, _P, _P, _P),
    "new_graph": (_P, _P),
    "build_forward_expand": (None, _P, _P),
    "get_data": (_P, _P),
    "get_type_traits": (C.POINTER(_Traits), _INT),
    "quantize_chunk": (_SIZE, _INT, _P, _P, _I64, _I64, _I64, _P),
    "threadpool_params_init": (None, _P, _INT),
    "threadpool_new": (_P, _P),
    "backend_cpu_init": (_P,),
    "backend_cpu_reg": (_P,),
    "backend_cpu_buffer_type": (_P,),
    "backend_cpu_set_n_threads": (None, _P, _INT),
    "backend_cpu_set_threadpool": (None, _P, _P),
    "backend_get_device": (_P, _P),
    "backend_reg_get_proc_address": (_P, _P, C.c_char_p),
    "backend_buft_name": (C.c_char_p, _P),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_buffer_free": (None, _P),
    "backend_tensor_set": (None, _P, _P, _SIZE, _SIZE),
    "backend_graph_compute": (_INT, _P, _P),
    "log_set": (None, _P, _P),
    "cpu_has_avx2": (_INT,),
    "cpu_has_avx512": (_INT,),
    "cpu_has_neon": (_INT,),
    "cpu_has_dotprod": (_INT,),
}


@cache
def _ggml() -> SimpleNamespace:
    package = find_spec("ggml")
    if package is None or package.origin is None:
        raise Unavailable("ggml-python is not installed")
    folder = Path(package.origin).with_name("lib")
    C.CDLL(str(folder / "libggml-base.so"))
    lib, g = C.CDLL(str(folder / "libggml-cpu.so")), SimpleNamespace()
    for name, signature in _GGML_API.items():
        setattr(g, name, C.CFUNCTYPE(*signature)((f"ggml_{name}", lib)))
    if not (g.cpu_has_avx2() or g.cpu_has_neon()):
        raise Unavailable("this ggml was built without AVX2 or NEON and would be a straw man")
    g.mute = C.CFUNCTYPE(None, _INT, _P, _P)(lambda *_: None)
    g.log_set(g.mute, None)
    g.backend = g.backend_cpu_init()
    params = (_I64 * 512)()  # opaque to us, and larger than the struct
    g.threadpool_params_init(params, THREADS)
    g.backend_cpu_set_n_threads(g.backend, THREADS)
    g.backend_cpu_set_threadpool(g.backend, g.threadpool_new(params))
    address = g.backend_reg_get_proc_address(
        g.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
    )
    extras = C.CFUNCTYPE(C.POINTER(_P), _P)(address)(g.backend_get_device(g.backend))
    g.buffers = {g.backend_buft_name(b).decode(): b for b in itertools.takewhile(bool, extras)}
    g.buffers["CPU"] = g.backend_cpu_buffer_type()
    return g


def ggml_codec(w: Array, kind: str, reuse: bool = False) -> Codec:
    """ggml's row functions are single-threaded; we give each thread a share of the rows."""
    g, code, (n, k) = _ggml(), GGML_TYPES[kind], w.shape
    traits = g.get_type_traits(code).contents

    def encode(src: Array, dst: Array) -> None:
        g.quantize_chunk(code, src.ctypes.data, dst.ctypes.data, 0, len(src), k, None)

    def decode(src: Array, dst: Array) -> None:
        traits.to_float(src.ctypes.data, dst.ctypes.data, dst.size)

    def convert(work: Callable[..., None], src: Array, like: Array, fresh: bool) -> Array:
        dst = np.empty_like(like) if fresh else like
        split(work, src, dst)
        return dst

    packed = np.empty((n, k // traits.block * traits.block_bytes), np.uint8)
    split(encode, w, packed)
    return Codec(
        partial(convert, encode, w, packed, not reuse),
        partial(convert, decode, packed, np.empty_like(w), not reuse),
    )


def ggml_matmul(w: Array, kind: str, repack: bool = False) -> Matmul:
    """`repack` keeps the weights in the interleaved layout, as llama.cpp does where it can."""
    g, n = _ggml(), len(w)
    # Filling a repack buffer with a tensor that it has no layout for would crash inside ggml.
    repackable = "CPU_REPACK" in g.buffers and (g.cpu_has_avx2() or g.cpu_has_dotprod())
    kinds = ["Q4_0", "IQ4_NL", "MXFP4", "Q4_K"] + ["Q2_K"] * g.cpu_has_avx512()
    if repack and not (repackable and kind in kinds and n % 8 == 0):
        raise Unavailable("no repacked layout for this type, shape and CPU")
    codec = ggml_codec(w, kind)
    packed = codec.quantize()

    def bind(x: Array) -> Call:
        return _ggml_graph(
            "mul_mat", [(kind, w.shape, packed), ("F32", x.shape, x)], repack, (len(x), n)
        )

    return Matmul(bind, codec.dequantize, packed.nbytes, "int8")


def ggml_experts(w: Array, kind: str, x: Array, chosen: Array, repack: bool) -> Call:
    """`mul_mat_id`: `[tokens, top, N]` from experts `[E, N, K]` and `x[tokens, K]`."""
    packed = ggml_codec(w.reshape(-1, w.shape[-1]), kind).quantize()
    operands = [
        (kind, w.shape, packed),
        ("F32", (len(x), 1, x.shape[1]), x),
        ("I32", chosen.shape, chosen.astype(np.int32)),
    ]
    return _ggml_graph("mul_mat_id", operands, repack, (*chosen.shape, w.shape[1]))


def _ggml_graph(operation: str, operands: list[Any], repack: bool, shape: tuple[int, ...]) -> Call:
    """One operation on `(type, shape, bytes)` operands, of which the first is the weights."""
    g, types = _ggml(), GGML_TYPES | {"F32": 0, "I32": 26}
    contexts = [g.init(_InitParams(1 << 20, None, True)) for _ in range(2)]
    tensors = [
        getattr(g, f"new_tensor_{len(sizes)}d")(contexts[i > 0], types[kind], *sizes[::-1])
        for i, (kind, sizes, _) in enumerate(operands)
    ]
    product = getattr(g, operation)(contexts[1], *tensors)
    homes = g.buffers["CPU_REPACK" if repack else "CPU"], g.buffers["CPU"]
    buffers = list(map(g.backend_alloc_ctx_tensors_from_buft, contexts, homes))
    for tensor, (*_, data) in zip(tensors, operands, strict=True):
        data = np.ascontiguousarray(data)
        g.backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
    graph = g.new_graph(contexts[1])
    g.build_forward_expand(graph, product)
    memory = (C.c_float * int(np.prod(shape))).from_address(g.get_data(product))
    out = np.frombuffer(memory, np.float32).reshape(shape)
    for context, buffer in zip(contexts, buffers, strict=True):  # freed with `out`
        weakref.finalize(memory, g.backend_buffer_free, buffer)
        weakref.finalize(memory, g.free, context)

    def call() -> Array:
        if g.backend_graph_compute(g.backend, graph):
            raise RuntimeError("ggml could not compute the graph")
        return out

    return call


# ONNX Runtime


@cache
def _ort() -> Any:
    import onnxruntime as ort

    # One pool for all sessions, or a cold rotation would leave dozens of pools spinning.
    # From here on, every session in this process must set use_per_session_threads = False.
    ort.capi._pybind_state.set_global_thread_pool_sizes(THREADS, 1)
    return ort


def ort_matmul(w: Array, bits: int, block: int, int8: bool) -> Matmul:
    from onnx import TensorProto, helper, numpy_helper

    ort, (n, k) = _ort(), w.shape
    codes, scales = _symmetric(w, bits, block)
    packed = codes.view(np.uint8) + np.uint8(2 ** (bits - 1))
    if bits == 4:
        packed = packed[..., 0::2] | packed[..., 1::2] << 4
    node = helper.make_node(
        "MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft",
        K=k, N=n, bits=bits, block_size=block, accuracy_level=4 if int8 else 0,
    )  # fmt: skip
    graph = helper.make_graph(
        [node],
        "peer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["M", k])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["M", n])],
        [numpy_helper.from_array(packed, "w"), numpy_helper.from_array(scales[..., 0], "s")],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def bind(x: Array) -> Call:
        options = ort.SessionOptions()
        options.use_per_session_threads = False
        session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return lambda: session.run(["y"], {"x": x})[0]

    nbytes = packed.nbytes + scales.nbytes
    return Matmul(bind, lambda: (codes * scales).reshape(n, k), nbytes, "int8" if int8 else "f32")


def numpy_matmul(w: Array) -> Matmul:
    return Matmul(lambda x: partial(np.matmul, x, w.copy().T), lambda: w, w.nbytes, "f32")
