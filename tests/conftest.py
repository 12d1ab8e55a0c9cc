"""The back ends that the conformance suite runs on, and how much is run.

Most of a first run's time goes to compiling kernels, so by default the CPU gets one preset of each
family and few of Hypothesis' schemes. `QARRAY_TEST_THOROUGH=1`, as in CI, runs everything, and
fails if a test is skipped for want of a package.
"""

import os
import re

import pytest
from hypothesis import HealthCheck, settings

from .backends.cpu.targets import CPU_TARGETS
from .backends.cuda.targets import CUDA_TARGETS
from .support.helpers import THOROUGH
from .support.targets import REFERENCE

# Seeded, so that a failure repeats. A first call may compile, so there is no deadline.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("QARRAY_TEST_EXAMPLES", 30 if THOROUGH else 8)),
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


ONE_OF_EACH_FAMILY = {"q4_0", "nvfp4", "fp8_block", "mxfp6_e2m3", "int8_row"}


def _is_thorough(item):
    given = getattr(getattr(item, "callspec", None), "params", {})
    preset = given.get("preset", "q4_0") if "cpu-" in str(given.get("target")) else "q4_0"
    return preset not in ONE_OF_EACH_FAMILY or item.get_closest_marker("thorough")


def pytest_collection_modifyitems(config, items):
    if not THOROUGH:
        config.hook.pytest_deselected(items=list(filter(_is_thorough, items)))
        items[:] = [item for item in items if not _is_thorough(item)]


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = reporter.stats.get("skipped", []) if reporter and THOROUGH else []
    for reason in {report.longrepr[-1] for report in skipped}:
        if re.search("not import|unable to import|not installed", reason):
            reporter.write_line(f"\nA thorough run needs the dev extra and g++. {reason}", red=True)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
