"""The one cache of plans.

A kernel flushes the interpreter from the processor's caches, so the Python around a small call can
cost as much as the call. Whatever depends only on shapes, strides and types is worked out once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

MOST_PLANS = 2048

_Planned = TypeVar("_Planned")
_plans: dict[Any, Any] = {}


def known(key: Any) -> Any:
    """The plan, or None if there is none yet."""
    return _plans.get(key)


def planned(key: Any, plan: Callable[..., _Planned], *arguments: Any) -> _Planned:
    """`plan(*arguments)`, unless it is known. `key` holds all that it depends on, and no array."""
    found = _plans.get(key)
    if found is None:
        if len(_plans) >= MOST_PLANS:
            for oldest in list(_plans)[: MOST_PLANS // 4]:
                _plans.pop(oldest, None)
        found = _plans[key] = plan(*arguments)
    return found
