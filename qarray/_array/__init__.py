"""The public classes and functions, and NumPy's dispatch to them."""

from .quantized import QuantizedArray, _restore

__all__ = ["QuantizedArray", "_restore"]
