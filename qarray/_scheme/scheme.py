"""`Scheme`, the description of a format, and the presets."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from .._common import unknown_name
from .._float_mode import keeps_subnormals
from .._text import html_table, text_table
from .blocks import Block, check_block
from .elements import ALL_NAMES, Element, codebook_element, custom_element, named_element
from .scale_types import GLOBAL_TYPES, HEADER, OFFSET_TYPES, SCALE_TYPES, ScaleType, check_scale
from .trellises import BLOCK, TRELLISES

AFFINE_KINDS = ("zero_point", "offset")
_DEFAULTS = {
    "scale": "float32", "two_level": False, "affine": None,
    "global_block": None, "global_type": "float32",
}  # fmt: skip


@dataclass(frozen=True, eq=False, repr=False)
class Scheme:
    """A quantized format: a frozen, hashable value.

    A value decodes as ``(T[code] - zero_point) * (scale * global_scale) + offset``, where ``T``
    is the element's table.

    Parameters
    ----------
    element
        ``int2`` to ``int8`` (full range), ``int2s`` to ``int8s`` (symmetric), ``uint2`` to
        ``uint8``, a float ``eXmY`` of up to 8 bits, such as ``e2m1`` or ``e4m3``, ``e4m3fnuz``,
        ``e5m2fnuz``, a named codebook (``binary``, ``ternary``, ``nf4``, ``iq4_nl``, ``cb4``) or
        a sequence of 2^bits floats. ``tq2``, ``tq3`` and ``tq4`` serve only their presets. A float
        that ml_dtypes lacks has subnormals, a bias of 2^(X-1) - 1, and no infinity or NaN. Those
        outside the presets are looked up as codebooks are, and never round to -0.
    block
        The values that share a scale. ``None`` is the whole tensor, an integer is that many
        along the packed axis, and a tuple is a right-aligned rectangle. ``-1`` is a whole axis.
    scale
        How inner scales are stored: ``float32``, ``float16``, ``bfloat16``, ``e8m0``, or a float
        ``eXmY`` or unsigned ``ueXmY`` of up to 8 bits, which takes a byte. One that ml_dtypes lacks
        has subnormals, a bias of 2^(X-1) - 1 and no infinity, and if it fills the byte its last
        magnitude is NaN. Under a global scale also ``uint4``, ``uint6``, ``int6`` or ``int8``.
    two_level
        Whether a global scale stands above the inner scales.
    affine
        ``"zero_point"`` for an integer per block, ``"offset"`` for a float per block, or None.
        Under integer scales an offset is such an integer too, times a ``global_offset``.
    global_block
        The values that share a global scale, spelled like `block`, in whole inner blocks.
    global_type
        How global scales are stored: ``float32`` or ``float16``.

    Examples
    --------
    >>> Scheme("int4", block=32, scale="float16") == presets["q4_0"]
    True
    """

    element: str | Sequence[float] | NDArray[Any]
    _: KW_ONLY
    block: Block
    scale: str = "float32"
    two_level: bool = False
    affine: Literal["zero_point", "offset"] | None = None
    global_block: Block = None
    global_type: str = "float32"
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
        store("scale", check_scale(self.scale))
        if not isinstance(self.two_level, bool | np.bool_):
            raise TypeError(f"two_level must be True or False, not {self.two_level!r}")
        store("two_level", bool(self.two_level))
        store("global_block", check_block(self.global_block, "global_block"))
        self._check_affine(element)
        self._check_global_level()
        if element.trellis and (self.scale != "uint4" or self.affine):
            raise ValueError(
                f"element {element.name!r} is a trellis, whose headers hold a uint4 scale and "
                f"nothing affine; use the preset {element.name!r}"
            )
        # A codebook is compared by its bytes, since 0.0 == -0.0 but they decode differently.
        name = self.element if isinstance(self.element, str) else element.table.tobytes()
        store("_key", (name, self.block, *self._options().values()))

    @property
    def bits(self) -> int:
        """The element's width. An array's `bits_per_value` counts its scales too."""
        return element_of(self).bits

    @property
    def values(self) -> NDArray[np.float32]:
        """The element's table: a read-only float32 for each of `QuantizedArray.codes`."""
        return element_of(self).table.view()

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

    def _check_global_level(self) -> None:
        if not isinstance(self.global_type, str) or self.global_type not in GLOBAL_TYPES:
            raise unknown_name("global_type", self.global_type, GLOBAL_TYPES)
        needs = {
            "scale": SCALE_TYPES[self.scale].integers,
            "global_block": self.global_block is not None,
            "global_type": self.global_type != "float32",
        }
        for name in (name for name, needed in needs.items() if needed and not self.two_level):
            raise ValueError(
                f"{name}={getattr(self, name)!r} needs a global scale; pass two_level=True"
            )
        inner, outer = self.block, self.global_block  # rectangles are checked against a shape
        whole = outer in (None, -1) or not (isinstance(inner, int) and isinstance(outer, int))
        if not whole and (inner == -1 or outer % inner):  # type: ignore[operator]
            raise ValueError(
                f"global_block={outer} must cover whole blocks of {inner}; use a multiple, or -1"
            )

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _DEFAULTS}

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Scheme) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return scheme_from, (scheme_record(self),)

    def __repr__(self) -> str:
        changed = {name: v for name, v in self._options().items() if v != _DEFAULTS[name]}
        options = "".join(f", {name}={value!r}" for name, value in changed.items())
        return f"Scheme({self.element!r}, block={self.block!r}{options})"


