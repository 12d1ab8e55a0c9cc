"""`convert`: running a plan from a model's files into others, one tensor at a time."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from .._array import QuantizedArray
from .._common import as_integer, unknown_name, warn
from .._files.architectures import ask_transformers, building
from .._files.containers import folders
from .._files.entries import Entry
from .._files.formats.activations import as_arguments, unapplied
from .._files.formats.engines import ACTIVATION_SCALE
from .._files.formats.native_folder import Record
from .._files.locating import locate
from .._files.reading import as_path, load
from .._files.templates import Template, refuse_transforms, template_of, with_dtype
from .._files.writing import Writer, write
from .._parts import Layout
from .._progress import Progress, Report
from .._scheme import Scheme, as_scheme, presets
from .._text import option, optional_module, read_text
from .importance import read_importance
from .mixes import MIXES, mixed
from .plan import Job, plan
from .rules import EVERYTHING, Rules, compiled, patterns_of
from .survey import Weight, by_names, values_of, with_fused_groups
from .targets import Target, choose_target, files_of, refuse_destroying, refuse_unrunnable

StrPath: TypeAlias = str | os.PathLike[str]


class Converted(NamedTuple):
    """What `convert` wrote."""

    path: Path
    format: str
    quantized: int  # of the tensors
    tensors: int
    nbytes: int


def convert(
    source: StrPath,
    target: StrPath,
    scheme: Scheme | str,
    *,
    override: Mapping[str, Scheme | str | None] | None = None,
    tensors: str = "",
    embeddings: bool = False,
    method: str = "auto",
    importance: StrPath | Mapping[str, Any] | None = None,
    calibration: StrPath | None = None,
    calibration_tokens: int = 16384,
    activations: Scheme | str | None = None,
    format: str | None = None,
    engine: Literal["vllm"] | None = None,
    overwrite: bool = False,
) -> Converted:
    """Quantize a model from its files into others, one tensor at a time, as `qarray convert` does.

    The bits are those that `quantize_model` gives with the same options. After an error, `target`
    is as it was.

    Parameters
    ----------
    source
        A file that `load` reads, a model folder, or a Hugging Face model's name.
    target
        A .gguf file, a .safetensors file in qarray's format, or a compressed-tensors folder.
    scheme
        As for `quantize`, with blocks along each layer's inputs. For a GGUF source it may be one of
        llama.cpp's mixes, ``"q4_k_m"`` or ``"q5_k_m"``.
    override
        Other schemes by regular expression. A tensor takes the first that is found in its name.
    tensors
        A regular expression that a tensor's name must contain to be quantized.
    embeddings
        Quantize the tables of tokens and the heads too.
    method
        As for `quantize`.
    importance
        A weight for each input column, by tensor: a mapping, a file from ``qarray evaluate``, or
        llama.cpp's imatrix.
    calibration, calibration_tokens
        A file of UTF-8 text to run the model on for error feedback, and how much of it to use.
    activations
        A scheme that a folder's layers quantize their inputs to as they run. By default the
        source's are kept, and ``"none"`` drops them.
    format
        ``"qarray"`` makes a folder in qarray's format, which holds any scheme.
    engine
        A compressed-tensors folder that transformers would get wrong is refused. ``"vllm"`` writes
        it for vLLM alone, and refuses what that cannot load instead.
    overwrite
        Replace an existing `target`, unless that would touch the source or lose another file.

    Returns
    -------
    A record of the `path`, its `format`, the number of `quantized` tensors and of all `tensors`,
    and the `nbytes` written.
    """
    # Whatever can be checked without the source is, since that may take long to fetch.
    path = as_path(target, "target").expanduser()
    mix = scheme if isinstance(scheme, str) and scheme in MIXES else ""
    if isinstance(scheme, str) and scheme.partition("@")[0] not in (known := [*presets, *MIXES]):
        raise unknown_name("scheme", scheme, known)
    if isinstance(importance, str | os.PathLike):
        refuse_destroying(path, [file := Path(importance).expanduser()])
        importance = read_importance(file)
    rules = _rules(MIXES[mix] if mix else scheme, override, tensors, embeddings or bool(mix))
    rules = rules._replace(method=method, importance=importance).checked()
    where = choose_target(path, format, engine, overwrite)
    _check_options(where, rules, embeddings, activations)
    calibrate = (
        None if calibration is None else _calibrator(calibration, calibration_tokens, rules, path)
    )

    source = locate(source)
    like = template_of(source)._replace(mix=mix.upper(), engine=engine)
    with load(source) as stored, Progress() as progress:
        entries = Record.read(source, like.settings).applied_to(stored._entries)
        refuse_transforms(source, like, entries)
        refuse_destroying(path, files_of(source, like, stored._paths))
        refuse_unrunnable(source, like, where)
        like = with_dtype(_with_a_config(source, like, where), entries)
        entries, weights, like = _surveyed(source, entries, like, where.writer)
        if mix:
            rules = rules._replace(mix=mixed(mix, entries, like.metadata))
        jobs = plan(weights, rules, partial(_misfit, where.writer, entries))
        fresh = [job for job in jobs if entries[job.weights[0].name].layout != job.stored]
        planned = _planned(entries, fresh, where.writer)
        planned = _with_activations(planned, like, where, activations)
        where.writer.check_model(planned, like)
        for name, array in (calibrate(source, fresh, progress.show) if calibrate else {}).items():
            planned[name] = planned[name]._replace(read=partial(lambda done: done, array))
        write(path, where.writer, _reporting(planned, progress.show), like, folder=where.folder)
    files = path.rglob("*") if where.folder else [path]
    nbytes = sum(file.stat().st_size for file in files if file.is_file())
    return Converted(path, where.format, len(jobs), len(planned), nbytes)


def _rules(scheme: Scheme | str, override: Any, tensors: str, embeddings: bool) -> Rules:
    if not isinstance(override := override or {}, Mapping):
        raise TypeError(f"override must map regular expressions to schemes, but is {override!r}")
    wanted = compiled(tensors, option("tensors"))
    roles = ("linear", "embedding", "head") if embeddings else ("linear",)
    schemes = patterns_of(override, option("override"))
    schemes.setdefault(EVERYTHING, as_scheme(scheme))
    return Rules(
        schemes,
        lambda weight: weight.role in roles and bool(wanted.search(weight.name)),
        selection=option("tensors", tensors) if tensors else "the default",
        advice=f"only float matrices are taken, and embeddings need {option('embeddings', True)}",
    )


def _check_options(target: Target, rules: Rules, embeddings: bool, activations: Any) -> None:
    if embeddings and target.writer.linear_only:
        raise ValueError(
            f"{option('embeddings', True)} needs a .gguf or .safetensors target, or "
            f"{option('format', 'qarray')}"
        )
    for scheme in filter(None, rules.schemes.values()):
        target.writer.check_scheme(scheme)
    if activations not in (None, "none"):
        scheme = as_scheme(activations)
        if not target.folder:
            raise ValueError(
                f"only a folder records {option('activations')}; write one, or drop it"
            )
        if target.writer.linear_only:
            as_arguments(scheme)


def _calibrator(file: StrPath, tokens: int, rules: Rules, target: Path) -> Any:
    """A function of the source, the jobs and a `Report`, which gives the finished tensors."""
    named = option("calibration")
    if rules.importance is not None:
        raise ValueError(f"{named} finds the importance itself; drop {option('importance')}")
    if as_integer(tokens, "calibration_tokens") < 1:
        raise ValueError(f"{option('calibration_tokens')} is {tokens}, but must be at least 1")
    text = read_text(file, named)
    refuse_destroying(target, [Path(file).expanduser()])
    optional_module("torch", "torch", f"{named} has to run the model, which")
    from .calibration.checkpoints import calibrate

    return partial(calibrate, text, tokens)


def _with_a_config(source: Path, like: Template, target: Target) -> Template:
    if target.folder and not like.files and (target.path / folders.CONFIG).is_file():
        own = template_of(target.path)  # with nothing to replace its config, it keeps that
        refuse_transforms(target.path, own, ())
        like = like._replace(config=own.config, files=own.files)
    if target.writer.needs and not target.writer.has_needs(like):
        warn(
            f"{source} has no {target.writer.needs}, so {target.path} gets its tensors under their "
            "present names, and an inference engine will not run it",
            UserWarning,
        )
    return like


def _surveyed(
    source: Path, entries: dict[str, Entry], like: Template, writer: Writer
) -> tuple[dict[str, Entry], list[Weight], Template]:
    """With transformers' help, if it is there and knows the model."""
    try:
        with building(like.config) as skeleton:
            from . import checkpoints

            usual = checkpoints.as_transformers_stores(skeleton, entries)
            weights = checkpoints.survey(skeleton, usual, like)
        if writer.linear_only:
            like = like._replace(architecture=ask_transformers(like.config, usual))
        entries = usual
    except LookupError as error:
        if writer.linear_only and like.files:  # having no config at all gets its own warning
            warn(
                f"the linear layers of {source} are told by their names, so check that the result "
                f"loads: {error}",
                UserWarning,
            )
        weights = with_fused_groups(by_names(entries, like))
    products = [weight for weight in weights if weight.role == "linear"]
    if writer.linear_only and products and all(weight.transposed for weight in products):
        raise ValueError(
            f"{source} has no Linear layers for compressed-tensors to replace; "
            f"use {option('format', 'qarray')}"
        )
    if model := like.architecture:  # other tensors are not transformers' to decode
        taken = (model.modules.keys() | model.experts) - model.in_float32
        weights = [w for w in weights if w.name in taken or len(w.shape) > 2]
    return entries, weights, like


