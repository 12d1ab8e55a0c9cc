"""The kernel for batches: its edges, what it launches, and indices that stay on the device."""

import numpy as np
import pytest

import qarray as qa
from qarray.backends.cuda import geometry, stacks

from ...support.helpers import BFLOAT16, assert_same_bits, normal, varied
from ...support.targets import REFERENCE, assert_obeys_law
from .targets import choosing, emulator

SCHEMES = [
    "nf4",
    "mxfp8",
    "fp8_block",
    "q5_k",
    qa.Scheme("uint7", block=(8, 24), affine="zero_point"),
    qa.Scheme("int3", block=(2, 3, 5), affine="offset"),
    qa.Scheme("e2m1", block=16, scale="ue4m3", two_level=True, global_block=(2, 8, 32)),
]


def stack(*shape, scheme="q4_0", **options):
    return REFERENCE.quantize(varied(*shape, seed=1), scheme, method="peak", **options)


def names(runtime):
    return [launch.kernel.name for launch in runtime.launches]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_any_scheme_in_both_orientations_with_ragged_patches(cuda, scheme):
    w = stack(3, 43, 301, scheme=scheme)
    cuda.check_matmul(normal(3, 9, 301).astype(BFLOAT16), w.mT, dtype=np.float32)
    cuda.check_matmul(normal(3, 2, 86)[..., ::2], w)


def test_a_stack_that_is_packed_along_its_batch(cuda):
    w, x, chosen = stack(37, 9, 20, scheme="q5_0", axis=0), normal(3, 1, 20), np.array([36, 6, 6])
    assert_obeys_law(choosing(cuda, x, w.mT, chosen), x, w[chosen].mT)


def test_a_weight_that_is_not_finite_spoils_only_its_own_column(cuda):
    values = varied(2, 13, 64)
    values[1, 12, 40] = np.nan
    w = REFERENCE.quantize(values, "q8_0", check_finite=False)
    for b in w, w.mT:
        x = normal(2, 3, b.shape[1])
        want = np.isnan(x @ REFERENCE.dequantize(b))
        np.testing.assert_array_equal(np.isnan(cuda.matmul(x, b)), want)


@pytest.mark.parametrize("scheme", [None, "int8_b32", qa.Scheme("int8", block=(2, 2, 3, 32))])
def test_large_activations_are_decoded_in_bounded_pieces(cuda, scheme, monkeypatch, no_plans):
    monkeypatch.setattr(geometry, "SLAB_VALUES", 200)
    sizes, launch = [], stacks._launch
    monkeypatch.setattr(
        stacks, "_launch", lambda g, x, *r: (sizes.append(x.size), launch(g, x, *r))
    )
    a = stack(3, 1, 5, 64, scheme=scheme) if scheme else (normal(3, 1, 5, 64) * 9).astype(np.int8)
    w, chosen = stack(3, 2, 40, 64, scheme=qa.Scheme("int4", block=(2, 2, 1, 32))), np.array([2, 0])
    cuda.check_matmul(a, w.mT)
    assert_obeys_law(choosing(cuda, a, w[:, 0].mT, chosen), a, w[:, 0][chosen].mT)
    assert len(sizes) >= 12 and max(sizes) <= 200


def test_an_index_out_of_range_gives_nan_for_its_product_alone(cuda):
    w, x = stack(4, 2, 9, 64), normal(7, 1, 1, 64)
    chosen = np.array([4, -4, -5, 3, 2**63 - 1, -(2**63), 0])
    got, valid = choosing(cuda, x, w.mT, chosen), np.array([1, 3, 6])
    assert np.isnan(np.delete(got, valid, 0)).all()
    assert_obeys_law(got[valid], x[valid], w[chosen[valid]].mT)
    assert np.isnan(choosing(cuda, x[0], w.mT, np.array([2**64 - 1], np.uint64))).all()


def test_a_product_has_the_same_bits_whatever_the_other_rows_chose(cuda):
    w, x = stack(5, 20, 300), normal(19, 1, 300)
    chosen = np.random.default_rng(0).integers(0, 5, 19)
    together = choosing(cuda, x, w.mT, chosen)
    for row in 0, 7, 18:
        assert_same_bits(choosing(cuda, x[row], w.mT, np.array(chosen[row])), together[row])


@pytest.mark.thorough
def test_more_choices_than_are_sorted_together(cuda):
    w, x = stack(3, 2, 8), normal(4200, 1, 8)
    chosen = np.random.default_rng(0).integers(-3, 3, 4200)
    assert_obeys_law(choosing(cuda, x, w.mT, chosen), x, w[chosen].mT)


def test_attention_is_one_launch_of_one_kernel_at_every_length(cuda):
    runtime, cache = emulator(), stack(3, 1, 300, 64, scheme="q8_0")
    for length in 1, 8, 77, 300:
        cuda.check_matmul(normal(3, 4, 1, 64), cache[:, :, :length].mT)
        cuda.check_matmul(normal(3, 4, 1, length), cache[:, :, :length])
    assert (names(runtime), len(set(runtime.launches))) == (["stack_matmul"] * 8, 1)


def test_experts_are_two_launches_and_no_wait(cuda):
    x, w, chosen = map(cuda.put, (normal(9, 1, 1, 64), stack(6, 9, 64), np.arange(18) % 5))
    runtime = emulator()
    qa.matmul(x, w.mT, indices=chosen.reshape(9, 2))
    assert (names(runtime), runtime.waits) == (["sort_choices", "stack_matmul"], 0)


def test_rows_that_share_a_matrix_share_a_tile(cuda, monkeypatch):
    # Each thread block stores its count of rows in place of their sums.
    edits = {"stack_matmul.cu": ("job.out_type, sum)", "job.out_type, rows.count)")}
    monkeypatch.setattr(emulator(), "edits", edits)
    w = stack(2, 1, 64)
    assert (cuda.matmul(normal(5, 2, 1, 64), w.mT) == 5).all()
    counts = choosing(cuda, normal(7, 1, 64), w.mT, np.array([0, 1, 0, -1, 0, 1, -2]))
    assert counts.ravel().tolist() == [4, 3, 4, 3, 4, 3, 4]


def test_a_batch_of_large_products_goes_to_cublas(cuda):
    runtime = emulator()
    cuda.check_matmul(normal(2, stacks.STACK_ROWS + 1, 32), stack(2, 3, 32).mT)
    assert names(runtime) == ["dequantize", "cublas"] * 2
