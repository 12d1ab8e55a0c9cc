"""`save`, and the table of writers. Each writes one tensor at a time, and all or nothing."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from .. import backends
from .._array.rotated import LayerWeights, unwrapped
from .._common import Array, is_shape, unknown_name
from .._ops.inputs import host_array, is_torch_tensor
from .._ops.operand import Quantized
from .._scheme import Scheme
from .._text import option
from . import sharding
from .architectures import ask_transformers
from .containers import folders
from .containers.atomic import check_file, check_folder, replacing, replacing_folder
from .containers.safetensors import DTYPES
from .entries import Entry, layout_of
from .formats import (
    compressed_tensors_folder,
    compressed_tensors_writer,
    gguf_writer,
    native_folder,
    state_dict,
)
from .reading import as_path, load
from .templates import Template, refuse_transforms, template_of, with_dtype

Write = Callable[[Path, Mapping[str, Entry], Template], None]


class Writer(NamedTuple):
    """The checks raise a ValueError that says why the format cannot hold their argument."""

    suffix: str | None  # of a file in this format
    check_scheme: Callable[[Scheme], object]
    check_tensor: Callable[[str, Entry], object]
    write_file: Write | None
    write_folder: Write | None
    tensor_bytes: Callable[[str, Entry], int]
    nbytes: Callable[[Mapping[str, Entry], Template, bool], int]  # of the file, or of the folder
    check_model: Callable[[Mapping[str, Entry], Template], None] = lambda *_: None
    needs: str = ""  # what the engines that run it need beside the tensors
    has_needs: Callable[[Template], object] = lambda _: False
    linear_only: bool = False  # whether those engines quantize by layer, not by tensor
    rotates: bool = False  # whether it can hold rotated weights

    def check(self, name: str, entry: Entry) -> None:
        if entry.rotated and not self.rotates:
            raise ValueError(
                "its inputs are rotated, which only qarray can run; use qarray's format, or "
                "quantize the model without rotate"
            )
        self.check_tensor(name, entry)


ENGINES = ("vllm",)
_NATIVE = native_folder.ENCODING
WRITERS = {
    "qarray": Writer(
        suffix=".safetensors",
        check_scheme=lambda _: None,
        check_tensor=_NATIVE.pieces,
        write_file=lambda path, tensors, _: sharding.write_file(_NATIVE, path, tensors),
        write_folder=native_folder.write,
        tensor_bytes=_NATIVE.nbytes,
        rotates=True,
        nbytes=lambda tensors, like, folder: (
            native_folder.nbytes(tensors, like) if folder else sharding.file_bytes(_NATIVE, tensors)
        ),
    ),
    "gguf": Writer(
        suffix=".gguf",
        check_scheme=gguf_writer.check_scheme,
        check_tensor=gguf_writer.stored_type,
        write_file=gguf_writer.write,
        write_folder=None,
        tensor_bytes=gguf_writer.tensor_bytes,
        nbytes=lambda tensors, like, _: gguf_writer.nbytes(tensors, like),
        needs="GGUF metadata",
        has_needs=lambda like: like.metadata,
    ),
    "compressed-tensors": Writer(
        suffix=None,
        check_scheme=compressed_tensors_writer.scheme_group,
        check_tensor=compressed_tensors_folder.check_tensor,
        check_model=compressed_tensors_folder.check_model,
        write_file=None,
        write_folder=compressed_tensors_folder.write,
        tensor_bytes=compressed_tensors_folder.ENCODING.nbytes,
        nbytes=lambda tensors, like, _: compressed_tensors_folder.nbytes(tensors, like),
        needs=folders.CONFIG,
        has_needs=lambda like: like.files,
        linear_only=True,
    ),
}


def writer_of(format: Any, engine: Any = None) -> Writer:
    if not isinstance(format, str) or format not in WRITERS:
        raise unknown_name("format", format, WRITERS)
    if engine is not None and engine not in ENGINES:
        raise unknown_name("engine", engine, ENGINES)
    if engine and not WRITERS[format].linear_only:
        raise ValueError(
            f"{option('engine', engine)} is for compressed-tensors, not {format}; drop it"
        )
    return WRITERS[format]


def format_of(path: Path) -> str | None:
    """The format that a file's name implies."""
    return next(
        (name for name, each in WRITERS.items() if each.suffix == path.suffix.lower()), None
    )


