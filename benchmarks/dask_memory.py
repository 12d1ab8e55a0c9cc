"""Quantize and multiply a matrix larger than the memory of the two Dask workers that hold it.

python benchmarks/dask_memory.py [--gib 4] [--worker-mib 1024] [--scheme nvfp4]
"""

import argparse
import resource
import sys
import time

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import qarray as qa
from qarray.interop.dask import quantize

COLUMNS, CHUNK_ROWS = 4096, 1024


def peak_mib():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gib", type=float, default=4, help="size of the float32 input")
    parser.add_argument("--worker-mib", type=int, default=1024, help="each worker's memory limit")
    parser.add_argument("--scheme", default="nvfp4")
    options = parser.parse_args()

    rows = int(options.gib * 2**30) // (4 * COLUMNS)
    x = np.random.default_rng(0).standard_normal((1, COLUMNS), np.float32)
    w = da.random.default_rng(1).random((rows, COLUMNS), np.float32, chunks=(CHUNK_ROWS, -1)) - 0.5
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=options.worker_mib * 2**20,
        host="127.0.0.1",
        dashboard_address=None,
    )
    with cluster, Client(cluster) as client:
        workers, start = set(client.nthreads()), time.perf_counter()
        lazy = quantize(w, options.scheme).persist()
        product = (x @ lazy.T).compute()
        seconds = time.perf_counter() - start
        peaks = client.run(peak_mib)
        assert set(peaks) == workers, "a worker ran out of memory and was restarted"
        last, dense = lazy.blocks[-1].compute(), w.blocks[-1].compute()

    want = qa.quantize(dense, options.scheme, global_scale=last.global_scale)
    np.testing.assert_allclose(product[:, -len(want) :], x @ want.dequantize().T, atol=1e-3)
    print(f"input      {w.nbytes / 2**20:.0f} MiB of float32")
    print(f"quantized  {last.bits_per_value * w.size / 2**23:.0f} MiB of {options.scheme}")
    print(f"limit      2 workers of {options.worker_mib} MiB")
    print(f"peak RSS   {' and '.join(f'{peak:.0f}' for peak in peaks.values())} MiB")
    print(f"time       {seconds:.1f} s, with making the input and compiling")


if __name__ == "__main__":
    main()
