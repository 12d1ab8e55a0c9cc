"""What `evaluate` is asked and what it answers. It needs no torch, so mistakes show at once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ... import backends
from ..._common import as_integer
from ..._ops.quantize import METHODS
from ..._scheme import Scheme, as_scheme
from ..._text import byte_size, option, text_table
from ..rules import labels_in, with_rule

RULES = (*METHODS, "importance", "feedback")
_LAYERS_SHOWN = 10
DEFAULT_SCHEMES = "q8_0,q4_0,nvfp4,cb4,cb4:importance"


def formats_of(
    schemes: str | Iterable[str] | None, against: object
) -> dict[str, tuple[Scheme, str]]:
    """Each row's scheme and rule, by its label. Beside files there are none by default."""
    if schemes is None:
        schemes = "" if against else DEFAULT_SCHEMES
    return {label: with_rule(label, RULES) for label in labels_in(schemes)}


class Experiment(NamedTuple):
    formats: Mapping[str, tuple[Scheme, str]]
    text: str
    calibration: str | None
    tokens: int
    calibration_tokens: int | None
    context: int | None
    layers: Any
    activations: Any
    generate: int
    save_importance: str | None = None
    against: tuple[str, ...] = ()
    by_layer: bool = False
    self_calibration: bool = False
    device: str = "cpu"
    rotate: bool = False

    @property
    def calibrates(self) -> bool:
        rules = {rule for _, rule in self.formats.values()}
        return self.save_importance is not None or not rules.issubset([*METHODS, ""])

    def check(self) -> None:
        for field in "tokens", "calibration_tokens", "context", "generate":
            value, least = getattr(self, field), int(field != "generate")
            if value is not None and as_integer(value, field) < least:
                raise ValueError(f"{option(field)} is {value}, but must be at least {least}")
        for field, text in ("text", self.text), ("calibration", self.calibration or ""):
            if not isinstance(text, str):
                raise TypeError(f"{field} is {text!r}, but must be the text itself, as a str")
        if self.activations is not None:
            as_scheme(self.activations)
        if self.self_calibration and self.calibration is not None:
            raise ValueError(
                f"{option('self_calibration', True)} takes the place of {option('calibration')}; "
                "drop one"
            )
        backends.for_device(self.device)


class Row(NamedTuple):
    """The fields are the keys of the JSON."""

    scheme: str
    bits_per_value: float
    nbytes: int
    perplexity: float
    kl: float
    agreement: float
    tokens_per_second: float | None


@dataclass(frozen=True, repr=False)
class Ranking:
    """What was counted, and a row for the float model and for each format or file."""

    layers: int
    tokens: int
    context: int
    calibration_tokens: int
    rows: list[Row]
    # If it was asked for: for each row, the KL that each layer is estimated to add, largest first.
    by_layer: dict[str, dict[str, float]] | None = None

    def __repr__(self) -> str:
        layers = (_costliest(*each) for each in (self.by_layer or {}).items())
        return "\n\n".join([self._table(), *layers])

    def _table(self) -> str:
        """The float model, and then the formats from the closest to the furthest."""
        first, *others = self.rows
        lines = [["scheme", "bits", "size", "perplexity", "KL", "agreement", "tokens/s"]]
        lines += [
            [
                row.scheme,
                f"{row.bits_per_value:.2f}",
                byte_size(row.nbytes),
                f"{row.perplexity:.2f}",
                f"{row.kl:.4f}",
                f"{row.agreement:.1%}",
                f"{row.tokens_per_second or 0:.1f}",
            ]
            for row in [first, *sorted(others, key=lambda row: (math.isnan(row.kl), row.kl))]
        ]
        timed = first.tokens_per_second is not None
        return (
            f"{text_table([line if timed else line[:-1] for line in lines])}\n"
            + f"{self.layers} layers quantized; " * bool(self.layers)
            + f"{self.tokens} tokens scored in windows of {self.context}; "
            f"{self.calibration_tokens} others for calibration"
        )


def _costliest(label: str, costs: dict[str, float]) -> str:
    total, shown = sum(costs.values()), list(costs.items())[:_LAYERS_SHOWN]
    if others := list(costs.values())[_LAYERS_SHOWN:]:
        shown.append((f"{len(others)} others", sum(others)))
    lines = [[name, f"{kl:.5f}", f"{kl / (total or 1):.1%}"] for name, kl in shown]
    return text_table([[f"layers of {label}", "estimated KL", "share"], *lines])
