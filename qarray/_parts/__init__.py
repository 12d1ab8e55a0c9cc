"""What a quantized array stores, and the views of it that need no kernel."""

from .layout import Layout, Pieces, as_lines, axis_last, total_bytes
from .parts import Parts

__all__ = ["Layout", "Parts", "Pieces", "as_lines", "axis_last", "total_bytes"]
