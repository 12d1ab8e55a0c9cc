"""Making sense of a `quantization_config`: its numbers, its options and its per-layer overrides."""

from __future__ import annotations

import re
import reprlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

Settings = dict[str, Any]

# Loaders add, drop and reorder these, so a config and its weights often disagree on them.
_WRAPPERS = frozenset({"model", "language_model", "diffusion_model"})
_DEEPEST = 16  # parts of a layer's name
_NESTED_REPEAT = re.compile(r"\([^()*+|]*[*+|][^()]*\)+[*+{]")  # as in (a+)+


def table(value: Any) -> Settings:
    """A section of a config, which may be absent or null."""
    return value if isinstance(value, dict) else {}


def listed(value: Any) -> list[Any]:
    """A list in a config, which may be absent, or its one item."""
    return value if isinstance(value, list) else [] if value is None else [value]


def size(value: Any, key: str) -> int:
    """A positive whole number or -1, however JSON spells it."""
    if match := re.fullmatch(r"\s*(-1|[1-9]\d{0,17})(\.0*)?\s*", str(value)):
        return int(match[1])
    raise ValueError(f"{key}={reprlib.repr(value)} in its config is not a size")


def sizes(settings: Settings, *keys: str) -> list[Any]:
    """What each of `keys` that is set says: a size, or a tuple of them for a tile."""
    found: list[Any] = []
    for key in keys:
        if isinstance(value := settings.get(key), list):
            found += [tuple(size(edge, key) for edge in value)] if value else []
        elif value:
            found.append(size(value, key))
    return found


def require(settings: Settings, supported: Mapping[str, str]) -> None:
    """Refuse an option that is set, unless its regular expression in `supported` matches it."""
    for key, pattern in supported.items():
        value = settings.get(key)
        if value not in (None, "", [], {}) and not re.fullmatch(pattern, str(value), re.IGNORECASE):
            shown = repr(value)[:80]
            raise ValueError(f"{key}={shown} is not supported")


class Override(NamedTuple):
    layers: str  # a layer's name, or a regular expression that matches from the start of one
    is_pattern: bool
    value: Any


class Overrides:
    """The first override for each layer. A config may list every one, so names are indexed."""

    def __init__(self, overrides: Iterable[Override], layers: Collection[str]) -> None:
        self._named: dict[str, tuple[int, Any]] = {}
        self._patterns: list[tuple[int, re.Pattern[str], Any]] = []
        renamed = []
        for rank, (text, is_pattern, value) in enumerate(overrides):
            if is_pattern:
                self._patterns.append((rank, _compiled(text), value))
            elif text in layers:
                self._named.setdefault(text, (rank, value))
            else:
                renamed.append((_unwrapped(text), (rank, value)))
        whole, tails = defaultdict(list), defaultdict(list)
        for layer in layers if renamed else ():
            whole[parts := _unwrapped(layer)].append(layer)
            for length in range(1, min(len(parts), _DEEPEST)):
                tails[parts[-length:]].append(layer)
        for parts, found in renamed:
            if len(matches := whole[parts] or tails[parts]) == 1:
                self._named.setdefault(matches[0], found)

    def get(self, layer: str) -> Any:
        first, named = self._named.get(layer, (None, None))
        for rank, pattern, value in self._patterns:
            if first is not None and first < rank:
                break
            if pattern.match(layer):
                return value
        return named


def _unwrapped(layer: str) -> tuple[str, ...]:
    return tuple(part for part in layer.split(".") if part not in _WRAPPERS)


def _compiled(pattern: str) -> re.Pattern[str]:
    if _NESTED_REPEAT.search(pattern):
        raise ValueError(
            f"{reprlib.repr(pattern)} in its config repeats a group that can match in several "
            "ways, which may take exponential time; simplify it"
        )
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(
            f"{reprlib.repr(pattern)} in its config is not a regular expression ({error})"
        ) from None
