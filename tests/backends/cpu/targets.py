"""The instruction sets that the conformance suite runs on.

By default that is the machine's best, and in a thorough run the portable one too.
`QARRAY_TEST_ISAS` names others, separated by commas, or is `all`.
"""

import os
from functools import partial

import pytest

from qarray.backends.cpu import CpuBackend
from qarray.backends.cpu.jit.isa import ISAS, supported

from ...support.helpers import THOROUGH
from ...support.targets import Target


def cpu_target(name):
    if ISAS[name] not in supported():
        pytest.skip(f"this processor lacks {name}")
    return Target(CpuBackend(ISAS[name]))


def _names():
    available = [isa.name for isa in supported()]
    wanted = os.environ.get("QARRAY_TEST_ISAS", available[0] + ",portable" * THOROUGH)
    return available if wanted == "all" else wanted.split(",")


CPU_TARGETS = {f"cpu-{name}": partial(cpu_target, name) for name in _names()}
