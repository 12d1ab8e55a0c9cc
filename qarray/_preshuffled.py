"""The name by which pickles know a `PreshuffledMatrix`."""

from ._array.preshuffled import _restore as _restore
