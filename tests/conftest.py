"""The back ends that the conformance suite runs on, and Hypothesis' settings."""

import os

import pytest
from hypothesis import HealthCheck, settings

from .backends.cpu.targets import CPU_TARGETS
from .backends.cuda.targets import CUDA_TARGETS
from .support.targets import REFERENCE

# Seeded, so that a failure repeats. A first call may compile, so there is no deadline.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("QARRAY_TEST_EXAMPLES", 30)),
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

TARGETS = {
    "reference": lambda: REFERENCE,
    **CPU_TARGETS,
    **CUDA_TARGETS,
}


@pytest.fixture(scope="session", params=list(TARGETS))
def target(request):
    return TARGETS[request.param]()
