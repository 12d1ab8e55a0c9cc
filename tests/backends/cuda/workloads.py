"""Small, ragged runs of every kernel, for a sanitizer to watch.

python -m tests.backends.cuda.workloads {plain,address,thread,hardware} [FAULT]
"""

import sys
from dataclasses import replace

import numpy as np

import qarray as qa
from qarray import backends

from ...support.helpers import BFLOAT16, assert_same_array, normal, sqnr, varied
from ...support.targets import REFERENCE, assert_obeys_law
from .targets import choosing, emulated, on_hardware


def one_pass(cuda):
    for scheme in "nf4", "fp8_block", qa.Scheme("int3", block=16):
        cuda.check_codec(varied(3, 204), scheme)


def three_passes(cuda):
    cuda.check_codec(varied(9, 75), qa.Scheme("int7", block=(2, 5), two_level=True))
    spoiled = np.where(np.arange(300) == 299, np.nan, varied(3, 300))
    for block in 32, 48:  # in one pass and in three
        scheme = replace(qa.presets["q4_k"], block=block, global_block=(2, 96))
        cuda.check_codec(spoiled, scheme, check_finite=False)
    cuda.check_codec(varied(9, 72).astype(BFLOAT16), qa.Scheme("int7", block=None))


def search(cuda):
    x, importance = varied(3, 300), varied(300, seed=1) ** 2
    for scheme in "mxfp4", qa.Scheme("int4", block=(2, -1)):
        q = cuda.quantize(x, scheme, importance=importance)
        assert_same_array(q, REFERENCE.quantize(x, scheme, scales=q.scales))
    assert sqnr(x, cuda.roundtrip(x, "q4_k")) > sqnr(x, cuda.roundtrip(x, "q4_k", method="peak"))


def few_rows(cuda):
    cuda.check_matmul(normal(3, 2100), REFERENCE.quantize(varied(5, 2100), "nvfp4").T)
    cuda.check_matmul(normal(3, 96), REFERENCE.quantize(varied(5, 96), "q8_0").T)
    cuda.check_matmul(normal(1, 300), REFERENCE.quantize(varied(5, 300), "q4_k", method="peak").T)


def tensor_cores(cuda):
    x, w = normal(3, 1100).astype(BFLOAT16), REFERENCE.quantize(varied(9, 1100), "q4_0")
    cuda.check_matmul(x, w.T, dtype=np.float32, preshuffle=True)
    with cuda.serving():
        assert_same_array(cuda.get(qa.preshuffle(cuda.put(w)).unshuffle()), w)


def stacks(cuda):
    w = REFERENCE.quantize(varied(3, 11, 300), "q5_k", method="peak")
    cuda.check_matmul(normal(3, 3, 11), w)
    x, chosen = normal(10, 1, 300), np.array([2, 0, -1, 2, 1, -3, 2, 3, -4, 2**40])
    got = choosing(cuda, x, w.mT, chosen)
    assert_obeys_law(got[:7], x[:7], w[chosen[:7]].mT)
    assert np.isnan(got[7:]).all()


# name: the sanitizer, the workload, the file, its text, the fault, and what is then printed
FAULTS = {
    "ring barrier": (
        "thread", tensor_cores, "tensor_matmul.cu",
        "__syncthreads();  // this turn's", "//", "data race",
    ),
    "staging barrier": (
        "thread", one_pass, "runs.cuh", "__syncwarp();  // the copies", "//", "data race",
    ),
    "chunk barrier": (
        "thread", few_rows, "matvec.cu", "__syncthreads();  // and may", "//", "data race",
    ),
    "sum barrier": (
        "thread", search, "search_scales.cu", "__syncthreads();  // before", "//", "data race",
    ),
    "lax wait": (
        None, tensor_cores, "tensor_matmul.cu", "<STAGES - 2>", "<STAGES - 1>", "self-check",
    ),
    "bounds guard": (
        "address", three_passes, "choose_scales.cu",
        "cell < job.cells", "cell <= job.cells", "heap-buffer-overflow",
    ),
    "line guard": (
        "address", stacks, "stack_matmul.cu", "i >= lines", "i > lines", "heap-buffer-overflow",
    ),
    "copy guard": (
        "address", one_pass, "runs.cuh",
        "lesser(request.bytes - 16 * part, 16)", "16", "heap-buffer-overflow",
    ),
    "index": (
        None, one_pass, "addressing.cuh", "cell * axis.stride.scales", "cell", "differ, first at",
    ),
    "divergence": (
        None, one_pass, "quantize_blocks.cu",
        "  float values[RUN];", "  float values[RUN];\n  if (run.count == 0) return;", "deadlock",
    ),
}  # fmt: skip


def main(mode, fault=None):
    workloads, edits = [one_pass, three_passes, search, few_rows, tensor_cores, stacks], None
    if fault:
        _, workload, file, old, new, _ = FAULTS[fault]
        workloads, edits = [workload], {file: (old, new)}
    if mode == "hardware":
        target = on_hardware()
        target.cupy.cuda.set_allocator(None)  # a pool would hide overruns from memcheck
    else:
        target = emulated(sanitizer=None if mode == "plain" else mode, edits=edits)
    with backends.host_replaced_by(REFERENCE.backend):  # keeps Numba out of this process
        for workload in workloads:
            workload(target)
    if target.backend:
        print(*sorted({kernel.name for kernel in target.backend.gpu.launched}))


if __name__ == "__main__":
    main(*sys.argv[1:])
