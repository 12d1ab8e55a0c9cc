"""NumPy for quantized tensors."""

from . import plot as plot  # loads matplotlib only when it draws
from ._array import QuantizedArray, dequantize
from ._compare import compare
from ._constructors import from_codes, from_words
from ._files import load, save
from ._matmul import matmul
from ._preshuffled import PreshuffledMatrix, preshuffle
from ._quantize import quantize
from ._scheme import Scheme, presets

__version__ = "0.1.0"

__all__ = [
    "PreshuffledMatrix",
    "QuantizedArray",
    "Scheme",
    "compare",
    "dequantize",
    "from_codes",
    "from_words",
    "load",
    "matmul",
    "presets",
    "preshuffle",
    "quantize",
    "save",
]
