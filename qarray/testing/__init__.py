"""An oracle for other people's kernels. It needs no test framework."""

from ._differences import Diff, assert_quantized, diff
from ._inputs import hard_inputs
from ._products import assert_product

__all__ = ["Diff", "assert_product", "assert_quantized", "diff", "hard_inputs"]
