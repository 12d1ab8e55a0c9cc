"""`convert`: running a plan from a model's files into others, one tensor at a time."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import compress
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from .. import backends
from .._common import as_integer, unknown_name, warn
from .._files.architectures import ask_transformers, building
from .._files.containers import folders
from .._files.entries import Entry
from .._files.formats.activations import NVFP4, as_arguments, without_applied_scales
from .._files.formats.native_folder import Record
from .._files.locating import locate
from .._files.reading import as_path, load
from .._files.sharding import bytes_in
from .._files.templates import Template, refuse_transforms, template_of, with_dtype
from .._files.writing import Writer, check_replaceable, write
from .._ops.inputs import host_array
from .._progress import Progress, Report
from .._scheme import Scheme, as_scheme, presets
from .._scheme.scheme import scheme_record
from .._text import option, optional_module, read_text
from .importance import read_importance
from .journal import Journal, resuming
from .mixes import MIXES, mixed
from .output import Output
from .plan import plan
from .rules import EVERYTHING, Rules, compiled, patterns_of
from .sizing import CANDIDATES, Size, Sizing
from .survey import Weight, by_names, with_fused_groups
from .targets import Target, choose_target, files_of, refuse_destroying, refuse_unrunnable

StrPath: TypeAlias = str | os.PathLike[str]


class Converted(NamedTuple):
    """What `convert` wrote."""

    path: Path
    format: str
    quantized: int  # of the tensors
    tensors: int
    nbytes: int
    schemes: Mapping[str, Scheme]  # of each quantized tensor


class _Running(NamedTuple):
    """Whether the model is run to calibrate it, on what, and where."""

    calibrates: bool
    text: str | None  # None for the model's own samples
    tokens: int
    device: str


def convert(
    source: StrPath,
    target: StrPath,
    scheme: Scheme | str | Sequence[Scheme | str] | None = None,
    *,
    size: str | int | None = None,
    override: Mapping[str, Scheme | str | None] | None = None,
    tensors: str = "",
    embeddings: bool = False,
    method: str = "auto",
    importance: StrPath | Mapping[str, Any] | None = None,
    calibration: StrPath | None = None,
    self_calibration: bool = False,
    calibration_tokens: int = 16384,
    rotate: bool = False,
    activations: Scheme | str | None = None,
    format: str | None = None,
    engine: Literal["vllm"] | None = None,
    device: str = "cpu",
    overwrite: bool = False,
) -> Converted:
    """Quantize a model from its files into others, one block at a time, as `qarray convert` does.

    The bits are those that `quantize_model` gives with the same options. After an error, `target`
    is as it was. Finished tensors wait in a hidden folder beside it, ``.NAME.qarray-resume``, so a
    call that was killed or interrupted goes on from there when it is made again.

    Parameters
    ----------
    source
        A file that `load` reads, a model folder, or a Hugging Face model's name. A tensor that is
        already quantized is repacked if it has the scheme, and otherwise quantized again, with a
        warning. A model that rotates or rescales its activations is refused.
    target
        A .gguf file, a .safetensors file in qarray's format, or a compressed-tensors folder. A
        tensor whose shape it cannot hold stays as it is, with a warning. In GGUF, a row that 256
        does not divide takes llama.cpp's other type for the scheme, such as q5_0 for q4_k.
    scheme
        As for `quantize`, with blocks along each layer's inputs. For a GGUF source it may be one of
        llama.cpp's mixes, ``"q4_k_m"`` or ``"q5_k_m"``, which give each tensor the type that
        llama-quantize does. With `size` it lists the candidates, or is None for the usual ones.
    size
        The most that everything written may take: bytes, a str such as ``"90MB"`` or ``"4GiB"``,
        or bits for each of the model's weights, as in ``"4.25bpw"``. The model is run on up to
        4096 tokens, of `calibration` or else its own, to find which tensors need the most bits.
        Without calibration, the same run supplies the importance.
    override
        Other schemes by regular expression. A tensor takes the first that is found in its name.
    tensors
        A regular expression that a tensor's name must contain to be quantized. Those that may be
        are the layers that `quantize_model` takes, or in GGUF those that llama.cpp does. If
        transformers cannot build the model, they are the float tensors of 2 or 3 axes that are not
        named as norms, biases, routers, convolutions or tables of positions.
    embeddings
        Quantize the tables of tokens and the heads too. A mix does, and `size` where it can.
    method, rotate
        As for `quantize_model`.
    importance
        A weight for each input column, by tensor: a mapping, a file from ``qarray evaluate``, or
        llama.cpp's imatrix.
    calibration, self_calibration, calibration_tokens
        For error feedback, run the model on a file of UTF-8 text, or on text that it samples with
        a fixed seed; and how many tokens to use.
    activations
        A scheme that a folder's layers quantize their inputs to as they run. By default the
        source's are kept, and ``"none"`` drops them. Calibration fixes the global scales of
        ``"nvfp4"``, which compressed-tensors needs.
    format
        ``"qarray"`` makes a folder in qarray's format, which holds any scheme.
    engine
        A compressed-tensors folder that transformers would get wrong is refused. ``"vllm"`` writes
        it for vLLM alone, and refuses what that cannot load instead.
    device
        Where to run the model and to quantize: ``"cpu"``, ``"cuda"`` or ``"cuda:N"``.
    overwrite
        Replace an existing `target`, unless that would touch the source or lose another file.

    Returns
    -------
    A record of the `path`, its `format`, the number of `quantized` tensors and of all `tensors`,
    the `nbytes` written, and the `schemes` of the quantized tensors by name.
    """
    # Whatever can be checked without the source is, since that may take long to fetch.
    path = as_path(target, "target").expanduser()
    where = choose_target(path, format, engine, overwrite)
    budget = None if size is None else Size.parse(size)
    mix = scheme if isinstance(scheme, str) and scheme in MIXES and not budget else ""
    candidates = _candidates(MIXES[mix] if mix else scheme, budget, where)
    if isinstance(importance, str | os.PathLike):
        refuse_destroying(path, [file := Path(importance).expanduser()])
        importance = read_importance(file)
    tables = embeddings or bool(mix or (budget and not where.writer.linear_only))
    rules = _rules(candidates[0], override, tensors, tables)
    method = "search" if mix and method == "auto" else method
    rules = rules._replace(method=method, importance=importance, rotate=rotate).checked()
    backends.for_device(device)
    how = _running(calibration, self_calibration, calibration_tokens, device, rules, path)
    _check_options(where, rules, embeddings, activations, how)

    source = locate(source)
    like = template_of(source)._replace(mix=mix.upper(), engine=engine)
    with load(source) as stored, Progress() as progress, ExitStack() as stack:
        entries = Record.read(source, like.settings).applied_to(stored._entries)
        refuse_transforms(source, like, entries)
        refuse_destroying(path, files := list(files_of(source, like, stored._paths)))
        refuse_unrunnable(source, like, where)
        like = with_dtype(_with_a_config(source, like, where), entries)
        check_replaceable(path, like, folder=where.folder)
        entries, weights, like = _surveyed(
            source, without_applied_scales(entries), like, where.writer
        )
        if mix:
            rules = rules._replace(mix=mixed(mix, entries, like.metadata))
        output = Output(entries, like, where, activations)
        sizing = budget and _sizing(weights, rules, candidates, output, budget)
        jobs = sizing.smallest() if sizing else plan(weights, rules, output.misfit)
        output.check(jobs)

        options = [_described(rules, [*candidates, output.inputs]), budget and budget[:2], how]
        options += [activations is None, tensors, tables, where.format]
        journal = stack.enter_context(resuming(path, options, files))
        with ExitStack() as loaded:
            needed = budget or (how.calibrates and output.fresh(jobs))
            model = _model(source, how, journal, loaded, progress.show) if needed else None
            if sizing and budget:
                measured = model.sensitivities(weights, how.tokens, progress.show) if model else {}
                jobs = sizing.choose(budget.nbytes(output.count), measured, progress.show)
                where.writer.check_model(output.entries(jobs), like)
            jobs = [job._replace(device=device) for job in jobs]
            if model and how.calibrates and output.fresh(jobs):
                model.calibrate(output.fresh(jobs), how.tokens, output.inputs, progress.show)
            del model
        planned = output.final(jobs, journal, progress.show)
        write(path, where.writer, planned, like, folder=where.folder, scratch=journal.folder)
    schemes = {job.weights[0].name: job.layout.scheme for job in jobs}
    schemes = {name: schemes[name] for name in planned if name in schemes}
    return Converted(path, where.format, len(jobs), len(planned), bytes_in(path), schemes)


def _candidates(given: Any, size: Size | None, target: Target) -> list[Scheme]:
    """The one scheme, or those that a size chooses among."""
    if given is None and size is None:
        raise ValueError(
            f"pass {option('scheme', 'q4_0')} or another scheme, or {option('size', '4.5bpw')} to "
            "have them chosen"
        )
    items = CANDIDATES[target.format] if given is None else given
    if size and isinstance(items, str):
        items = items.replace(",", " ").split()
    items = items if size and isinstance(items, Sequence) else [items]
    if not items:
        raise ValueError(f"{option('scheme', given)} lists no schemes; name some, or leave it out")
    known = [*presets, *(() if size else MIXES)]
    for item in items:
        if isinstance(item, str) and item.partition("@")[0] not in known:
            raise unknown_name("scheme", item, known)
        target.writer.check_scheme(as_scheme(item))
    return list(dict.fromkeys(map(as_scheme, items)))


def _sizing(
    weights: list[Weight], rules: Rules, candidates: list[Scheme], output: Output, size: Size
) -> Sizing:
    jobs = plan(weights, rules)
    is_free = [rules.pattern_for(job.weights[0]) is EVERYTHING for job in jobs]
    fixed = [job for job, free in zip(jobs, is_free, strict=True) if not free]
    if fixed:  # as the target can hold them
        others = rules._replace(schemes={**rules.schemes, EVERYTHING: None})
        fixed = plan(weights, others, output.misfit)
    free = list(compress(jobs, is_free))
    sizing = Sizing(free, fixed, candidates, output.misfit, output.tensor_bytes, output.nbytes)
    if not sizing.smallest():
        raise ValueError(
            f"no tensor can be converted: the target cannot hold {jobs[0].weights[0].name!r} in "
            f"any of the schemes; pass others as {option('scheme')}"
        )
    sizing.check(size, output.count)
    if sizing.misfits:
        warn(
            f"{len(sizing.misfits)} matrices are not converted, such as {sizing.misfits[0]!r}: the "
            "target cannot hold its shape in any of the schemes",
            UserWarning,
        )
    return sizing


def _described(rules: Rules, schemes: list[Any]) -> object:
    """Whatever in them changes a tensor's bits, in a form whose repr says it all."""
    vectors = {
        name: hashlib.sha256(host_array(vector, "importance").tobytes()).hexdigest()
        for name, vector in (rules.importance or {}).items()
    }
    every = *rules.schemes.values(), *rules.mix.values(), *schemes
    records = [each and scheme_record(each) for each in every]
    return [key.pattern for key in rules.schemes], records, rules.method, rules.rotate, vectors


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


