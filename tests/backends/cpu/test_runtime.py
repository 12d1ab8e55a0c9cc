"""Threads, forks and Numba's cache."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qarray as qa

from ...support.helpers import assert_same_bits, normal, varied


def run_python(source, **environment):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", textwrap.dedent(source)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def workload(seed=0):
    """Large enough for the pool, through each family of kernels."""
    w, x = qa.quantize(varied(700, 1024, seed=seed), "nvfp4"), normal(21, 1024)
    products = [x[0] @ w.T, x @ w.T, x[0, :700] @ w, qa.quantize(x, "int8_b32") @ w.T]
    return np.concatenate([result.ravel() for result in [w.dequantize(), *products]])


def test_numbas_thread_count_is_honoured_and_does_not_change_the_bits():
    run_python(
        """
        import threading, numba
        from tests.backends.cpu.test_runtime import assert_same_bits, workload

        results = []
        for count in 1, 2, 5:
            numba.set_num_threads(count)
            results.append(workload())
            assert sum(thread.name == "qarray" for thread in threading.enumerate()) == count - 1
            assert_same_bits(results[-1], results[0])
        """,
        NUMBA_NUM_THREADS="5",
    )


def test_python_threads_may_call_at_once():
    want = [workload(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for seed, got in enumerate(pool.map(workload, list(range(4)) * 5)):
            assert_same_bits(got, want[seed % 4])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork here")
def test_a_forked_child_works_even_while_the_parent_is_busy():
    run_python(
        """
        import multiprocessing, threading, numba
        from tests.backends.cpu.test_runtime import assert_same_bits, workload

        numba.set_num_threads(2)
        want = workload()
        busy = threading.Thread(target=lambda: [workload() for _ in range(20)])
        busy.start()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            for got in pool.map_async(workload, [0] * 4).get(timeout=120):
                assert_same_bits(got, want)
        busy.join()
        """,
        NUMBA_NUM_THREADS="2",
    )


ROUND_TRIP = "import qarray as qa; print(qa.quantize([1.0, -8.0], 'q4_0').dequantize())"


def test_a_second_process_reuses_the_cache_and_adds_nothing(tmp_path):
    listings = []
    for _ in range(2):
        assert run_python(ROUND_TRIP, NUMBA_CACHE_DIR=str(tmp_path)) == "[ 1. -8.]"
        listings.append({path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")})
    assert listings[0]
    assert listings[0] == listings[1]


def test_it_works_with_nowhere_to_cache():
    # This locator applies only to notebook cells, so Numba finds no folder.
    assert run_python(ROUND_TRIP, NUMBA_CACHE_LOCATOR_CLASSES="IPythonCacheLocator") == "[ 1. -8.]"


def test_a_processor_without_extensions_gets_the_portable_path():
    source = """
        import numpy as np, qarray as qa
        from qarray import backends
        from tests.support.helpers import varied
        from tests.support.targets import Target

        target = Target(backends.host())
        w = target.check_codec(varied(9, 100).astype(np.float16), "q4_0")
        target.check_matmul(qa.quantize(varied(3, 100), "int8_b32"), w.T)
        print(backends.host().isa.name)
        """
    assert run_python(source, NUMBA_CPU_NAME="generic") == "portable"
