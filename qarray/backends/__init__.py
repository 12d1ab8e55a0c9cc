"""Back ends, and the choice of one for an array or a device. Internal.

Each is imported on first use, so that `import qarray` loads neither Numba nor CuPy.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from .._common import Array, unknown_name
from .protocol import Backend

_host: Backend | None = None


def host() -> Backend:
    """The back end for NumPy arrays."""
    global _host
    if _host is None:
        from .reference import ReferenceBackend

        _host = ReferenceBackend()
    return _host


@contextmanager
def host_replaced_by(backend: Backend) -> Iterator[None]:
    """Serve NumPy arrays with another back end, in every thread, to check one against another."""
    global _host
    previous, _host = _host, backend
    try:
        yield
    finally:
        _host = previous


def is_device_array(value: object) -> bool:
    """Whether `value` is an array that a back end other than the host's serves."""
    return False


def for_array(array: Array) -> Backend:
    assert isinstance(array, np.ndarray)
    return _host or host()


def for_device(device: str) -> Backend:
    if device == "cpu":
        return host()
    raise unknown_name("device", device, ["cpu"])
