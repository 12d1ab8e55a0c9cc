"""NumPy for quantized tensors."""

from ._array import QuantizedArray, dequantize
from ._constructors import from_codes, from_words
from ._matmul import matmul
from ._preshuffled import PreshuffledMatrix, preshuffle
from ._quantize import quantize
from ._scheme import Scheme, presets

__version__ = "0.1.0"

__all__ = [
    "PreshuffledMatrix",
    "QuantizedArray",
    "Scheme",
    "dequantize",
    "from_codes",
    "from_words",
    "matmul",
    "presets",
    "preshuffle",
    "quantize",
]
