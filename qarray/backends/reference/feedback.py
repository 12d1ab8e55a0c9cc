"""Rounding some columns with error feedback, as `protocol.Trials` defines it."""

from __future__ import annotations

import numpy as np

from ..._common import Array
from ..._scheme import Scheme, element_of
from ..protocol import Trials
from .codec import F32, Scaling, decode, encode


def _in_turn(scheme: Scheme, trials: Trials, scales: Array, shifts: Array) -> tuple[Array, Array]:
    """The rounded columns and their cost, under terms that are `[..., columns or 1, rows]`."""
    element, wanted = element_of(scheme), trials.wanted
    shape = (*scales.shape[:-2], *wanted.shape)
    scales, shifts = np.broadcast_to(scales, shape), np.broadcast_to(shifts, shape)
    targets, rounded = np.broadcast_to(wanted, shape).copy(), np.empty(shape, F32)
    cost = np.zeros((*shape[:-2], shape[-1]), F32)
    for j, pivot in enumerate(trials.pivots):
        target, shift = targets[..., j, :], shifts[..., j, :]
        terms = (shift if scheme.affine == kind else None for kind in ("zero_point", "offset"))
        scaling = Scaling(scales[..., j, :], *terms)
        value, plain = (
            decode(encode(each, element, scaling), element, scaling)
            for each in (target, trials.original[j])
        )
        usable = (np.abs(value) < trials.limit) & np.isfinite(target)
        rounded[..., j, :] = value = np.where(usable, value, plain)
        miss = (target - value) * trials.units
        cost = np.where(usable, cost + miss * miss * pivot, F32(np.inf))
        targets[..., j + 1 :, :] += (
            trials.shares[j, j + 1 :, None] * (wanted[j] - value)[..., None, :]
        )
    return rounded, cost


@np.errstate(all="ignore")
def round_with_feedback(scheme: Scheme, trials: Trials, rounded: Array, picks: Array) -> None:
    values, costs = _in_turn(scheme, trials, trials.scales, trials.shifts)
    picks[...] = np.where(np.isnan(costs), np.inf, costs).argmin(axis=0)
    rounded[...] = np.take_along_axis(values, picks[None, None], axis=0)[0]
