"""Threads, forks, signals, the floating-point mode and Numba's cache."""

import ctypes
import multiprocessing
import os
import platform
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numba
import numpy as np
import pytest

import qarray as qa
from qarray.backends.cpu.jit import threads
from qarray.backends.cpu.jit.compiler import through_cache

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


@pytest.mark.thorough
def test_a_second_process_reuses_the_cache_and_adds_nothing(tmp_path):
    listings = []
    for _ in range(2):
        assert run_python(ROUND_TRIP, NUMBA_CACHE_DIR=str(tmp_path)) == "[ 1. -8.]"
        listings.append({path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")})
    assert listings[0]
    assert listings[0] == listings[1]


@pytest.mark.parametrize(("suffix", "kept"), [("nbi", 0), ("nbi", 0.5), ("nbc", 0.5)])
def test_a_cut_cache_file_is_compiled_again_and_mended(tmp_path, suffix, kept):
    compile_ = partial(through_cache, partial(numba.njit, "int64(int64)"))
    with mock.patch.object(numba.config, "CACHE_DIR", str(tmp_path)):
        compile_(_doubled)
        (file,) = tmp_path.rglob(f"*.{suffix}")
        os.truncate(file, int(file.stat().st_size * kept))
        assert compile_(_doubled)(21) == 42
        assert compile_(_doubled).stats.cache_hits


def _doubled(number):
    return 2 * number


@pytest.mark.thorough
def test_kernels_survive_a_cut_cache(tmp_path):
    source = "import qarray as qa; print(qa.from_codes([1, 2], 1.0, 'q4_0').dequantize())"
    run_python(source, NUMBA_CACHE_DIR=str(tmp_path))
    (index,) = tmp_path.rglob("*.nbi")
    os.truncate(index, 0)
    assert run_python(source, NUMBA_CACHE_DIR=str(tmp_path)) == "[1. 2.]"


@pytest.mark.thorough
def test_it_works_with_nowhere_to_cache():
    # This locator applies only to notebook cells, so Numba finds no folder.
    assert run_python(ROUND_TRIP, NUMBA_CACHE_LOCATOR_CLASSES="IPythonCacheLocator") == "[ 1. -8.]"


@pytest.mark.thorough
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


@pytest.mark.thorough
def test_the_interpreter_exits_cleanly_while_a_daemon_thread_multiplies():
    source = """
        import threading, time, numpy as np, qarray as qa

        x = np.ones((1024, 2048), np.float32)
        q = qa.quantize(x, "q4_0")
        x[:64] @ q.T

        def serve():
            while True:
                x[:64] @ q.T

        for _ in range(3):
            threading.Thread(target=serve, daemon=True).start()
        time.sleep(0.05)
        """
    for _ in range(3):
        run_python(source)


@pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
@pytest.mark.thorough
def test_no_interrupt_leaves_the_workers_taken():
    source = """
        import signal, numpy as np, qarray as qa
        from qarray.backends.cpu.jit import threads

        x, w = np.ones((1, 1024), np.float32), qa.quantize(np.ones((512, 1024), np.float32), "q4_0")
        want = x @ w.T
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in np.random.default_rng(0).uniform(1e-4, 3e-4, 4000):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    x @ w.T
            except KeyboardInterrupt:
                assert not threads._pool._state[threads._OWNED]
        print(threads._pool._state[threads._KERNEL] != 0, (x @ w.T == want).all())
        """
    assert run_python(source, NUMBA_NUM_THREADS="2") == "True True"


def test_a_long_launch_returns_to_python_between_slices_that_change_no_bits(monkeypatch):
    want, slices, run = workload(), [], threads.Launch._run

    def counted(self, block, first, last, count):
        slices.append(first)
        return run(self, block, first, last, count)

    monkeypatch.setattr(threads.Launch, "_run", counted)
    monkeypatch.setattr(threads, "FIRST_SLICE_WORK", 1000)
    monkeypatch.setattr(threads, "SLICE_SECONDS", 1e-6)
    assert_same_bits(workload(), want)
    assert np.count_nonzero(slices) > 20


@pytest.mark.skipif(sys.platform != "linux", reason="sets an affinity mask")
@pytest.mark.thorough
def test_no_worker_is_woken_without_a_processor_to_run_on():
    source = """
        import os, threading, time
        from tests.backends.cpu.test_runtime import workload

        def others_time():
            ids = [t.ident for t in threading.enumerate() if t.name == "qarray"]
            return len(ids), sum(time.clock_gettime(time.pthread_getcpuclockid(t)) for t in ids)

        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        workload()
        time.sleep(0.2)
        before = others_time()
        workload()
        print(before[0], others_time() == before)
        """
    assert run_python(source, NUMBA_NUM_THREADS="64") == "63 True"


@contextmanager
def flushing_to_zero():
    """As torch.set_flush_denormal(True) does, or loading a library built with -ffast-math."""
    libc, mode = ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
    libc.fegetenv(mode)
    usual = bytes(mode)
    mode[7] |= 0x8040  # MXCSR's FTZ and DAZ
    libc.fesetenv(mode)
    try:
        yield
        assert not np.float32(1e-30) * np.float32(1e-10), "the caller's mode was not restored"
    finally:
        libc.fesetenv(usual)


def subnormal_workload(x):
    q, mx = qa.quantize(x, "int8_b32"), qa.quantize(x, "mxfp4")
    rebuilt = qa.from_codes(q.codes(), q.scales, "int8_b32")
    big = np.full((1, x.shape[1]), 2.0**100, np.float32)
    decoded = rebuilt.dequantize(), mx.dequantize(dtype="float64"), mx.scales, mx[3, 5]
    return [np.asarray(result).tobytes() for result in (q.words, *decoded, big @ q.T)]


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="sets MXCSR through glibc"
)
def test_results_do_not_depend_on_a_flush_to_zero_even_where_workers_are_born():
    source = """
        from tests.backends.cpu.test_runtime import flushing_to_zero, subnormal_workload, varied
        from tests.support.targets import REFERENCE, np, qa

        x = varied(700, 1024).astype(np.float64) * 2.0**-130
        with flushing_to_zero():
            qa.preshuffle(qa.from_codes(np.ones(x.shape, np.int8), 1.0, "int8_b32"))
            first = subnormal_workload(x)
        later = [subnormal_workload(x) for _ in range(10)]
        with REFERENCE.serving():
            assert first[:-1] == subnormal_workload(x)[:-1]
        print(all(first == each for each in later), any(first[1]))
        """
    assert run_python(source, NUMBA_NUM_THREADS="2") == "True True"
