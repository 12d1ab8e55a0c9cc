"""Launching the kernels that quantize, dequantize and convert."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from ..._common import FLOAT32, UINT32, Array, DType, Shape, ceil_div
from ..._parts import Parts
from ..._scheme.rules import Rule
from ..._scheme.scale_types import ScaleType
from . import arguments, geometry
from .arguments import DENSE_TYPES, FLAG_WORDS, TYPES, UNIT, divisor, traits_of
from .compiler import Kernel, Traits
from .geometry import QUANTIZE_THREADS, RUN, VECTOR_BYTES, Geometry
from .gpu import Gpu, item_strides
from .search import search_scales

CONVERT_THREADS = 256


def stored(gpu: Gpu, parts: Parts) -> arguments.Stored:
    element = parts.element
    arrays = parts.words, parts.scale_bits, parts.affine, parts.global_scale, gpu.codebook(element)
    return arguments.Stored(*map(gpu.address, arrays), element.bottom, element.top)


def matrix(gpu: Gpu, array: Array, type_: int | None = None) -> arguments.Matrix:
    type_ = DENSE_TYPES[array.dtype] if type_ is None else type_
    return arguments.Matrix(gpu.address(array), *array.shape, *item_strides(array), type_)


def as_floats(array: Array) -> Array:
    """`array` in a type that the kernels read."""
    return array if array.itemsize > 1 and array.dtype in DENSE_TYPES else array.astype(FLOAT32)


def convert(gpu: Gpu, source: Array, target: Array, source_type: int | None = None) -> Array:
    """Copy one matrix into another, and return that."""
    job = arguments.Convert(
        matrix(gpu, source, source_type), matrix(gpu, target), divisor(target.shape[1])
    )
    gpu.launch(Kernel("convert"), job, ceil_div(target.size, CONVERT_THREADS), CONVERT_THREADS)
    return target


def widen(gpu: Gpu, bits: Array, scale_type: ScaleType) -> Array:
    out = gpu.empty(bits.shape, FLOAT32)
    if out.size:
        convert(gpu, bits.reshape(1, -1), out.reshape(1, -1), TYPES.index(scale_type.name))
    return out


def _geometry(parts: Parts, dense: Array, block: Shape | None = None) -> Geometry:
    """With `block`, the geometry under those blocks and no grids."""
    none = (0,) * parts.ndim
    scales = none if block else item_strides(parts.scale_bits)
    affine = none if block or parts.affine is None else item_strides(parts.affine)
    return geometry.simplified(
        parts.shape, block or parts.block_shape, parts.element.bits,
        item_strides(dense), item_strides(parts.words), scales, affine,
    )  # fmt: skip


def dequantize(gpu: Gpu, parts: Parts, out: Array) -> None:
    _decode(gpu, parts, out, _geometry(parts, out), traits_of(parts.scheme, out.dtype))


def decode_unscaled(gpu: Gpu, parts: Parts, out: Array) -> None:
    """The codes' table values, or the codes themselves if `out` holds bytes."""
    traits = traits_of(parts.scheme, out.dtype)._replace(scale=UNIT, affine=0)
    if out.itemsize == 1 and not parts.element.is_integer:
        traits = traits._replace(kind=arguments.KINDS.index("uint"), mantissa=0)
    _decode(gpu, parts, out, _geometry(parts, out, parts.shape), traits)


def _decode(gpu: Gpu, parts: Parts, out: Array, where: Geometry, traits: Traits) -> None:
    address, source = gpu.address(out), stored(gpu, parts)
    if traits.scale == UNIT:
        source.global_scale = 0
    tiles = geometry.dequantize_tiles(where, out.itemsize, address % VECTOR_BYTES == 0)
    job = arguments.Dequantize(
        source, address, tiles.span.bit_length() - 1, tiles.uniform,
        divisor(tiles.line_tiles), geometry.addressing(where),
    )  # fmt: skip
    kernel = Kernel("dequantize", traits._replace(vector=int(tiles.width > 1)))
    gpu.launch(kernel, job, tiles.blocks, geometry.DEQUANTIZE_THREADS)


@lru_cache(maxsize=1024)
def _rule_argument(rule: Rule, scale: ScaleType) -> arguments.Rule:
    terms = {name: getattr(rule, name, None) for name, *_ in arguments.Rule._fields_}
    for name in ("largest", "smallest", "largest_bits", "sign_bit", "nan_bits"):
        terms[name] = getattr(scale, name)
    return arguments.Rule(**{**terms, "given": rule.method == "given"})


