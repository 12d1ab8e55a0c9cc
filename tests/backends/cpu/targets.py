"""The instruction sets that the conformance suite runs on.

By default they are the machine's best and the portable one. `QARRAY_TEST_ISAS` names others,
separated by commas, or is `all` for every one that the machine has.
"""

import os
from functools import partial

import pytest

from qarray.backends.cpu import CpuBackend
from qarray.backends.cpu.jit.isa import ISAS, supported

from ...support.targets import Target


def cpu_target(name):
    if ISAS[name] not in supported():
        pytest.skip(f"this processor lacks {name}")
    return Target(CpuBackend(ISAS[name]))


def _names():
    available = [isa.name for isa in supported()]
    wanted = os.environ.get("QARRAY_TEST_ISAS", f"{available[0]},portable")
    return available if wanted == "all" else wanted.split(",")


CPU_TARGETS = {f"cpu-{name}": partial(cpu_target, name) for name in _names()}
