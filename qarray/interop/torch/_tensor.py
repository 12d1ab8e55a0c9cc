"""`QuantizedTensor`: quantized weights as a torch tensor, under the rule of qarray's arrays.

Products and lookups use the packed words, all other reading decodes, and writing raises.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._array.rotated import LayerWeights
from ..._display import short_name
from ._functional import embedding, linear
from ._operators import DECODE
from ._packed import NUMPY_DTYPES, Packed, find, layout_of

aten = torch.ops.aten


def _refuse_writing() -> NoReturn:
    raise TypeError(
        "quantized weights cannot be changed in place; compute new ones from weight.clone(), and "
        "make a layer of those, or change the float model before it is quantized"
    )


class QuantizedTensor(Tensor):  # type: ignore[misc]
    """It has the float weights' shape and dtype. It is `transposed` if that is `[..., in, out]`.

    torch's compilers see its `Packed` as the attributes `part0`, `part1` and so on.
    """

    @staticmethod
    def __new__(
        cls: Any, stored: list[Tensor], format: str, dtype: torch.dtype, transposed: bool,
        strides: Any = None,
    ) -> Any:  # fmt: skip
        *lead, rows, columns = layout_of(format).shape
        shape = (*lead, columns, rows) if transposed else (*lead, rows, columns)
        return Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=dtype, device=stored[0].device
        )

    def __init__(self, stored: list[Tensor], format: str, dtype: Any, transposed: bool, *_: Any):
        self.parts = tuple(f"part{i}" for i in range(len(stored)))
        self.__dict__.update(zip(self.parts, stored, strict=True))
        self.format, self.transposed, self.inner_shape = format, transposed, layout_of(format).shape

    def stored(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.parts]

    @cached_property
    def packed(self) -> Packed:
        return find(self.stored(), self.format)

    def unshuffle(self) -> LayerWeights:
        """The quantized array, bit for bit, as `[out, in]` or `[experts, out, in]`."""
        return self.packed.array()

    @property
    def weight(self) -> Self:
        """A stack of experts is a layer by itself, and so is its own weight."""
        return self

    @property
    def nbytes(self) -> int:
        """Of the packed words and their scales."""
        return self.packed.shuffled.nbytes

    def as_stored_by(self, transposed: bool) -> QuantizedTensor:
        """The same weights, as a parameter in that order of axes."""
        return _frozen(self.packed, self.dtype, transposed)

    def become(self, other: QuantizedTensor) -> None:
        """Take another's weights, device and dtype, in place, so that tied layers stay tied."""
        with torch._C.DisableTorchFunctionSubclass():
            Tensor.data.__set__(self, other)
        for name in (*self.parts, "packed"):
            self.__dict__.pop(name, None)
        self.__dict__.update(vars(other), packed=other.packed)

    def moved(self, device: torch.device, dtype: torch.dtype) -> QuantizedTensor:
        """The bits stay as they are."""
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"quantized layers run on 'cpu' or 'cuda', not on '{device}'")
        if device == self.part0.device:
            return self._like(dtype=dtype)
        packed = Packed(self.unshuffle(), self.packed.looked_up, str(device))
        return _wrapped(packed, dtype, self.transposed)

    def _like(self, dtype: Any = None, turned: bool = False) -> QuantizedTensor:
        *lead, first, second = strides = self.stride()
        strides = (*lead, second, first) if turned else strides
        described = self.format, dtype or self.dtype, self.transposed != turned, strides
        with torch.inference_mode(self.is_inference()):  # as a view must be
            other = QuantizedTensor(self.stored(), *described)
        if "packed" in vars(self):  # which would otherwise be let go, and have to be rebuilt
            other.packed = self.packed
        return other

    def _decoded(self) -> Tensor:
        with torch.inference_mode(self.is_inference()):  # since a view of it passes for ours
            values = DECODE(self.stored(), self.format, self.dtype)
            values = values.mT if self.transposed else values
            return values.contiguous() if self.is_contiguous() else values.mT.contiguous().mT

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """It stays frozen, so that ``model.requires_grad_()`` frees all that can be trained."""
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            fits = isinstance(value, QuantizedTensor) and value.shape == self.shape
            self.become(
                value
            ) if fits and value.transposed == self.transposed else _refuse_writing()
        elif name != "requires_grad":
            super().__setattr__(name, value)

    def __repr__(self, **_: Any) -> str:
        scheme = short_name(layout_of(self.format).scheme)
        return (
            f"QuantizedTensor(shape={tuple(self.shape)}, scheme={scheme}, dtype={self.dtype}, "
            f"device={self.device})"
        )

    def __deepcopy__(self, memo: Any) -> QuantizedTensor:
        other = self._like()
        return torch.nn.Parameter(other, False) if isinstance(self, torch.nn.Parameter) else other

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The arrangement belongs to this machine, so the plain array is what travels.
        return as_parameter, (self.unshuffle(), self.dtype, self.packed.looked_up, self.transposed)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.parts), (self.format, self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(parts: Any, context: Any, shape: Any, strides: Any) -> Any:
        return QuantizedTensor([parts[name] for name in sorted(parts)], *context, strides)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Products are caught here, before torch has folded or broadcast their operands."""
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if name in _PACKED and (result := _PACKED[name](*args, **kwargs)) is not None:
                return result
            if name == "__setitem__" and isinstance(args[0], cls):
                _refuse_writing()
            if name in _NEED_MEMORY:
                args = args[0]._decoded(), *args[1:]
            result = function(*args, **kwargs)
            return result if torch.compiler.is_compiling() else _read_only_if_view(result)

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        # In inference mode, operations such as `mT` and `to` arrive whole.
        if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if isinstance(first, cls):
            if (kept := first._still_packed(function, args[1:], kwargs)) is not None:
                return kept
            # Distributed training begins by copying one rank's parameters over the others'.
            if function is aten.copy_.default and torch.equal(first, args[1]):
                return first
        given = dict(zip((each.name for each in function._schema.arguments), args, strict=False))
        for each in function._schema.arguments:
            targets = tree_leaves((given | kwargs).get(each.name)) if each.is_write else ()
            if any(isinstance(target, cls) for target in targets):
                _refuse_writing()
        args, kwargs = tree_map_only(cls, cls._decoded, (args, kwargs))
        return function(*args, **kwargs)

    def _still_packed(self, function: Any, args: Any, kwargs: Any) -> QuantizedTensor | None:
        rank = len(self.inner_shape)
        if function in (aten.detach.default, aten.alias.default):
            return self._like()
        if function in (aten.t.default, aten.transpose.int, aten.permute.default):
            order = list(range(rank))
            if function is aten.permute.default:
                order = [axis % rank for axis in args[0]]
            else:
                first, second = args or (0, 1)
                order[first], order[second] = order[second], order[first]
            if order == [*range(rank - 2), rank - 1, rank - 2]:
                return self._like(turned=True)
        if function is aten._to_copy.default:
            device, dtype = kwargs.get("device") or self.device, kwargs.get("dtype") or self.dtype
            if dtype in NUMPY_DTYPES and device.type in ("cpu", "cuda"):
                return self.moved(torch.empty(0, device=device).device, dtype)
        return None


class _DecodedView(Tensor):  # type: ignore[misc]
    """What is a view of any other tensor. Writing to it would change only a copy, silently."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        target = kwargs.get("out", kwargs.get("tensor", args[0] if args else None))
        if (in_place or "out" in kwargs) and isinstance(target, cls):
            _refuse_writing()
        with torch._C.DisableTorchFunctionSubclass():
            return _read_only_if_view(function(*args, **kwargs))


def _read_only_if_view(result: Any) -> Any:
    if type(result) in (tuple, list):
        return type(result)(map(_read_only_if_view, result))
    if type(result) is Tensor and isinstance(result._base, QuantizedTensor | _DecodedView):
        return result.as_subclass(_DecodedView)
    return result


def _is_plain(operand: Any) -> bool:
    return isinstance(operand, Tensor) and not isinstance(operand, QuantizedTensor)


def _is_matrix(operand: Any) -> bool:
    return isinstance(operand, QuantizedTensor) and len(operand.inner_shape) == 2


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    if _is_plain(input) and _is_matrix(weight):
        return linear(input, weight, bias, backward=weight.transposed)
    return None


def _matmul(input: Any = None, other: Any = None, *more: Any, **options: Any) -> Tensor | None:
    if more or options:
        return None
    if _is_matrix(input) and _is_plain(other):
        turned = linear(other.mT if other.ndim > 1 else other, input, backward=input.transposed)
        return turned.mT if other.ndim > 1 else turned
    if not _is_plain(input) or not isinstance(other, QuantizedTensor):
        return None
    if _is_matrix(other):
        return linear(input, other, backward=not other.transposed)
    if input.ndim != 3 or len(input) != other.inner_shape[0]:
        return None
    chosen = torch.arange(len(input), device=input.device).repeat_interleave(input.shape[1])
    rows = linear(input.flatten(0, 1), other, indices=chosen, backward=not other.transposed)
    return rows.unflatten(0, input.shape[:2])


def _addmm(input: Any, *operands: Any, **options: Any) -> Tensor | None:
    product = _matmul(*operands, **options)
    return None if product is None else (product + input).to(product.dtype)


def _embedding(input: Any, weight: Any, *more: Any, **options: Any) -> Tensor | None:
    if more[1:2] not in ((), (None,)) or options.get("max_norm") is not None:
        _refuse_writing()
    return embedding(input, weight) if _is_matrix(weight) and not weight.transposed else None


def _rows(weight: Any, key: Any) -> Tensor | None:
    if not _is_matrix(weight) or not _is_plain(key) or key.dtype not in (torch.int64, torch.int32):
        return None
    return _embedding(key.where(key >= 0, key + weight.inner_shape[0]).to(weight.device), weight)


_PACKED: dict[str, Any] = {
    "linear": _linear,
    **dict.fromkeys(["matmul", "__matmul__", "mm", "mv", "bmm"], _matmul),
    "__rmatmul__": lambda right, left: _matmul(left, right),
    "addmm": _addmm,
    "embedding": _embedding,
    "__getitem__": _rows,
}
_NEED_MEMORY = "numpy", "tolist", "__array__", "__dlpack__"
_IN_PLACE = "__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow"))


def _wrapped(packed: Packed, dtype: torch.dtype, transposed: bool) -> QuantizedTensor:
    with torch.inference_mode(False):
        tensor = QuantizedTensor(packed.stored, packed.format, dtype, transposed)
    tensor.packed = packed
    return tensor


def _frozen(packed: Packed, dtype: torch.dtype, transposed: bool) -> QuantizedTensor:
    with torch.inference_mode(False):
        return torch.nn.Parameter(_wrapped(packed, dtype, transposed), False)


def as_parameter(
    array: LayerWeights,
    dtype: Any = None,
    looked_up: bool = False,
    transposed: bool = False,
    device: str | None = None,
) -> QuantizedTensor:
    """Of `[..., out, in]` weights. `dtype` is the array's unless it is one of torch's floats."""
    dtype = dtype if dtype in NUMPY_DTYPES else getattr(torch, array.dtype.name)
    return _frozen(Packed(array, looked_up, device), dtype, transposed)