def quantize(
    gpu: Gpu, rule: Rule, check: bool, x: Array, out: Parts, importance: Array | None
) -> int:
    x = as_floats(x)
    job = arguments.Quantize(gpu.address(x), stored(gpu, out), _rule_argument(rule, out.scale_type))
    if out.global_scale is not None and not rule.global_given:
        _choose_global_scale(gpu, job, x, out)
    flags = gpu.zeros((FLAG_WORDS,), UINT32) if check else None
    job.flags = gpu.address(flags)
    where = _geometry(out, x)
    teams = None if rule.method in ("given", "search") else geometry.quantize_teams(where)
    if teams:
        _quantize_in_one_pass(gpu, job, x, out, where, teams)
    else:
        _quantize_in_passes(gpu, job, x, out, where, rule, importance)
    return int(np.bitwise_or.reduce(gpu.download(flags))) if check else 0


def _reading(
    job: arguments.Quantize, where: Geometry, dtype: DType, threads: int = QUANTIZE_THREADS
) -> tuple[bool, int, int]:
    """Point `job` at the runs of x. Returns if they load as vectors, shared bytes, and how many."""
    job.addressing, line_runs = geometry.addressing(where), ceil_div(where.line.extent, RUN)
    job.line_runs = divisor(line_runs)
    size = dtype.itemsize
    vector = size <= 4 and job.x % VECTOR_BYTES == 0 and where.rows_align(VECTOR_BYTES // size)
    return vector, vector * geometry.staging_bytes(threads, size), where.lines * line_runs


def _find_ranges(gpu: Gpu, job: arguments.Quantize, x: Array, where: Geometry, cells: int) -> Array:
    """Returns the ranges, which the caller holds until their last reader is queued."""
    vector, shared_bytes, runs = _reading(job, where, x.dtype)
    ranges = gpu.zeros((cells, 2), UINT32)
    job.ranges, job.cells = gpu.address(ranges), cells
    # Longer-lived warps need fewer atomics, as long as there are enough to fill the GPU.
    job.repeats = min(ceil_div(runs, 32 * QUANTIZE_THREADS * gpu.processors), 16)
    kernel = Kernel("block_ranges", Traits(dtype=DENSE_TYPES[x.dtype], vector=int(vector)))
    blocks = ceil_div(runs, QUANTIZE_THREADS * job.repeats)
    gpu.launch(kernel, job, blocks, QUANTIZE_THREADS, shared_bytes)
    return ranges


def _choose_global_scale(gpu: Gpu, job: arguments.Quantize, x: Array, out: Parts) -> None:
    job.finite_only = True
    _ranges = _find_ranges(gpu, job, x, _geometry(out, x, out.shape), 1)
    traits = Traits(affine=arguments.AFFINES.index(out.scheme.affine))
    gpu.launch(Kernel("choose_global_scale", traits), job, 1, 32)
    job.finite_only = False


def _quantize_in_one_pass(
    gpu: Gpu, job: arguments.Quantize, x: Array, out: Parts, where: Geometry, teams: geometry.Teams
) -> None:
    vector, shared_bytes, _ = _reading(job, where, x.dtype, teams.threads)
    job.team, job.team_runs = teams.size, divisor(teams.runs)
    job.line_teams, job.stack_bands = divisor(teams.per_line), divisor(teams.stack_bands)
    kernel = Kernel("quantize_blocks", traits_of(out.scheme, x.dtype, vector, teams.group))
    gpu.launch(kernel, job, teams.blocks, teams.threads, shared_bytes)


def _quantize_in_passes(
    gpu: Gpu,
    job: arguments.Quantize,
    x: Array,
    out: Parts,
    where: Geometry,
    rule: Rule,
    importance: Array | None,
) -> None:
    cells, threads = out.scale_bits.size, QUANTIZE_THREADS
    _ranges = _find_ranges(gpu, job, x, where, cells)
    kernel = Kernel("choose_scales", traits_of(out.scheme, FLOAT32))
    gpu.launch(kernel, job, ceil_div(cells, threads), threads)
    if rule.method == "search":
        search_scales(gpu, job, x, importance, out, rule)
    vector, shared_bytes, runs = _reading(job, where, x.dtype)
    traits = traits_of(out.scheme, x.dtype, vector, RUN if where.edges_divide_by(RUN) else 1)
    gpu.launch(Kernel("encode_runs", traits), job, ceil_div(runs, threads), threads, shared_bytes)