FIELDS = ("element", "block", *_DEFAULTS)


def scheme_record(scheme: Scheme) -> dict[str, Any]:
    """The form in which files, pickles and torch's graphs hold a scheme."""
    return {field: getattr(scheme, field) for field in FIELDS}


def scheme_from(record: Any) -> Scheme:
    if not isinstance(record, dict) or record.keys() != set(FIELDS):
        raise ValueError(f"a field of the scheme is missing or unknown in {reprlib.repr(record)}")
    return Scheme(**record)


def element_of(scheme: Scheme) -> Element:
    name = scheme._key[0]
    return named_element(name) if isinstance(name, str) else codebook_element(name)


def scale_type_of(scheme: Scheme) -> ScaleType:
    return HEADER if scheme.element in TRELLISES else SCALE_TYPES[scheme.scale]


def _k_quant(element: str, block: int, scale: str, affine: Any = None) -> Scheme:
    return Scheme(
        element, block=block, scale=scale, two_level=True, affine=affine,
        global_block=256, global_type="float16",
    )  # fmt: skip


class _Presets(Mapping[str, Scheme]):
    """The schemes that have names. It is read-only, and prints as a table."""

    def __init__(self, schemes: dict[str, Scheme]) -> None:
        self._schemes = schemes

    def __getitem__(self, name: str) -> Scheme:
        return self._schemes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._schemes)

    def __len__(self) -> int:
        return len(self._schemes)

    def __or__(self, more: Mapping[str, Scheme]) -> dict[str, Scheme]:
        return {**self, **more}

    def _cells(self) -> list[list[str]]:
        rows = [["preset", "element", "block", "scale", "global scale", "affine"]]
        for name, each in self.items():
            outer = f"{each.global_type} per {block_text(each.global_block)}" * each.two_level
            inner = str(each.element), block_text(each.block), each.scale
            rows.append([name, *inner, outer or "-", each.affine or "-"])
        return rows

    def __repr__(self) -> str:
        return text_table(self._cells())

    def _repr_html_(self) -> str:
        return html_table(self._cells(), header=True)


presets: Mapping[str, Scheme] = _Presets(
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
        "cb4_row": Scheme("cb4", block=16, scale="int8", two_level=True, global_block=-1),
        "q2_k": _k_quant("uint2", 16, "uint4", "offset"),
        "q3_k": _k_quant("int3", 16, "int6"),
        "q4_k": _k_quant("uint4", 32, "uint6", "offset"),
        "q5_k": _k_quant("uint5", 32, "uint6", "offset"),
        "q6_k": _k_quant("int6", 16, "int8"),
        "iq4_xs": _k_quant("iq4_nl", 32, "int6"),
        "q4_1": Scheme("uint4", block=32, scale="float16", affine="offset"),
        "q5_0": Scheme("int5", block=32, scale="float16"),
        "q5_1": Scheme("uint5", block=32, scale="float16", affine="offset"),
        "int8_b256": Scheme("int8s", block=256),
        **{
            name: Scheme(name, block=BLOCK, scale="uint4", two_level=True, global_block=-1)
            for name in TRELLISES
        },
    }
)
_PRESET_NAMES = {scheme: name for name, scheme in presets.items()}


_WHOLE_BLOCKS = {"row": -1, "tensor": None}


def block_text(block: Block) -> str:
    """A block as it is written after a name's ``@``."""
    if isinstance(block, tuple):
        return "x".join(map(str, block))
    return next((word for word, whole in _WHOLE_BLOCKS.items() if block == whole), str(block))


def _with_block(text: str) -> Scheme:
    """The scheme of ``NAME@BLOCK``."""
    name, _, block = text.partition("@")
    if name not in presets and name in ALL_NAMES:
        users = [each for each, preset in presets.items() if preset.element == name]
        others = f", or use a preset of it: {', '.join(users)}" if users else ""
        raise ValueError(
            f"scheme {text!r} names an element, but a scheme also needs a block and a scale type; "
            f"make one with qarray.Scheme({name!r}, block=32){others}"
        )
    if name not in presets:
        raise unknown_name("scheme", name, presets)
    if block in _WHOLE_BLOCKS:
        return replace(presets[name], block=_WHOLE_BLOCKS[block])
    if not re.fullmatch(r"-?[0-9]{1,20}(x-?[0-9]{1,20})*", block):
        raise ValueError(
            f"scheme {text!r} has no block after its '@'; "
            f"write {name}@64, {name}@128x128, {name}@row or {name}@tensor"
        )
    edges = tuple(map(int, block.split("x")))
    return replace(presets[name], block=edges if len(edges) > 1 else edges[0])


def as_scheme(scheme: Scheme | str) -> Scheme:
    if isinstance(scheme, str):
        return presets.get(scheme) or _with_block(scheme)
    if not isinstance(scheme, Scheme):
        raise TypeError(f"scheme must be a Scheme or a preset's name, not {scheme!r}")
    return scheme


def scheme_name(scheme: Scheme) -> str:
    """The preset's name if there is one, else the scheme's repr."""
    return _PRESET_NAMES.get(scheme) or repr(scheme)
