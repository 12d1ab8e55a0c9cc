"""NumPy's .npy, as one tensor named after the file. It is never unpickled."""

from __future__ import annotations

import io
import math
import tokenize

from numpy.lib import format as npy_format

from ..._common import Array
from ..tensors import Entry
from .raw import RawFile, is_shape


def recognizes(start: bytes) -> bool:
    return start.startswith(npy_format.MAGIC_PREFIX)


def entries(file: RawFile) -> dict[str, Entry]:
    head, name = io.BytesIO(file.bytes_at(0, 1 << 16)), file.path.stem
    try:
        first = npy_format.read_magic(head) == (1, 0)
        parse = npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0
        shape, fortran, dtype = parse(head)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise file.error(f"the .npy header is cut or corrupt ({error})") from None
    if dtype.kind not in "biufc":
        raise file.error(
            f"its dtype is {dtype}, not a number type; save it as float32 "
            "(a .npy file cannot record bfloat16, but qarray.save can)"
        )
    start = head.tell()
    if not is_shape(shape) or start + math.prod(shape) * dtype.itemsize > file.size:
        raise file.error(f"{file.size} bytes cannot hold {dtype} of shape {shape}; the file is cut")

    def read() -> Array:
        if fortran:
            return file.array_at(start, shape[::-1], dtype, name).T
        return file.array_at(start, shape, dtype, name)

    size = math.prod(shape) * dtype.itemsize
    return {name: Entry(shape, dtype, read, stored_as=dtype.name, stored_bytes=size)}
