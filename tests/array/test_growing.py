"""A `GrowingArray` has the bits of quantizing everything at once."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import qarray as qa
from qarray._ops import plans

from ..support import device_stand_in
from ..support.helpers import assert_same_array, every_preset, normal, varied
from ..support.structure import assert_well_formed, on_reference  # noqa: F401

PER_TOKEN = replace(qa.presets["nvfp4"], global_block=-1)
ONE_GLOBAL = qa.Scheme("uint4", block=32, scale="uint6", two_level=True, affine="offset")


def grown(x, scheme, along=1, put=np.asarray, **options):
    """The cache, and its view after each of a few appends."""
    shape = [0 if i == along else n for i, n in enumerate(x.shape)]
    cache, views = qa.GrowingArray(scheme, shape, along=along, dtype=x.dtype, **options), []
    for piece in np.split(x, [1, 1, 4, 17, 18], along):
        cache.append(put(piece))
        views.append(cache.array)
    return cache, views


@every_preset
def test_each_view_keeps_the_bits_of_quantizing_at_once(preset):
    x, scheme = varied(2, 40, 70), qa.presets[preset]
    x = np.abs(x) if str(scheme.element).startswith("uint") else x
    options = {"global_scale": 0.02} if scheme.two_level and not scheme.global_block else {}
    if qa.quantize(x, scheme, **options).block_shape[1] > 1:
        with pytest.raises(ValueError, match="spans along=1"):
            grown(x, scheme, **options)
        return
    for view in grown(x, scheme, **options)[1]:
        assert_well_formed(view)
        assert_same_array(view, qa.quantize(x[:, : view.shape[1]], scheme, **options))


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("shape", "along", "scheme", "options"),
    [
        ((40, 33), 0, PER_TOKEN, {}),
        ((33, 2, 40), 2, "q4_k", {"axis": 0}),
        ((2, 40, 3, 64), 1, qa.Scheme("int3", block=(2, 16), affine="zero_point"), {}),
        ((2, 40, 64), 1, ONE_GLOBAL, {"global_scale": 0.3, "global_offset": -2.0}),
        ((2, 40, 64), 1, "q4_0", {"importance": np.arange(64.0)}),
        ((2, 40, 64), 1, "q8_0", {"scales": 0.25}),
    ],
)
def test_any_geometry_keywords_and_device(shape, along, scheme, options, on_device, monkeypatch):
    x, where = varied(*shape).astype(np.float16), {}
    if on_device:
        device_stand_in.install(monkeypatch)
        where = {"device": "cuda", "put": device_stand_in.DEVICE.from_host}
    cache, _ = grown(x, scheme, along, **where, **options)
    assert (cache.shape, len(cache), cache.array.device != "cpu") == (shape, 40, on_device)
    assert_same_array(cache.array.to_device("cpu"), qa.quantize(x, scheme, **options))
    if on_device:
        with pytest.raises(ValueError, match="different devices"):
            cache.append(x)


def test_the_kernels_fill_and_read_a_cache_and_its_broadcast(target):
    x, query = varied(2, 40, 64), normal(3, 2, 1, 64)
    with target.serving():
        device = "cpu" if isinstance(target.put(x), np.ndarray) else "cuda"
        keys = grown(x, "q8_0", put=target.put, device=device)[1][-2]
        wide = np.broadcast_to(keys, (3, *keys.shape))
        tall = np.broadcast_to(keys[0, :1], (300, 64))
    want = target.quantize(x[:, :18], "q8_0")
    assert_same_array(target.get(keys), want)
    target.check_matmul(query, target.get(wide).mT)
    target.check_matmul(query[0, 0], target.get(tall).T)
    assert (target.dequantize(tall) == want[0, 0].dequantize()).all()


@pytest.mark.parametrize("width", [64, 1 << 14])
def test_views_are_locked_but_the_cache_still_grows(width):
    cache = qa.GrowingArray("q8_0", (0, width))
    for row in (x := normal(20, width)):
        cache.append(row[None])
        for stored in cache.array.words, cache.array.scale_bits:
            with pytest.raises(ValueError, match="WRITEABLE"):
                stored.flags.writeable = True
    assert_same_array(cache.array, qa.quantize(x, "q8_0"))


def test_appends_seldom_move_and_plan_nothing_new():
    cache, token, moves = qa.GrowingArray("q8_0", (2, 0, 32)), normal(2, 1, 32), 0
    cache.append(token)
    known = set(plans._plans)
    for _ in range(255):
        before = cache.array
        cache.append(token)
        moves += not np.may_share_memory(before, cache.array)
    assert moves == 4
    assert set(plans._plans) == known


@pytest.mark.parametrize(
    ("given", "dtype"), [("f2", "f4"), ("f8", "f4"), ("f4", "f2"), ("i2", "f4")]
)
def test_values_are_cast_to_the_caches_type(given, dtype):
    cache, x = qa.GrowingArray("q8_0", (0, 64), dtype=dtype), (9 * normal(3, 64)).astype(given)
    cache.append(x)
    assert_same_array(cache.array, qa.quantize(x.astype(dtype), "q8_0"))


@pytest.mark.parametrize(
    ("bad", "message"),
    [(np.full((2, 99, 64), np.nan), "holds nan"), (normal(2, 64), r"shape \(2, n, 64\)")],
)
def test_a_failed_append_changes_nothing(bad, message):
    cache, _ = grown(x := varied(2, 40, 64), PER_TOKEN)
    with pytest.raises(ValueError, match=message):
        cache.append(bad)
    cache.append(x)
    assert_same_array(cache.array, qa.quantize(np.concatenate([x, x], 1), PER_TOKEN))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_a_copy_grows_on_its_own(clone):
    x = varied(2, 21, 64)
    cache, _ = grown(x[:, :20], "nvfp4", global_scale=0.02)
    twin = clone(cache)
    twin.append(x[:, 20:])
    cache.append(-x[:, 20:])
    assert_same_array(twin.array, qa.quantize(x, "nvfp4", global_scale=0.02))
    assert repr(twin).startswith("GrowingArray(shape=(2, 21, 64), scheme=nvfp4, along=1,")


@pytest.mark.parametrize(
    ("scheme", "shape", "options", "error", "message"),
    [
        ("nvfp4", (0, 64), {}, ValueError, "pass global_scale="),
        (
            replace(PER_TOKEN, global_block=(-1, -1)),
            (0, 64),
            {},
            ValueError,
            "global_block=.*spans",
        ),
        (ONE_GLOBAL, (0, 64), {"global_scale": 1, "check_finite": False}, ValueError, "to NaN"),
        ("q8_0", (64, 0), {"along": 1}, ValueError, "is the packed axis"),
        ("q8_0", (5, 64), {}, ValueError, r"use \(0, 64\)"),
        ("q8_0", (0,), {}, ValueError, "another to pack along"),
        ("q8_0", (0, 64), {"dtype": float}, TypeError, "dtype is float64"),
        ("q8_0", (0, 64), {"method": "best"}, ValueError, "unknown method"),
        ("q8_0", (0, 64), {"methd": "peak"}, TypeError, "methd="),
        ("q8_0", (0, 64), {"importance": np.ones((3, 64))}, ValueError, "size 1 along axis 0"),
    ],
)
def test_a_refusal_gives_its_reason(scheme, shape, options, error, message):
    with pytest.raises(error, match=message):
        qa.GrowingArray(scheme, shape, **options)


def test_appends_from_threads_are_all_kept_whole():
    cache = qa.GrowingArray("int8_row", (0, 512))

    def work(value):
        for _ in range(100):
            cache.append(np.full((16, 512), 127 * value, np.float32))
            assert len(cache.array) % 16 == 0

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))
    appends = cache.array.dequantize().reshape(400, -1) / 127
    assert (appends == appends[:, :1]).all()
    assert np.bincount(appends[:, 0].astype(int)).tolist() == [0, 100, 100, 100, 100]


@pytest.mark.parametrize("scheme", ["q4_k", "q8_0"])
def test_crop_and_take_move_codes_and_no_earlier_view_changes(target, scheme):
    x, views = varied(3, 2, 40, 64), []
    with target.serving():
        device = target.put(qa.quantize(x[0], "q8_0")).device
        cache = qa.GrowingArray(scheme, (3, 2, 0, 64), device=device, method="peak")

        def check(want):
            views.append((cache.array[:, 1:], qa.quantize(want, scheme, method="peak")[:, 1:]))
            for view, earlier in views:
                assert_same_array(target.get(view), earlier)

        cache.append(target.put(x[:, :, :9]))
        check(x[:, :, :9])
        assert len(cache.crop(5)) == 5
        cache.append(target.put(x[:, :, 20:23]))
        check(want := x[:, :, [0, 1, 2, 3, 4, 20, 21, 22]])
        cache.take([2, 2, 0, -2], 0).take([0, 7, 5], axis=-2)
        want = want[[2, 2, 0, 1]][:, :, [0, 7, 5]]
        cache.append(target.put(want))
        check(np.concatenate([want, want], 2))


def test_an_append_after_a_crop_copies_only_if_a_view_lives():
    cache, x = qa.GrowingArray("q8_0", (0, 32)), varied(8, 32)
    cache.append(x)
    address = cache.array.words.ctypes.data
    cache.crop(4).append(x[:4])
    assert cache.array.words.ctypes.data == address
    scales = cache.array.scale_bits[4:]
    before = scales.copy()
    cache.crop(4).append(x[4:])
    assert (scales == before).all()
    assert_same_array(cache.array, qa.quantize(x, "q8_0"))


def test_options_for_each_head_follow_a_take():
    scales, x = np.float32([1, 2]).reshape(2, 1, 1), varied(3, 4, 32)
    cache = qa.GrowingArray("int8_row", (2, 0, 32), scales=scales).take([1, 0, 1], 0)
    cache.append(x)
    assert cache.array.scales[:, 0, 0].tolist() == [2, 1, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache: cache.crop(4), "from 0 to the 3 positions"),
        (lambda cache: cache.crop(-1), r"pass len\(cache\) - n"),
        (lambda cache: cache.take([0], 2), "axis=2 is packed"),
        (lambda cache: cache.take([[0]], 0), "list of integers"),
        (lambda cache: cache.take([2], 0), "out of bounds"),
    ],
)
def test_a_refused_crop_or_take_changes_nothing(call, message):
    cache, x = qa.GrowingArray("q8_0", (2, 0, 32)), varied(2, 3, 32)
    cache.append(x)
    with pytest.raises((ValueError, IndexError), match=message):
        call(cache)
    assert_same_array(cache.array, qa.quantize(x, "q8_0"))
