"""What a quantized array stores, and the views of it that need no kernel."""

from .layout import Layout, Pieces, as_lines, axis_last, per_inner_block, total_bytes
from .parts import Parts, Regrid

__all__ = [
    "Layout",
    "Parts",
    "Pieces",
    "Regrid",
    "as_lines",
    "axis_last",
    "per_inner_block",
    "total_bytes",
]