def _misfit(writer: Writer, entries: Mapping[str, Entry], weight: Weight, layout: Layout) -> str:
    if problem := entries[weight.name].problem:
        raise ValueError(f"tensor {weight.name!r}: {problem}")
    return _refusal(writer, weight.name, Entry(layout.shape, layout.dtype, weight.read, layout))


def _refusal(writer: Writer, name: str, entry: Entry) -> str:
    try:
        writer.check_tensor(name, entry)
    except ValueError as error:
        return str(error)
    return ""


def _quantized(job: Job) -> QuantizedArray:
    return job.run().mT if job.weights[0].transposed else job.run()


def _planned(entries: Mapping[str, Entry], jobs: list[Job], writer: Writer) -> dict[str, Entry]:
    """The target's tensors, which are quantized as they are read."""
    planned, by_name = dict(entries), {job.weights[0].name: job for job in jobs}
    if again := [name for name in by_name if entries[name].layout]:
        warn(
            f"{len(again)} tensors, such as {again[0]!r}, are already quantized, so their errors "
            "add up; convert the original model if you have it",
            UserWarning,
        )
    for name, entry in entries.items():
        if job := by_name.get(name):
            read, layout = partial(_quantized, job), job.stored
            planned[name] = Entry(
                entry.shape, layout.dtype, read, layout, activations=entry.activations
            )
        elif entry.layout and _refusal(writer, name, entry._replace(activations=None)):
            planned[name] = Entry(entry.shape, entry.dtype, partial(values_of, entry))
    return planned


