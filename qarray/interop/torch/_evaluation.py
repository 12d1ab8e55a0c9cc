"""Scoring a causal language model against its float self."""

from __future__ import annotations

import copy
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ..._text import optional_module
from ._replacing import held_weights

PROMPT_TOKENS, USUAL_CONTEXT = 16, 512
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by transformers' version and model
_ROWS = 16  # of log-probabilities at a time, which keeps the temporaries in cache


class Score(NamedTuple):
    perplexity: float
    kl: float
    agreement: float


def load_language_model(source: str, **where: str) -> tuple[torch.nn.Module, Any]:
    """The model in float32, and its tokenizer. No code from `source` is run."""
    transformers = optional_module("transformers", "torch", "evaluating a model")
    transformers.logging.disable_progress_bar()
    path = Path(source, *where.values())
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False, **where)
        with torch.device("meta"):
            _check_size(
                transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False), path
            )
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **where
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, trust_remote_code=False, **where
        )
    except Exception as error:  # these have no common base, and run to paragraphs
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ValueError(
            f"{path}: transformers cannot load it as a causal language model: {reason}"
        ) from error
    if missing := sorted(loading["missing_keys"]):  # transformers makes up random ones
        raise ValueError(
            f"{source} lacks {len(missing)} weights, such as {missing[0]!r}; "
            "pass the float checkpoint of a causal language model"
        )
    return model.eval(), tokenizer


def _check_size(skeleton: Any, path: Path) -> None:
    """transformers would fill the memory with made-up weights before it reports them missing."""
    count = skeleton.num_parameters()
    files = path.parent.glob("*.gguf") if path.is_file() else path.glob("*")
    stored = sum(file.stat().st_size for file in files if file.is_file())  # 0 for a hub's name
    if stored and count > 8 * stored:
        raise ValueError(f"its settings describe {count:,} weights, far more than its files hold")


def windows(tokens: Sequence[int], context: int, start: int | None) -> list[torch.Tensor]:
    """Windows that between them predict each of `tokens` but the first, once.

    Each opens with a token that is only read: `start` if the model has one, else the one before.
    """
    return [
        torch.tensor([tokens[at - 1] if start is None else start, *tokens[at : at + context]])
        for at in range(1, len(tokens), context)
    ]


def batches_of(windows: Sequence[torch.Tensor]) -> list[dict[str, Any]]:
    return [{"input_ids": window[None, :-1], "use_cache": False} for window in windows]


def longest_context(model: Any) -> float:
    return getattr(model.config, "max_position_embeddings", None) or math.inf


def start_token(tokenizer: Any) -> int | None:
    """The token that this tokenizer puts before every text, if any."""
    first = tokenizer("a")["input_ids"][:1]
    return tokenizer.bos_token_id if first == [tokenizer.bos_token_id] else None


def sharing_weights(model: torch.nn.Module) -> torch.nn.Module:
    """A copy whose layers can be replaced, and which takes no memory until they are."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def quantized_bytes(model: torch.nn.Module) -> tuple[int, int]:
    """The bytes and the number of the quantized weights, counting tied ones once."""
    layouts = [weights.shuffled.layout for weights in held_weights(model)]
    return sum(each.nbytes for each in layouts), sum(each.size for each in layouts)


def float_bytes(model: torch.nn.Module) -> int:
    """The bytes of the parameters that are not quantized."""
    return sum(parameter.nbytes for parameter in model.parameters())


class Scorer:
    """Scores models on `windows`. The first is the reference for itself and all the others.

    Its log-probabilities wait in a temporary file, since they can outweigh the model.
    """

    def __init__(self, windows: Sequence[torch.Tensor]) -> None:
        self._windows, self._has_reference = windows, False

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile()
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def score(self, model: torch.nn.Module, starting: Callable[[], None]) -> Score:
        self._file.seek(0)
        surprise = kl = agreed = count = 0.0
        with torch.inference_mode():
            for window in self._windows:
                starting()
                logits = model(window[None, :-1], use_cache=False).logits[0]
                for rows, targets in zip(logits.split(_ROWS), window[1:].split(_ROWS), strict=True):
                    own = rows.float().log_softmax(-1)
                    reference = self._reference(own)
                    surprise -= own.gather(1, targets[:, None]).sum().item()
                    # A token that the reference rules out adds nothing, where 0 * inf is NaN.
                    terms = reference.exp() * (reference - own)
                    kl += terms.masked_fill_(reference.isneginf(), 0).sum().item()
                    agreed += (own.argmax(-1) == reference.argmax(-1)).sum().item()
                    count += len(targets)
        self._has_reference = True
        perplexity = torch.tensor(surprise / count, dtype=torch.float64).exp().item()
        return Score(perplexity, kl / count, agreed / count)

    def _reference(self, own: torch.Tensor) -> torch.Tensor:
        if not self._has_reference:
            self._file.write(own.cpu().numpy().data)
            return own
        stored = np.empty(own.shape, np.float32)
        self._file.readinto(stored.data)
        return torch.from_numpy(stored).to(own.device)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def token_times(model: torch.nn.Module, prompt: torch.Tensor, count: int) -> Iterator[float]:
    """Generate greedily with a key-value cache, and yield the seconds of `count` steps.

    The prompt and the first step, which may compile, are not among them.
    """
    tokens, cache = prompt[None], dict[str, Any]()
    for step in range(-2, count):
        start = time.perf_counter()
        with torch.inference_mode():
            output = model(tokens, use_cache=True, **cache)
            tokens = output.logits[:, -1:].argmax(-1)
        cache = {name: value for name, value in output.items() if name in _CACHE_NAMES}
        if not cache:
            raise ValueError("the model has no key-value cache to time; pass --generate 0")
        if step >= 0:
            yield time.perf_counter() - start


def tokens_per_second(model: torch.nn.Module, prompt: torch.Tensor, count: int) -> float:
    """At the median step, with torch on its threads or on one, whichever is faster.

    torch's idle threads spin on the cores that qarray's need, so one is often faster.
    """
    medians = []
    for threads in {torch.get_num_threads(), 1}:
        with torch_threads(threads):
            medians.append(float(np.median(list(token_times(model, prompt, count)))))
    return 1 / min(medians)
