"""Report this machine's back ends, and check that they work."""

from __future__ import annotations

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    """There are no options."""


def run(options: argparse.Namespace) -> int:
    from .. import _doctor

    return _doctor.run()
