"""`load` and `save`: our own files, and other tools' checkpoints."""

from .reading import load
from .writing import save

__all__ = ["load", "save"]