def save(
    path: str | os.PathLike[str],
    arrays: Mapping[str, Any],
    *,
    format: str | None = None,
    like: str | os.PathLike[str] | None = None,
    engine: Literal["vllm"] | None = None,
) -> None:
    """Write quantized and plain arrays by name. Codes are repacked, never quantized again.

    An existing file is replaced only once the new one is whole and on disk, so it survives a
    failure, and arrays that map it keep their values.

    Parameters
    ----------
    format
        ``"qarray"`` is one safetensors file that holds any scheme. ``"gguf"`` needs the ``gguf``
        extra. ``"compressed-tensors"`` is a model folder. The default is ``"gguf"`` for a path
        that ends in .gguf, else ``"qarray"``.
    like
        The model to take the rest from: a GGUF file's metadata, or a folder's config and tokenizer.
        A folder that is saved into keeps its own by default. The `state_dict` of a model from
        `quantize_model` needs one, to be saved as ``"compressed-tensors"``.
    engine
        A compressed-tensors folder that transformers would get wrong is refused. ``"vllm"`` writes
        it for vLLM alone, and refuses what that cannot load instead.

    Raises
    ------
    ValueError
        For arrays that the format cannot hold, or that `load` would not return as they are.
    """
    target = as_path(path)
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"arrays must map names to arrays, but is a {type(arrays).__name__}; "
            "pass {'name': array}"
        )
    writer = writer_of(format_of(target) or "qarray" if format is None else format, engine)
    folder = writer.write_file is None
    model = None if like is None else as_path(like, "like")
    if model is None and folder and (target / folders.CONFIG).is_file():
        model = target
    template = template_of(model)
    # Only our own layers know a state dict's tensors, so another tool must get whole weights.
    from_layers = writer is not WRITERS["qarray"] and bool(state_dict.layer_prefixes(arrays))
    if from_layers:
        arrays = state_dict.joined(arrays)
    tensors = {name: entry_of(name, value) for name, value in arrays.items()}
    if model is not None:
        if not writer.has_needs(template):
            raise ValueError(
                f"like={str(model)!r} has nothing that this format can keep; pass a GGUF file "
                "for 'gguf', or a folder with a config.json for 'compressed-tensors'"
            )
        refuse_transforms(model, template, tensors)
    if writer.linear_only and any(entry.layout for entry in tensors.values()):
        template = with_dtype(template, tensors)._replace(engine=engine)
        if model is not None and template.settings:
            tensors = _with_activations_of(model, tensors)
        with suppress(LookupError):  # the caller chose the layers, so names will do
            template = template._replace(architecture=ask_transformers(template.config, tensors))
    if from_layers:
        _refuse_unusable(writer, template)
    write(target, writer, tensors, template, folder=folder)


def _with_activations_of(model: Path, tensors: dict[str, Entry]) -> dict[str, Entry]:
    """Arrays do not say how their layers quantize activations, but the model that had them does."""
    with suppress(ValueError), load(model) as original:  # which may hold only a config
        for name in tensors.keys() & original.keys():
            if tensors[name].layout:
                tensors[name] = tensors[name]._replace(
                    activations=original._entries[name].activations
                )
    return tensors


def _refuse_unusable(writer: Writer, like: Template) -> None:
    """A quantized model's state dict is saved to be run, so its layers must be known."""
    if not writer.linear_only:
        problem = (
            "llama.cpp has its own names and orders of rows; use `qarray convert` on a GGUF file"
        )
    elif not like.config:
        problem = (
            f"the folder needs the model's {folders.CONFIG}; pass like=, the float model's folder"
        )
    elif not like.architecture:
        problem = "transformers cannot build the model that like= describes, to check its layers"
    else:
        return
    raise ValueError(
        f"arrays is a quantized model's state dict, which this format cannot take: {problem}. "
        "qarray.interop.torch.save_model keeps any such model"
    )


