"""`fake_quantize`: a tensor's quantized values, as floats that still take a gradient."""

from __future__ import annotations

import ast
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ..._array import quantize
from ..._array.torch_tensors import as_tensor
from ..._scheme import Scheme
from ..._scheme.scheme import FIELDS, scheme_from
from ._functional import has_tangents
from ._operators import WAITS, library
from ._packed import NUMPY_DTYPES

library.define("fake_quantize(Tensor t, str settings, Tensor[] arrays) -> Tensor", tags=WAITS)
_OPERATOR = torch.ops.qarray.fake_quantize.default
_MAY_CHANGE = "seed", "scales", "global_scale", "global_offset", "zero_points", "offsets"


def fake_quantize(t: torch.Tensor, scheme: Scheme | str, **options: Any) -> torch.Tensor:
    """``quantize(t, scheme, **options).dequantize()`` as a tensor of `t`'s dtype and device.

    The gradient passes straight through, to clipped values too. Stochastic rounding with no `seed`
    draws one from torch's generator, so `torch.manual_seed` and checkpointing repeat it.

    Examples
    --------
    >>> t = torch.tensor([0.4, -8.0, 2.6], requires_grad=True)
    >>> rounded = fake_quantize(t, "q4_0")
    >>> rounded.sum().backward()
    >>> rounded.detach(), t.grad
    (tensor([ 0., -8.,  3.]), tensor([1., 1., 1.]))
    """
    if not isinstance(t, torch.Tensor) or t.dtype not in NUMPY_DTYPES:
        raise TypeError(
            f"t must be a torch tensor of 16, 32 or 64-bit floats, not "
            f"{t.dtype if isinstance(t, torch.Tensor) else type(t).__name__}; "
            "pass torch.as_tensor(t).float()"
        )
    if options.get("rounding") == "stochastic" and options.get("seed") is None:
        options["seed"] = torch.randint(2**62, (), device="cpu")
    if has_tangents():
        t, tangent = forward_ad.unpack_dual(t)
        rounded = _OPERATOR(t, *_for_a_graph(scheme, options))
        return rounded if tangent is None else forward_ad.make_dual(rounded, tangent)
    if torch.compiler.is_compiling():
        return _OPERATOR(t, *_for_a_graph(scheme, options))
    if t.requires_grad and torch.is_grad_enabled():
        return _StraightThrough.apply(t, scheme, options)
    return _rounded(t, scheme, options)


def _rounded(t: torch.Tensor, scheme: Scheme | str, options: dict[str, Any]) -> torch.Tensor:
    t = t.detach()
    if isinstance(seed := options.get("seed"), torch.Tensor):
        options = options | {"seed": seed.item()}
    values = quantize(t, scheme, **options).dequantize(dtype=NUMPY_DTYPES[t.dtype])
    return as_tensor(values, t).contiguous()


class _StraightThrough(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, t: torch.Tensor, scheme: Any, options: Any) -> torch.Tensor:
        return _rounded(t, scheme, options)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return grad, None, None


def _for_a_graph(scheme: Scheme | str, options: dict[str, Any]) -> tuple[str, list[torch.Tensor]]:
    """An operator takes only tensors and constants, so all else goes as a Python literal."""
    options = options | {name: _as_input(options[name]) for name in _MAY_CHANGE if name in options}
    names = [name for name, v in options.items() if isinstance(v, torch.Tensor | np.ndarray)]
    constants = [(name, value) for name, value in options.items() if name not in names]
    fields = scheme if isinstance(scheme, str) else [getattr(scheme, name) for name in FIELDS]
    return repr((fields, constants, names)), [torch.as_tensor(options[name]) for name in names]


def _as_input(value: Any) -> Any:
    """A number as a tensor, since a constant that changed at every step would compile again."""
    if isinstance(value, bool):
        return value
    if isinstance(value, int | torch.SymInt) and -(2**63) <= value < 2**63:
        return torch.scalar_tensor(value, dtype=torch.int64, device="cpu")
    if isinstance(value, float):
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    return value


@lru_cache(maxsize=64)
def _parsed(settings: str) -> tuple[Scheme | str, dict[str, Any], list[str]]:
    scheme, constants, names = ast.literal_eval(settings)
    if not isinstance(scheme, str):
        scheme = scheme_from(dict(zip(FIELDS, scheme, strict=True)))
    return scheme, dict(constants), names


def _in_a_graph(t: torch.Tensor, settings: str, arrays: list[torch.Tensor]) -> torch.Tensor:
    scheme, constants, names = _parsed(settings)
    return _rounded(t, scheme, constants | dict(zip(names, arrays, strict=True)))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.count = len(inputs[-1])


library.impl("fake_quantize", _in_a_graph, "CompositeExplicitAutograd")
torch.library.register_fake(_OPERATOR, lambda t, *_: t.new_empty(t.shape), lib=library)
torch.library.register_autograd(
    _OPERATOR,
    lambda ctx, grad: (grad, None, [None] * ctx.count),
    setup_context=_remember,
    lib=library,
)
