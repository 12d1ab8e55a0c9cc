"""`evaluate`: ranking formats by what they do to a language model's predictions."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from ..._models.calibration.batches import evaluating
from ..._models.choosing import LayerFilter
from ..._models.evaluation.experiment import DEFAULT_SCHEMES, Experiment, Ranking, formats_of
from ..._models.evaluation.ranking import rank
from ..._models.language_models import load_language_model
from ..._progress import Progress
from ..._scheme import Scheme
from ._surgery import apply


def evaluate(
    model: Any,
    text: str,
    schemes: str | Iterable[str] = DEFAULT_SCHEMES,
    *,
    tokenizer: Any = None,
    calibration: str | None = None,
    tokens: int = 4096,
    calibration_tokens: int | None = None,
    context: int | None = None,
    layers: LayerFilter = None,
    activations: Scheme | str | None = None,
) -> Ranking:
    """Score a causal language model in each scheme against its float self, as `qarray evaluate`.

    Parameters
    ----------
    model, tokenizer
        A folder or a Hugging Face name. Or a loaded float model, which is left as it is, and its
        tokenizer.
    text, calibration
        The text to score, and another to calibrate on; by default, what follows the scored part.
    schemes
        Presets, each with an optional rule, such as ``["q4_0", "cb4:feedback"]``.

    The others are the command's options. Only the command times generation.

    Returns
    -------
    A table that prints. Its `rows` have the keys of the command's JSON as attributes.
    """
    experiment = Experiment(
        formats_of(schemes), text, calibration, tokens, calibration_tokens, context, layers,
        activations, generate=0,
    )  # fmt: skip
    experiment.check()
    return run_experiment(experiment, model, tokenizer)


def run_experiment(experiment: Experiment, model: Any, tokenizer: Any = None) -> Ranking:
    if isinstance(model, str | os.PathLike):
        model, own = load_language_model(os.fspath(model))
        tokenizer = own if tokenizer is None else tokenizer
    elif tokenizer is None:
        raise TypeError("model is already loaded, so pass its tokenizer= too")
    with Progress() as progress, evaluating(model):
        return rank(model, tokenizer, experiment, apply, progress.show)
