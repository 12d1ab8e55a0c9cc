"""Finding what no reader accounted for, so that codes never pass for values."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ..entries import Entry
from .checkpoint import E4M3, E5M2

# These act on activations or on nothing, so a weight's values are complete without them.
_HARMLESS = re.compile(
    r"(.*_)?(bias|(input|output|act|activation|[qkv]|kv|kv_cache|prob|logit)"
    r"(_global)?_(scales?|zero_point|amax|offset)(_ub|_inv)?)"
    r"|scale_input|weight_shape|running_(mean|var)|num_batches_tracked|scaled_fp8|tid2eid"
)
_TERMS = (
    "scale|scaling|zero|offset|absmax|amax|scb|quant|codebook|lut|biases|g_idx|min|max|exponent"
)
_SCALING = re.compile(rf"(^|[._])q?({_TERMS})(e?s)?($|[._\d])", re.IGNORECASE)
_ONLY_SCALING = re.compile(rf"_?((w|weight)_)?q?({_TERMS})s?(_inv|_2|_points?)?", re.IGNORECASE)
# A float layer may have a learned `scale`, so only these names show that it holds codes.
_OF_FLOATS = re.compile(
    r"(.*weight)[._](?:(?:global_)?scales?(?:_inv|_2)?|zero_point|absmax)|(.*)_(?:weight_scale|scale_inv)"
)
_NOT_WEIGHTS = re.compile(r"bias|mask|(^|_)(ids?|idx|index|indices|positions?)$|2eid$")
_DEEPEST = 6  # words that a tool adds to a weight's name


def may_be_codes(key: str, entry: Entry) -> bool:
    """Whether a tensor has a type that tools keep codes in, and a weight's name or shape."""
    dtype, leaf = entry.dtype, key.rpartition(".")[2]
    if dtype is None or not (dtype.kind in "iu" or dtype in (E4M3, E5M2)):
        return False
    unlike = _NOT_WEIGHTS.search(leaf) or _SCALING.search(leaf)
    return leaf == "weight" or (len(entry.shape) > 1 and not unlike)


class Siblings:
    """Unclaimed tensors, indexed by the weights that they may belong to."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._of_floats: dict[str, str] = {}  # by the weight's name
        self._named_after: dict[str, str] = {}
        self._any: dict[str, str] = {}  # by the layer's name
        self._scaling: dict[str, str] = {}
        self._only_scaling: dict[str, str] = {}
        for key in keys:
            layer, _, leaf = key.rpartition(".")
            if leaf == "weight" or _HARMLESS.fullmatch(leaf):
                continue
            if match := _OF_FLOATS.fullmatch(key):
                self._of_floats[match[1] or match[2]] = key
            if leaf in ("scale_weight", "SCB"):
                self._of_floats[f"{layer}.weight"] = key
            for cut in list(re.finditer("[._]", key))[-_DEEPEST:]:
                rest = key[cut.end() :]
                if _SCALING.search(rest) and not rest.startswith("input"):
                    self._named_after[key[: cut.start()]] = key
            self._any[layer] = key
            if _SCALING.search(leaf):
                self._scaling[layer] = key
            if _ONLY_SCALING.fullmatch(leaf):
                self._only_scaling[layer] = key

    def of_floats(self, name: str) -> str | None:
        return self._of_floats.get(name)

    def of_codes(self, name: str, integers: bool) -> str | None:
        """A tensor that may scale the codes `name`, if there is one."""
        layer, _, leaf = name.rpartition(".")
        nearby = [self._scaling if integers else self._only_scaling]
        if leaf == "weight" and layer:  # whatever else its layer holds is about it
            nearby = [self._scaling, self._any]
        elif not layer and leaf != "weight":  # arrays at the top of a file need not be related
            nearby = [self._only_scaling]
        found = [self._named_after.get(name), *(index.get(layer) for index in nearby)]
        return next((key for key in found if key not in (None, name)), None)
