"""The launch plans, for arrays far larger than a test could run."""

import numpy as np
import pytest

from qarray._parts.packing import word_count
from qarray._scheme.blocks import grid_shape
from qarray.backends.cuda import arguments, geometry
from qarray.backends.cuda.compiler import Kernel

from .targets import cuda


def c_strides(shape):
    return tuple(int(np.prod(shape[i + 1 :])) for i in range(len(shape)))


def simplified(shape, block, dense=None):
    words, grid = (*shape[:-1], word_count(shape[-1], 4)), grid_shape(shape, block)
    strides = dense or c_strides(shape), c_strides(words), c_strides(grid), (0,) * len(shape)
    return geometry.simplified(shape, block, shape, 4, *strides, strides[-1])


@pytest.mark.parametrize(
    ("shape", "block", "extents"),
    [
        ((4, 8192, 28672), (1, 1, 32), [4 * 8192 * 28672]),
        ((64, 64), (64, 64), [4096]),
        ((5, 6, 33), (1, 1, 32), [33, 30]),
        ((3, 256, 256), (1, 128, 128), [256, 768]),
        ((3, 200, 256), (1, 128, 128), [256, 200, 3]),
    ],
)
def test_axes_merge_where_all_arrays_allow(shape, block, extents):
    line, outer = simplified(shape, block)
    assert [axis.extent for axis in (line, *outer)] == extents


@pytest.mark.parametrize(
    ("shape", "block", "dense", "itemsize", "aligned", "width", "uniform"),
    [
        ((64, 4096), (1, 32), None, 2, True, 8, False),
        ((64, 4096), (1, 32), None, 4, True, 4, False),
        ((64, 4096), (64, 4096), None, 2, True, 8, True),
        ((64, 8192), (1, 8192), None, 2, True, 8, True),
        ((64, 4096), (1, 32), None, 2, False, 1, False),
        ((64, 4096), (1, 12), None, 2, True, 1, False),
        ((64, 4099), (1, 32), None, 2, True, 1, False),
        ((64, 4096), (1, 32), (4097, 1), 2, True, 1, False),
        ((64, 4096), (1, 32), (1, 64), 2, True, 1, False),
    ],
)
def test_vectors_are_planned_only_where_safe(
    shape, block, dense, itemsize, aligned, width, uniform
):
    tiles = geometry.dequantize_tiles(simplified(shape, block, dense), itemsize, aligned)
    assert (tiles.width, tiles.uniform) == (width, uniform)


@pytest.mark.parametrize(
    ("block", "size"),
    [((1, 16), 1), ((1, 128), 4), ((1, 16384), 512), ((128, 128), 512), ((1, 48), None),
     ((256, 128), None)],
)  # fmt: skip
def test_a_block_that_fits_a_thread_block_is_read_once(block, size):
    teams = geometry.quantize_teams(simplified((1024, 16384), block))
    assert (teams and teams.size) == size


def test_only_thin_products_are_split_along_k():
    thin = geometry.cuts_for(8192 // 128, 3 * 132, 28672 // 128, 4)
    assert 2 * 132 < 8192 // 128 * thin.splits <= 3 * 132
    assert (thin.splits - 1) * thin.length < 28672 // 128 <= thin.splits * thin.length
    assert geometry.cuts_for(4 * 28672 // 128, 2 * 132, 8192 // 128, 4).splits == 1


def test_what_a_launch_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="18 axes that cannot be merged"):
        simplified((2,) * 18, (1,) * 18, c_strides((2,) * 18)[::-1])
    for blocks, layers in (0, 1), (2**31, 1), (1, 2**16):
        with pytest.raises(ValueError, match="would need a grid"):
            cuda().gpu.launch(Kernel("convert"), arguments.Convert(), blocks, 32, 0, layers)