def _with_activations(
    entries: dict[str, Entry], like: Template, target: Target, asked: Scheme | str | None
) -> dict[str, Entry]:
    lost = list(unapplied(like.settings))
    # In a model that was never quantized, such a name is a parameter's.
    if target.writer.needs and (
        like.settings or any(e.stored_as and e.layout for e in entries.values())
    ):
        if scales := list(filter(ACTIVATION_SCALE.search, entries)):
            lost.append(f"{len(scales)} scales of activations, such as {scales[0]!r}")
        entries = {name: e for name, e in entries.items() if not ACTIVATION_SCALE.search(name)}
    if asked is not None:
        scheme = None if asked == "none" else as_scheme(asked)
        return {n: e._replace(activations=scheme) if e.layout else e for n, e in entries.items()}
    if not target.folder and any(entry.activations for entry in entries.values()):
        lost.append("the schemes of the activations, which only a folder records")
    if lost:
        warn(f"these are left out, so their values stay in floats: {'; '.join(lost)}", UserWarning)
    return entries


def _reporting(entries: Mapping[str, Entry], report: Report) -> dict[str, Entry]:
    total, done = sum(math.prod(entry.shape) for entry in entries.values()), 0

    def reported(name: str, read: Callable[[], Any], share: float) -> Callable[[], Any]:
        def start() -> Any:
            report(name, share)
            return read()

        return start

    shown = {}
    for name, entry in entries.items():
        share, done = done / total, done + math.prod(entry.shape)
        blocks = entry.ggml_blocks and reported(name, entry.ggml_blocks, share)
        shown[name] = entry._replace(read=reported(name, entry.read, share), ggml_blocks=blocks)
    return shown
