"""A strict stand-in for a GPU: arrays that refuse to mix with NumPy's, and a count of transfers.

It shows that the front end keeps to the back-end protocol. It says nothing about CuPy itself.
"""

from contextlib import contextmanager

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from qarray import backends
from qarray._parts import Parts
from qarray.backends.reference import ReferenceBackend

REFERENCE = ReferenceBackend()


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was mixed with device arrays")
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrap, value))
    return value.data if isinstance(value, DeviceArray) else value


def _call(function, *args, computes=True, **options):
    assert DEVICE.depth or not computes, f"{function} ran outside active()"
    result = function(*_unwrap(args), **{key: _unwrap(v) for key, v in options.items()})
    return (
        DeviceArray(np.asarray(result)) if isinstance(result, np.ndarray | np.generic) else result
    )


class DeviceArray(NDArrayOperatorsMixin):
    def __init__(self, data):
        self.data = data

    def __array__(self, dtype=None, copy=None):
        raise TypeError("implicit conversion to a NumPy array")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return _call(getattr(ufunc, method), *inputs, **options)

    def __array_function__(self, function, types, args, options):
        return _call(function, *args, **options)

    def __getattr__(self, name):
        if name in ("shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides", "flags"):
            return getattr(self.data, name)
        if name not in ("transpose", "view", "reshape", "copy", "astype", "swapaxes"):
            raise AttributeError(name)
        computes = name not in ("transpose", "view", "swapaxes") and not (
            name == "reshape" and self.data.flags.c_contiguous
        )
        return lambda *a, **k: _call(getattr(self.data, name), *a, computes=computes, **k)

    def __getitem__(self, key):
        gathers = any(isinstance(k, DeviceArray) for k in (key if type(key) is tuple else [key]))
        return _call(self.data.__getitem__, key, computes=gathers)

    def __setitem__(self, key, value):
        _call(self.data.__setitem__, key, value)


class _Module:
    def __getattr__(self, name):
        if name in ("lib", "stride_tricks"):
            return self
        computes = name not in ("moveaxis", "broadcast_to", "as_strided")
        function = getattr(np.lib.stride_tricks if name == "as_strided" else np, name)
        return lambda *a, **k: _call(function, *a, computes=computes, **k)


class StandInBackend:
    device, xp, depth, downloaded = "cuda:0", _Module(), 0, 0

    @contextmanager
    def active(self):
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def empty(self, shape, dtype):
        return DeviceArray(np.empty(shape, dtype))

    def allocator(self, shape, dtype):
        return lambda: self.empty(shape, dtype)

    def from_host(self, array):
        assert isinstance(array, np.ndarray)
        return DeviceArray(array.copy())

    def to_host(self, array):
        self.downloaded += array.nbytes
        return array.data.copy()

    def codes(self, parts):
        return DeviceArray(REFERENCE.codes(parts.converted(_unwrap)))

    def plan_quantize(self, problem):
        fill = REFERENCE.plan_quantize(problem)
        return lambda x, out, weights: fill(x.data, out.converted(_unwrap), _unwrap(weights))

    def plan_for_any_length(self, problem):
        return None

    def plan_matmul(self, problem):
        multiply = REFERENCE.plan_matmul(problem)
        return lambda *arrays: multiply(
            *(x.converted(_unwrap) if isinstance(x, Parts) else _unwrap(x) for x in arrays)
        )

    def plan_dequantize(self, problem):
        decode = REFERENCE.plan_dequantize(problem)
        return lambda parts, out: decode(parts.converted(_unwrap), out.data)


DEVICE = StandInBackend()


def install(patch):
    """Serve `cuda:0` with the stand-in, and the CPU with the reference."""

    def on_device(value):
        return isinstance(value, DeviceArray)

    patch.setattr(backends, "is_device_array", on_device)
    patch.setattr(backends, "for_array", lambda a: DEVICE if on_device(a) else REFERENCE)
    patch.setattr(backends, "for_device", lambda name: REFERENCE if name == "cpu" else DEVICE)
