"""A progress bar for work that takes minutes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Self, TypeAlias

from tqdm import tqdm

from ._text import printable

Report: TypeAlias = Callable[[str, float], None]  # takes what starts, and the share that is done


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # its thread would outlive the bar


class Progress:
    """On standard error, if that is a terminal or a notebook. It is erased at the end."""

    def __init__(self, total: int = 1) -> None:
        self._total, self._done = max(total, 1), 0
        self._bar: _Bar | None = None

    def start(self, label: str, work: int) -> None:
        """Show what is finished so far, and begin a step that counts `work` of the total."""
        self.show(label, self._done / self._total)
        self._done += work

    def show(self, label: str, share: float) -> None:
        if not (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")):
            return
        if self._bar is None:
            form = "{bar:20} {remaining} left {percentage:3.0f}% {desc}"
            self._bar = _Bar(total=1, leave=False, dynamic_ncols=True, bar_format=form)
        if share < self._bar.n:  # another pass has begun
            self._bar.reset()
        self._bar.n = min(share, 1)
        self._bar.set_description_str(printable(label))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
