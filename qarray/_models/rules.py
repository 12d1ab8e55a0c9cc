"""What is asked for: which weights, in which schemes, and by which method."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from .._common import unknown_name
from .._ops.quantize import METHODS
from .._scheme import Scheme, as_scheme, presets
from .._text import option

if TYPE_CHECKING:  # `compare` needs only the names of rules, and none of the files' readers
    from .survey import Weight

Schemes: TypeAlias = Scheme | str | Mapping[str, Scheme | str | None]
EVERYTHING = re.compile("")
# llama.cpp's types for rows that 256 does not divide.
FALLBACKS = {
    presets[wanted]: presets[narrower]
    for wanted, narrower in {
        "q2_k": "q4_0", "q3_k": "q4_0", "iq4_xs": "iq4_nl",
        "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0",
    }.items()
}  # fmt: skip


def labels_in(items: str | Iterable[str]) -> list[str]:
    """From ``A,B:RULE``, or a list of such, with ``all`` standing for every preset."""
    texts, labels = [items] if isinstance(items, str) else list(items), []
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"schemes is {items!r}, but must hold names such as 'cb4:search'")
    for label in " ".join(texts).replace(",", " ").split():
        every = label == "all" or label.startswith("all:")
        labels += [name + label.removeprefix("all") for name in presets] if every else [label]
    return list(dict.fromkeys(labels))


def with_rule(item: Scheme | str, known: Collection[str]) -> tuple[Scheme, str]:
    """The two parts of ``SCHEME:RULE``. The rule is empty if there is none."""
    name, colon, rule = item.partition(":") if isinstance(item, str) else (item, "", "")
    if colon and rule not in known:
        raise unknown_name("rule", rule, known)
    return as_scheme(name), rule


def compiled(pattern: Any, argument: str) -> re.Pattern[str]:
    if not isinstance(pattern, str):
        raise TypeError(f"{argument} must be a regular expression, as a str, not {pattern!r}")
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"{argument} {pattern!r} is not a regular expression ({error}); write '.*' for any text"
        ) from None


def patterns_of(scheme: Schemes, argument: str) -> dict[re.Pattern[str], Scheme | None]:
    if not isinstance(scheme, Mapping):
        return {EVERYTHING: as_scheme(scheme)}
    return {
        compiled(key, argument): None if value is None else as_scheme(value)
        for key, value in scheme.items()
    }


class Rules(NamedTuple):
    schemes: Mapping[re.Pattern[str], Scheme | None]  # a weight takes the first found in its name
    # By default, linear layers and whatever a pattern names.
    wanted: Callable[[Weight], bool] | None = None
    method: str = "auto"
    importance: Mapping[str, Any] | None = None
    mix: Mapping[str, Scheme] = MappingProxyType({})  # by name, in place of EVERYTHING's scheme
    selection: str = "the default"  # `wanted`, for messages
    advice: str = ""  # on selecting more
    rotate: bool = False

    def checked(self) -> Rules:
        if not isinstance(self.method, str) or self.method not in METHODS:
            raise unknown_name("method", self.method, METHODS)
        if not isinstance(self.rotate, bool):
            raise TypeError(f"rotate is {self.rotate!r}, but must be True or False")
        if self.importance is None:
            return self
        if not isinstance(self.importance, Mapping):
            raise TypeError(
                "importance must map weights' names to vectors, but is "
                f"{type(self.importance).__name__}; see gather_importance()"
            )
        if self.method not in ("auto", "search"):
            raise ValueError(
                f"{option('importance')} only guides a search, not "
                f"{option('method', self.method)}; drop one"
            )
        return self._replace(method="search")

    def pattern_for(self, weight: Weight) -> re.Pattern[str] | None:
        """The pattern under which a weight is selected, if it is."""
        pattern = next((each for each in self.schemes if each.search(weight.name)), None)
        if pattern is None:
            return None
        if self.wanted is not None:
            return pattern if self.wanted(weight) else None
        return pattern if weight.role == "linear" or not pattern.search("") else None

    def chosen(self, weights: list[Weight]) -> dict[str, Scheme | None]:
        """The selected weights' schemes by name, where None keeps one in floats."""
        found = {w.name: pattern for w in weights if (pattern := self.pattern_for(w))}
        if not found:
            example = f", whose names are like {weights[-1].name!r}" if weights else ""
            raise ValueError(
                f"{self.selection} selects none of the weights{example}; {self.advice}"
            )
        for pattern in self.schemes:
            if pattern not in found.values() and not pattern.search(""):
                raise ValueError(
                    f"the pattern {pattern.pattern!r} is the first match for none of the selected "
                    f"weights, whose names are like {next(reversed(found))!r}; correct it, or put "
                    f"it before the wider ones. Also, {self.advice}"
                )
        return {
            name: self.mix[name]
            if pattern is EVERYTHING and name in self.mix
            else self.schemes[pattern]
            for name, pattern in found.items()
        }
