"""Opening a causal language model to run in float32, and cutting a text into its windows."""

from __future__ import annotations

import copy
import io
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stderr,
)
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._common import warn
from .._files.architectures import CAUSAL, quietly, skeleton_of
from .._files.reading import load
from .._files.templates import Template, template_of
from .._text import byte_size, option, optional_module
from . import gguf_models, modules
from .calibration.batches import evaluating
from .calibration.stages import Stages
from .skeletons import Stored, first_line, settings_of
from .streaming import Stream
from .survey import Weight

USUAL_CONTEXT = 512


class LanguageModel:
    """A model that can be called, whether its matrices are in memory or come from a `stream`."""

    def __init__(self, model: Any, stream: Stream | None = None, device: Any = None) -> None:
        self.model, self.stream, self.device = model, stream, device or model.device
        self.layers = modules.float_layers(model)

    def matrix(self, name: str) -> torch.Tensor:
        if self.stream and name in self.stream.layers:
            return self.stream.matrix(name)
        return self.layers[name].matrix

    def weights(self) -> list[Weight]:
        self.let_go()  # tied layers share only their stand-in
        found = modules.survey(self.model, self.layers)
        return [weight._replace(read=partial(self.matrix, weight.name)) for weight in found]

    def let_go(self) -> None:
        if self.stream:
            self.stream.let_go()

    def bytes_besides(self, names: Collection[str]) -> int:
        """Of the float parameters that would remain if these layers were quantized."""
        self.let_go()
        gone = {(self.layers[name].module, self.layers[name].attribute) for name in names}
        sizes = {
            id(each): each.nbytes
            for module in self.model.modules()
            for name, each in module.named_parameters(recurse=False)
            if modules.is_plain(each) and (module, name) not in gone
        }
        return sum(sizes.values())

    def in_memory(self) -> Any:
        """An ordinary model whose layers can be replaced. It shares what weights it can."""
        if self.stream:
            return self.stream.whole_copy()
        return copy.deepcopy(self.model, {id(each): each for each in self.model.parameters()})

    def keeping(self, nbytes: float) -> AbstractContextManager[None]:
        return self.stream.keeping(nbytes) if self.stream else nullcontext()

    def stages(self, batches: Sequence[Any] = ()) -> Stages:
        layers = {n: layer.module for n, layer in self.layers.items() if layer.kind != "embedding"}
        probe = batches_of([torch.arange(9, device=self.device) % vocabulary_size(self.model)])
        with evaluating(self.model):
            return Stages(self.model, layers, batches, probe[0])


def vocabulary_size(model: Any) -> int:
    return int(model.get_input_embeddings().num_embeddings)


def _cannot_load(source: Path, error: BaseException) -> ValueError:
    return ValueError(
        f"{source}: transformers cannot load it as a causal language model: {first_line(error)}"
    )


def load_tokenizer(source: Path) -> Any:
    transformers = optional_module("transformers", "torch", "running a model")
    try:
        if template_of(source).metadata:
            return gguf_models.from_metadata("AutoTokenizer", source)
        with quietly():
            return transformers.AutoTokenizer.from_pretrained(
                _folder(source), trust_remote_code=False
            )
    except Exception as error:  # these have no common base
        raise _cannot_load(source, error) from error


def _folder(source: Path) -> str:
    return str(source if source.is_dir() else source.parent)


@contextmanager
def opened(
    source: Path, device: str = "cpu", original: LanguageModel | None = None
) -> Iterator[LanguageModel]:
    """The model in these files, streamed if it can be. No code from them is run.

    It is a float model, unless it is given the `original` that it was quantized from.
    """
    optional_module("transformers", "torch", "running a model")
    if device != "cpu" and not torch.cuda.is_available():
        raise ValueError(
            f"{option('device', device)} needs a torch that was built for CUDA; install one, or "
            f"pass {option('device', 'cpu')}"
        )
    template = template_of(source)
    if template.settings and original is None:
        raise ValueError(f"{source} is quantized already; pass the float model that it came from")
    config: Mapping[str, Any] | None = template.config | {"architectures": [CAUSAL]}
    if template.metadata:  # transformers reads only some of a GGUF file's settings
        config = settings_of(original.model.config) if original else None
    with ExitStack() as files:
        try:
            if not template.config and not template.metadata:
                raise LookupError("it is not a folder with a config.json, nor a GGUF file")
            if _is_pickled(source) and original is None:
                _check_size(skeleton_of(config or {}), source)
                language = _whole(source, template, device, "it has no .safetensors files")
            else:
                entries = files.enter_context(load(source))._entries
                stored = Stored.of(source, template, entries, config)
                language = _streamed(stored, template, device, original is not None)
        except LookupError as error:
            raise _cannot_load(source, error) from error
        yield language


def _is_pickled(source: Path) -> bool:
    return any(source.glob("*.bin")) and not any(
        [*source.glob("*.safetensors"), *source.glob("*.gguf")]
    )


def _streamed(stored: Stored, template: Template, device: str, quantized: bool) -> LanguageModel:
    _check_size(stored.skeleton, stored.path)
    stream = Stream(stored, device)
    if stream.lacking and template.metadata and not quantized:
        reason = f"only transformers' own reader finds {min(stream.lacking)!r} in it"
        return _whole(stored.path, template, device, reason)
    _refuse_lacking(stored.path, stream.lacking)
    language = LanguageModel(stream.model, stream, device)
    if not language.stages().skips_every_block:
        stream.hold_everything()
        _warn_of_memory(stored.path, stream.model, "its blocks pass on more than their outputs")
    return language


def _warn_of_memory(source: Path, model: Any, reason: str) -> None:
    warn(
        f"{source} cannot be run one block at a time, since {reason}; its weights will take "
        f"{byte_size(4 * model.num_parameters())} of memory",
        UserWarning,
    )


def _whole(source: Path, template: Template, device: str, reason: str) -> LanguageModel:
    import transformers

    folder, auto = _folder(source), transformers.AutoModelForCausalLM
    options: Any = {"trust_remote_code": False}
    if template.metadata:
        file = gguf_models.first_file(source)
        folder, options["gguf_file"] = str(file.parent), file.name
    try:
        with quietly(), torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(folder, **options)
            skeleton = auto.from_config(config, trust_remote_code=False)
    except Exception as error:
        raise _cannot_load(source, error) from error
    _warn_of_memory(source, skeleton, reason)
    try:
        with quietly(), redirect_stderr(io.StringIO()):  # it draws a bar whatever its settings
            model, report = auto.from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True, **options
            )
    except Exception as error:
        raise _cannot_load(source, error) from error
    _refuse_lacking(source, set(report["missing_keys"]))
    return LanguageModel(model.eval().requires_grad_(False).to(device), device=device)


def _refuse_lacking(source: Path, lacking: set[str]) -> None:
    if lacking:  # transformers has made up random ones
        raise ValueError(
            f"{source} lacks {len(lacking)} weights, such as {min(lacking)!r}; "
            "pass the whole checkpoint of a causal language model"
        )


def _check_size(skeleton: Any, path: Path) -> None:
    """transformers would fill the memory with made-up weights before it reports them missing."""
    count = skeleton.num_parameters()
    files = path.parent.glob(f"*{path.suffix}") if path.is_file() else path.glob("*")
    if count > 8 * sum(file.stat().st_size for file in files if file.is_file()):
        raise LookupError(f"its settings describe {count:,} weights, far more than its files hold")


def usual_context(model: Any) -> int:
    return int(min(USUAL_CONTEXT, longest_context(model)))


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
