"""A progress bar on standard error, in a few lines so that the command needs no extra."""

from __future__ import annotations

import shutil
import sys
from typing import Self

from .._text import printable

_BAR = 20


class Progress:
    """Drawn only on a terminal, and erased at the end, so that logs and pipes stay clean."""

    def __init__(self, total: int = 1) -> None:
        self._total, self._done, self._drawn = max(total, 1), 0, 0

    def start(self, label: str, work: int) -> None:
        """Show what is finished so far, and begin a step that counts `work` of the total."""
        self.show(label, self._done / self._total)
        self._done += work

    def show(self, label: str, share: float) -> None:
        self._draw(f"[{'#' * int(share * _BAR):{_BAR}}] {share:4.0%} {printable(label)}")

    def _draw(self, line: str) -> None:
        if sys.stderr.isatty():
            line = line[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line:{self._drawn}}", end="\r", file=sys.stderr, flush=True)
            self._drawn = len(line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._draw("")
