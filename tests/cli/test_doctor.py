"""`qarray doctor` reports what is there, and fails when a back end is wrong."""

import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import qarray as qa
from qarray import _doctor, backends
from qarray.backends.reference import ReferenceBackend

from ..backends.cuda.targets import cuda, kernels_run


class Described(ReferenceBackend):
    isa = SimpleNamespace(name="abacus")

    def thread_count(self):
        return 3


@pytest.fixture(autouse=True)
def no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)


def test_a_healthy_machine_without_a_gpu(capsys):
    assert _doctor.run() == 0
    report, cpu = capsys.readouterr().out, backends.host()
    for text in np.__version__, f"{cpu.isa.name}, {cpu.thread_count()} threads", "ok:", "[cuda13]":
        assert text in report


@pytest.mark.parametrize("operation", ["quantize", "dequantize", "matmul"])
def test_a_wrong_result_is_named(capsys, monkeypatch, operation):
    def spoiled(plan, *args):
        result = plan(*args)
        output = args[1].words if operation == "quantize" else args[-1]
        output[-1, -1] += 1
        return result

    honest = getattr(ReferenceBackend(), f"plan_{operation}")
    monkeypatch.setattr(Described, f"plan_{operation}", lambda _, p: partial(spoiled, honest(p)))
    with backends.host_replaced_by(Described()):
        assert _doctor.run() == 1
    assert f"FAILED: q4_0 {operation}" in capsys.readouterr().out


def test_a_crash_is_reported(capsys, monkeypatch):
    monkeypatch.setattr(Described, "plan_matmul", None)
    with backends.host_replaced_by(Described()):
        assert _doctor.run() == 1
    assert "FAILED: TypeError" in capsys.readouterr().out


def test_the_cuda_kernels_pass_the_check(capsys, monkeypatch):
    monkeypatch.undo()  # so that CuPy is there
    assert cuda() and _doctor._check(backend := backends.for_device("cuda")), (
        capsys.readouterr().out
    )
    assert {"matvec", "tensor_matmul", "cublas"} <= set(
        kernels_run(lambda _: _doctor._check(backend))
    )


@pytest.mark.parametrize("encoding", ["cp1252", "ascii", "utf-8"])
def test_any_name_prints_to_any_console(tmp_path, encoding):
    qa.save(path := tmp_path / "m.safetensors", {"\u6a21\u578b.weight": np.ones((2, 32))})
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    for command in "inspect", "doctor":
        arguments = [sys.executable, "-m", "qarray", command, *[path] * (command == "inspect")]
        done = subprocess.run(arguments, env=environment, capture_output=True, check=True)
        if command == "inspect":
            assert "\u6a21\u578b.weight".encode(encoding, "backslashreplace") in done.stdout
