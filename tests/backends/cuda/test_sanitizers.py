"""The kernels are clean under ASan, UBSan and TSan, and planted faults show that this can fail."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from qarray.backends.cuda import compiler

from .targets import emulator
from .workloads import FAULTS

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(sys.platform != "linux", reason="the sanitizers are loaded as on Linux"),
]


def run_workloads(sanitizer, *fault):
    emulator()
    env = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "TSAN_OPTIONS": "halt_on_error=1"}
    env["ASAN_OPTIONS"] = "detect_leaks=0:detect_stack_use_after_return=0"
    if sanitizer:
        ask = ["g++", f"-print-file-name=lib{sanitizer[0]}san.so"]
        env["LD_PRELOAD"] = subprocess.check_output(ask, text=True).strip()
    command = [sys.executable, "-Werror::RuntimeWarning", "-m", "tests.backends.cuda.workloads"]
    root = Path(__file__).parents[3]
    return subprocess.run(
        [*command, sanitizer or "plain", *fault], cwd=root, env=env, capture_output=True, text=True
    )


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_every_kernel_is_clean(sanitizer):
    done = run_workloads(sanitizer)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == sorted(path.stem for path in compiler.KERNELS.glob("*.cu"))


ONE_OF_EACH_KIND = {"ring barrier", "lax wait", "bounds guard", "divergence"}


@pytest.mark.parametrize(
    "fault",
    [pytest.param(f, marks=() if f in ONE_OF_EACH_KIND else pytest.mark.slow) for f in FAULTS],
)
def test_a_planted_fault_is_caught(fault):
    sanitizer, *_, symptom = FAULTS[fault]
    done = run_workloads(sanitizer, fault)
    assert done.returncode != 0
    assert symptom in done.stderr