def write(
    path: Path,
    writer: Writer,
    tensors: Mapping[str, Entry],
    like: Template,
    *,
    folder: bool,
    scratch: Path | None = None,
) -> None:
    """Replace `path`, once a draft of it is whole and opens as these tensors.

    The draft is made beside it, or in `scratch`, which is on the same file system.
    """
    for name, entry in tensors.items():
        try:
            writer.check(name, entry)
        except ValueError as error:
            raise ValueError(f"tensor {name!r}: {error}") from None
    writer.check_model(tensors, like)
    fill = writer.write_folder if folder else writer.write_file
    assert fill is not None
    others = partial(_not_renewed, path, like)
    with replacing_folder(path, others, scratch) if folder else replacing(path, scratch) as draft:
        try:
            fill(draft, tensors, like)
        except OSError as error:
            raise OSError(f"could not write {path}, which is unchanged: {error}") from error
        _check_draft(draft, tensors)


def check_replaceable(path: Path, like: Template, *, folder: bool) -> None:
    """Raise now what `write` would raise about `path`, before long work is done for it."""
    if folder:
        check_folder(path, partial(_not_renewed, path, like))
    else:
        check_file(path)


def _not_renewed(folder: Path, like: Template) -> list[Path]:
    """What a folder holds besides the model that is being replaced."""
    if not folder.is_dir():
        return []
    renewed = {folder / folders.CONFIG, *folders.weight_files(folder)}
    for each in like.files:
        renewed |= {folder / path.relative_to(each.parent) for path in [each, *each.rglob("*")]}
    return [old.relative_to(folder) for old in folder.rglob("*") if old not in renewed]


def _check_draft(draft: Path, tensors: Mapping[str, Entry]) -> None:
    """Other tools' formats give names and settings a meaning, which the reader knows best."""

    def geometry(entry: Entry) -> object:
        if entry.layout is None:
            return entry.shape, str(entry.dtype)
        blocks = entry.layout.size and tuple(map(min, entry.layout.block_shape, entry.shape))
        return entry.shape, blocks, entry.layout.element.bits, entry.layout.scheme.affine

    with load(draft) as written:
        for name, entry in tensors.items():
            found = written._entries.get(name)
            if found is None or geometry(found) != geometry(entry):
                reason = f" ({found.problem})" if found and found.problem else ""
                raise ValueError(
                    f"tensor {name!r} would not load back, as this format takes it or a tensor "
                    f"beside it for something else; rename that, or use qarray's format{reason}"
                )


def entry_of(name: str, value: Any) -> Entry:
    if not isinstance(name, str):
        raise TypeError(f"each name in arrays must be a string, not {name!r}")
    if isinstance(value, LayerWeights):
        stored, rotated = unwrapped(value)
        return Entry(value.shape, value.dtype, lambda: value, layout_of(stored), rotated=rotated)
    array = _plain(f"arrays[{name!r}]", value)
    return Entry(array.shape, array.dtype, lambda: array)


def _plain(argument: str, value: Any) -> Array:
    if isinstance(value, Quantized):
        raise TypeError(f"{argument} is preshuffled for this machine; save its unshuffle()")
    foreign = backends.is_device_array(value) or is_torch_tensor(value)
    if foreign or isinstance(value, np.ma.MaskedArray):
        value = host_array(value, argument)
    array = np.asarray(value)
    dtype = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else array.dtype
    if dtype not in DTYPES.values() or not is_shape(array.shape):
        raise TypeError(
            f"{argument} is {array.dtype} of rank {array.ndim}, which the file cannot hold; "
            f"use one of {', '.join(known.name for known in DTYPES.values())}"
        )
    return array.astype(dtype, copy=False)