def _check_options(
    target: Target, rules: Rules, embeddings: bool, activations: Any, how: _Running
) -> None:
    if embeddings and target.writer.linear_only:
        raise ValueError(
            f"{option('embeddings', True)} needs a .gguf or .safetensors target, or "
            f"{option('format', 'qarray')}"
        )
    if rules.rotate and not target.writer.rotates:
        raise ValueError(
            f"only qarray runs rotated weights, so {target.format} cannot take "
            f"{option('rotate', True)}; drop it, or use {option('format', 'qarray')}"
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
            if scheme == NVFP4 and not how.calibrates:
                raise ValueError(
                    f"{option('activations', 'nvfp4')} needs a measured scale for each layer; add "
                    f"{option('calibration')} or {option('self_calibration', True)}"
                )


def _running(
    file: StrPath | None, samples: bool, tokens: int, device: str, rules: Rules, target: Path
) -> _Running:
    named = option("self_calibration", True) if samples else option("calibration")
    if as_integer(tokens, "calibration_tokens") < 1:
        raise ValueError(f"{option('calibration_tokens')} is {tokens}, but must be at least 1")
    if file is None and not samples:
        return _Running(False, None, tokens, device)
    if file is not None and samples:
        raise ValueError(f"{named} takes the place of {option('calibration')}; drop one")
    if rules.importance is not None:
        raise ValueError(f"{named} finds the importance itself; drop {option('importance')}")
    text = None
    if file is not None:
        text = read_text(file, named)
        refuse_destroying(target, [Path(file).expanduser()])
    optional_module("torch", "torch", f"{named} has to run the model, which")
    return _Running(True, text, tokens, device)


def _model(source: Path, how: _Running, journal: Journal, stack: ExitStack, report: Report) -> Any:
    """The source, ready to run. A size can do without, and then it is None."""
    report("opening the model", 0)
    try:
        optional_module("torch", "torch", "running the model")
        from .calibration.checkpoints import running

        return stack.enter_context(running(source, how.device, how.text, journal))
    except (ValueError, ImportError) as error:
        if how.calibrates:
            named = option("self_calibration", True) if how.text is None else option("calibration")
            raise ValueError(
                f"{named} has to run the model, and cannot: {error}. "
                f"Drop it, or use {option('importance')}"
            ) from None
        warn(
            f"{option('size')} counts every matrix alike, since it cannot run the model to see "
            f"which matter most: {error}",
            UserWarning,
        )
        return None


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
