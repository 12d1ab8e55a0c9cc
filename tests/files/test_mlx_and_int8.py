"""MLX's float modes and bitsandbytes' int8, in files that are built from raw codes."""

import ml_dtypes
import numpy as np
import pytest

import qarray as qa

from ..support.foreign_files import codes, quantized_by, spread, stream, write_folder
from ..support.helpers import assert_same_bits

E2M1, E4M3, E8M0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu


@pytest.mark.parametrize(
    ("mode", "bits", "group", "element", "scale"),
    [("mxfp4", 4, 32, E2M1, E8M0), ("mxfp8", 8, 32, E4M3, E8M0), ("nvfp4", 4, 16, E2M1, E4M3)],
)
def test_mlxs_float_modes(tmp_path, mode, bits, group, element, scale):
    fields = codes(bits, 3, 64).astype(np.uint8)
    fields[fields & 127 == 127] = 0  # NaN
    scales = codes(4, 3, 64 // group, seed=1).astype(np.uint8) + 110
    tensors = {"m.weight": stream(fields, bits, np.uint32), "m.scales": scales}
    settings = {"bits": 4, "group_size": 64, "m": {"bits": None, "group_size": None, "mode": mode}}
    q = qa.load(write_folder(tmp_path, tensors, {"quantization": settings}))["m.weight"]
    factors = spread(scales.view(scale).astype("f4"), fields.shape, columns=group)
    assert_same_bits(q.astype("f4"), fields.view(element).astype("f4") * factors)


def test_bitsandbytes_int8_in_rows_but_not_in_a_gpus_tiles(tmp_path):
    values, peaks = (codes(8, 3, 64) - 128).astype(np.int8), np.float32([1, 0.3, 7])
    tensors = {"m.weight": values, "m.SCB": peaks, "m.weight_format": np.array(0, np.uint8)}
    with qa.load(write_folder(tmp_path, tensors, quantized_by("bitsandbytes"))) as model:
        assert list(model) == ["m.weight"]
        want = values * peaks[:, None] * np.float32(1 / 127)
        np.testing.assert_array_max_ulp(model["m.weight"].dequantize(), want, 2)
    tensors["m.weight_format"] = np.array(3, np.uint8)
    with pytest.raises(ValueError, match="in a GPU's tiles"):
        qa.load(write_folder(tmp_path, tensors, quantized_by("bitsandbytes")))["m.weight"]
