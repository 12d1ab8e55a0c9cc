"""`Scheme`, the description of a format, and the presets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, Literal

import numpy as np

from .._common import unknown_name
from .._float_mode import keeps_subnormals
from .blocks import Block, check_block
from .elements import Element, codebook_element, custom_element, named_element
from .scale_types import OFFSET_TYPES, SCALE_TYPES, ScaleType

AFFINE_KINDS = ("zero_point", "offset")


@dataclass(frozen=True, eq=False, repr=False)
class Scheme:
    """A quantized format: a frozen, hashable value.

    A value decodes as ``(T[code] - zero_point) * (scale * global_scale) + offset``, where ``T``
    is the element's table.

    Parameters
    ----------
    element
        ``int2`` to ``int8`` (full range), ``int2s`` to ``int8s`` (symmetric), ``uint2`` to
        ``uint8``, ``e2m1``, ``e2m3``, ``e3m2``, ``e4m3``, ``e5m2``, a named codebook (``nf4``,
        ``iq4_nl``, ``cb4``) or a tuple of 2^bits floats.
    block
        The values that share a scale. ``None`` is the whole tensor, an integer is that many
        along the packed axis, and a tuple is a right-aligned rectangle. ``-1`` is a whole axis.
    scale
        How inner scales are stored: ``float32``, ``float16``, ``bfloat16``, ``e4m3``,
        ``ue4m3`` or ``e8m0``.
    two_level
        Whether one float32 global scale stands above the inner scales.
    affine
        ``"zero_point"`` for an integer per block, ``"offset"`` for a float per block, or None.

    Examples
    --------
    >>> Scheme("int4", block=32, scale="float16") == presets["q4_0"]
    True
    """

    element: str | tuple[float, ...]
    _: KW_ONLY
    block: Block
    scale: str = "float32"
    two_level: bool = False
    affine: Literal["zero_point", "offset"] | None = None
    _key: ClassVar[tuple[Any, ...]]  # set on each instance, but kept out of the dataclass's fields

    @keeps_subnormals
    def __post_init__(self) -> None:
        store = partial(object.__setattr__, self)
        if isinstance(self.element, str):
            element = named_element(self.element)
        else:
            element = custom_element(self.element)
            store("element", tuple(element.table.tolist()))
        store("block", check_block(self.block))
        if not isinstance(self.scale, str) or self.scale not in SCALE_TYPES:
            raise unknown_name("scale", self.scale, SCALE_TYPES)
        if not isinstance(self.two_level, bool | np.bool_):
            raise TypeError(f"two_level must be True or False, not {self.two_level!r}")
        store("two_level", bool(self.two_level))
        self._check_affine(element)
        # A codebook is compared by its bytes, since 0.0 == -0.0 but they decode differently.
        name = self.element if isinstance(self.element, str) else element.table.tobytes()
        store("_key", (name, self.block, self.scale, self.two_level, self.affine))

    def _check_affine(self, element: Element) -> None:
        if self.affine is not None and self.affine not in AFFINE_KINDS:
            raise unknown_name("affine", self.affine, AFFINE_KINDS)
        if self.affine == "zero_point" and not element.is_integer:
            raise ValueError(
                f"affine='zero_point' needs an integer element, not {self.element!r}; "
                "use affine='offset'"
            )
        if self.affine == "offset" and self.scale not in OFFSET_TYPES:
            raise ValueError(
                f"affine='offset' stores offsets in the scale's type, so scale={self.scale!r} "
                f"will not do; use {', '.join(OFFSET_TYPES)}"
            )

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Scheme) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.element, self.block, self.scale, self.two_level, self.affine)

    def __repr__(self) -> str:
        defaults = {"scale": "float32", "two_level": False, "affine": None}
        options = "".join(
            f", {name}={getattr(self, name)!r}"
            for name, default in defaults.items()
            if getattr(self, name) != default
        )
        return f"Scheme({self.element!r}, block={self.block!r}{options})"


def _rebuild(element: Any, block: Block, scale: str, two_level: bool, affine: Any) -> Scheme:
    return Scheme(element, block=block, scale=scale, two_level=two_level, affine=affine)


_rebuild.__module__ = "qarray._scheme"  # as every pickle names it


def element_of(scheme: Scheme) -> Element:
    name = scheme._key[0]
    return named_element(name) if isinstance(name, str) else codebook_element(name)


def scale_type_of(scheme: Scheme) -> ScaleType:
    return SCALE_TYPES[scheme.scale]


presets: Mapping[str, Scheme] = MappingProxyType(
    {
        "int8_tensor": Scheme("int8s", block=None),
        "int8_row": Scheme("int8s", block=-1),
        "int8_b32": Scheme("int8s", block=32),
        "int8_two_level": Scheme("int8s", block=32, scale="ue4m3", two_level=True),
        "q8_0": Scheme("int8s", block=32, scale="float16"),
        "q4_0": Scheme("int4", block=32, scale="float16"),
        "iq4_nl": Scheme("iq4_nl", block=32, scale="float16"),
        "int4_g128": Scheme("int4", block=128, scale="float16"),
        "int4_g128_e4m3": Scheme("int4", block=128, scale="e4m3", two_level=True),
        "fp8_tensor": Scheme("e4m3", block=None),
        "fp8_row": Scheme("e4m3", block=-1),
        "fp8_block": Scheme("e4m3", block=(128, 128)),
        "mxfp8": Scheme("e4m3", block=32, scale="e8m0"),
        "mxfp8_e5m2": Scheme("e5m2", block=32, scale="e8m0"),
        "mxfp6_e2m3": Scheme("e2m3", block=32, scale="e8m0"),
        "mxfp6_e3m2": Scheme("e3m2", block=32, scale="e8m0"),
        "mxfp4": Scheme("e2m1", block=32, scale="e8m0"),
        "nvfp4": Scheme("e2m1", block=16, scale="ue4m3", two_level=True),
        "nf4": Scheme("nf4", block=64),
        "cb4": Scheme("cb4", block=16, scale="e4m3", two_level=True),
    }
)
_PRESET_NAMES = {scheme: name for name, scheme in presets.items()}


def as_scheme(scheme: Scheme | str) -> Scheme:
    if isinstance(scheme, str):
        if scheme not in presets:
            raise unknown_name("scheme", scheme, presets)
        return presets[scheme]
    if not isinstance(scheme, Scheme):
        raise TypeError(f"scheme must be a Scheme or a preset's name, not {scheme!r}")
    return scheme


def scheme_name(scheme: Scheme) -> str:
    """The preset's name if there is one, else the scheme's repr."""
    return _PRESET_NAMES.get(scheme) or repr(scheme)
