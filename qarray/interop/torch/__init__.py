"""torch models on qarray's kernels. Needs the `torch` extra."""

from ..._text import optional_module as _optional_module

_optional_module("torch", "torch", "qarray.interop.torch")

from ._importance import gather_importance  # noqa: E402
from ._linear import QuantizedLinear  # noqa: E402
from ._surgery import quantize_model  # noqa: E402

__all__ = ["QuantizedLinear", "gather_importance", "quantize_model"]
