"""Device memory is host memory."""

from types import SimpleNamespace

import numpy as np


def host_view(address, shape, strides, dtype):
    """A NumPy array over memory that something else owns."""
    bits = f"<u{np.dtype(dtype).itemsize}"
    interface = {"data": (address, False), "shape": shape, "strides": strides, "typestr": bits}
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "version": 3})).view(dtype)
