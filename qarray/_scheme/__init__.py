"""Formats as plain values: elements, scale types, blocks, schemes and the rules for scales."""

from .scheme import Scheme, as_scheme, element_of, presets, scale_type_of, scheme_name

__all__ = ["Scheme", "as_scheme", "element_of", "presets", "scale_type_of", "scheme_name"]
