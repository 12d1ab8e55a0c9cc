"""An oracle for other people's kernels. It needs no test framework."""

from ._differences import diff
from ._inputs import hard_inputs
from ._products import assert_product

__all__ = ["assert_product", "diff", "hard_inputs"]
