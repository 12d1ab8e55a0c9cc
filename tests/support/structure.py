"""What the tests of array behaviour share."""

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from qarray._parts import Layout
from qarray._parts.validation import structural_flaw

from .helpers import quietly
from .strategies import schemes, seeds, values_for
from .targets import REFERENCE


@pytest.fixture(autouse=True)
def on_reference():
    """Import this to run a module on the reference, which compiles nothing for each scheme."""
    with REFERENCE.serving():
        yield


@st.composite
def quantized_arrays(draw):
    sizes = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12])
    shape = draw(st.lists(sizes, max_size=3))
    if shape:
        long = st.sampled_from([0, 16, 32, 33, 48, 64, 96, 100, 128, 260])
        shape[draw(st.integers(0, len(shape) - 1))] = draw(long)
    scheme, axis = draw(schemes()), draw(st.integers(-1, max(len(shape) - 1, 0)))
    x = values_for(scheme, shape, draw(seeds)).astype(draw(st.sampled_from(["f4", "f2"])))
    q = quietly(REFERENCE.quantize, x, scheme, axis=axis)
    if len(shape) < 3 and draw(st.integers(0, 3)) == 3:  # with an axis of stride 0
        return np.broadcast_to(q, (2, *shape))
    return q


def assert_well_formed(q):
    """The invariants of `Parts`, on which the kernels rely."""
    assert structural_flaw(q._operand) is None
    assert all(type(n) is int for n in (*q.shape, *q.block_shape, q.axis))
    told = Layout.along(q.axis, q.scheme, q.shape, q.dtype)
    assert not q.size or told.stored() == q._operand.layout.stored(), "the scheme is stale"


@st.composite
def _array_indices(draw, shape):
    """One array, of integers or booleans, among integers, slices and new axes."""
    key = [draw(st.slices(n) | st.integers(-n, n - 1) if n else st.slices(n)) for n in shape]
    axis = draw(st.integers(0, len(shape) - 1))
    extent = shape[axis]
    kinds = [npst.arrays(bool, extent)]
    if extent:
        sizes = npst.array_shapes(max_dims=2, min_side=0)
        kinds.append(npst.arrays(np.int32, sizes, elements=st.integers(-extent, extent - 1)))
    key[axis] = draw(st.one_of(kinds))
    for extra in draw(st.sets(st.sampled_from([None, ...]))):
        key.insert(draw(st.integers(0, len(key))), extra)
    return tuple(key)


@st.composite
def _point_indices(draw, shape):
    """Several arrays, or masks over any number of axes, among the other kinds of index."""
    rng, key, axis = np.random.default_rng(draw(seeds)), [], 0
    count = draw(st.integers(0, 4))
    while axis < len(shape):
        n, kind = shape[axis], draw(st.sampled_from(["array", "array", "mask", "basic"]))
        covered = shape[axis : axis + (draw(st.integers(1, 3)) if kind == "mask" else 1)]
        if kind == "mask" and np.prod(covered) >= count:
            key.append(rng.permutation(np.prod(covered)).reshape(covered) < count)
            axis += len(covered)
            continue
        if kind == "array" and n:
            key.append(rng.integers(-n, n, draw(st.sampled_from([(count,), (2, 1), (1,)]))))
        else:
            key.append(draw(st.slices(n) | st.integers(-n, n - 1) if n else st.slices(n)))
        axis += 1
    for extra in draw(st.sets(st.sampled_from([None, ..., True]))):
        key.insert(draw(st.integers(0, len(key))), extra)
    return tuple(key)


@st.composite
def _shapes_of(draw, size):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, 300) if size % n == 0])))
        size //= shape[-1]
    return draw(st.permutations([*shape, size]))


@st.composite
def operations(draw, shape):
    """`(function, *arguments)`, for a structural operation that suits `shape`."""
    ndim, size = len(shape), int(np.prod(shape))
    axes, anywhere = st.integers(-ndim, max(ndim - 1, 0)), st.integers(0, ndim)
    basic = npst.basic_indices(shape, allow_newaxis=True, max_dims=ndim + 1)
    choices = [
        st.tuples(st.just(index), basic),
        st.tuples(st.just(np.reshape), _shapes_of(size), st.sampled_from("CF")),
        st.tuples(st.just(np.transpose), st.permutations(range(ndim))),
        st.tuples(st.just(np.expand_dims), anywhere),
        st.tuples(st.sampled_from([np.squeeze, np.copy, np.ravel])),
        st.tuples(st.just(stack_with_flipped), anywhere),
        st.tuples(st.just(index), _point_indices(shape)),
        st.tuples(st.just(np.roll), st.integers(-70, 70)),
    ]
    if size < 5000 and ndim < 5:
        few = st.integers(0, 3)
        wider = [few if n == 1 else st.just(n) for n in shape]
        choices += [
            st.tuples(st.just(np.tile), st.lists(few, max_size=3)),
            st.tuples(st.just(np.repeat), few, axes | st.none() if ndim else st.none()),
            st.tuples(st.just(np.broadcast_to), st.tuples(*wider) | st.tuples(few, *wider)),
        ]
    if ndim:
        cuts = st.lists(st.sampled_from([0, 1, 2, 3, 8, 16, 32, 40, 64]), max_size=3).map(sorted)
        choices += [
            st.tuples(st.just(index), _array_indices(shape)),
            st.tuples(st.sampled_from([np.swapaxes, np.moveaxis]), axes, axes),
            st.tuples(st.just(np.roll), st.sampled_from([1, -32, (3, 16)]), axes),
            st.tuples(st.just(split_and_join_backwards), cuts, axes),
        ]
    return draw(st.one_of(choices))


def index(a, key):
    return a[key]


def stack_with_flipped(a, axis):
    return np.stack([a, np.flip(a) if a.ndim else a], axis)


def split_and_join_backwards(a, cuts, axis):
    return np.concatenate(np.split(a, cuts, axis)[::-1], axis)
