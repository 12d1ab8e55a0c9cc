"""Two GPUs behind the real CuPy, whose arrays, pool, streams, launches and graphs all run.

CuPy's compiled modules find the CUDA runtime and driver through the capsules in `__pyx_capi__`.
Changing those before `import cupy` replaces CUDA and nothing else.
"""

import atexit
import ctypes
import itertools
import os
import re
import sys
import threading
from ctypes import c_float, c_int, c_ssize_t, c_uint, py_object
from functools import partial
from typing import NamedTuple

from qarray.backends.cuda import compiler, gpu
from qarray.backends.cuda.architectures import architecture_of
from qarray.backends.cuda.compiler import Kernel

from . import build
from .libraries import Cublas, generated_kernel, matmul

SHARED_BYTES = 48 << 10
RELAXED = 2  # the mode of capture that CuPy takes. torch takes 0, the global one
Word = c_ssize_t

_libc = ctypes.CDLL(None)
_libc.free.argtypes = [Word]
_set_pointer = ctypes.PYFUNCTYPE(c_int, py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)


class Launch(NamedTuple):
    kernel: Kernel
    stream: int
    device: int
    layers: int = 1


class Function:
    def __init__(self, image, name, device):
        self.image, self.name, self.device, self.shared_limit = image, name, device, SHARED_BYTES


def _allocate(size):
    address = ctypes.c_void_p()
    _libc.posix_memalign(ctypes.byref(address), Word(256), Word(size))
    return address.value


class Runtime:
    """Work runs as it is queued, unless its stream is capturing.

    `launches` lists our kernels and cuBLAS, `waits` counts the host's waits, `fills` the
    memsets, and `orderings` lists
    `(waiting stream, other stream)`. `forbidden` lists the calls that would have ended a capture in
    torch's mode. `edits` maps a file to `(old, new)`, to plant a fault in it.
    If `free`, launches do nothing and cost nothing.
    """

    def __init__(self, sanitizer=None, free=False):
        self.sanitizer, self.free, self.edits = sanitizer, free, {}
        self.compiles_for = os.environ.get("QARRAY_TEST_COMPILE_FOR")  # see .ci/gpu
        self.arch, self.processors = int(self.compiles_for or 90), 132 if free else 2
        self.launches, self.waits, self.fills, self.orderings = [], 0, 0, []
        self.forbidden, self._strict = [], set()
        self.hooks = ctypes.PyDLL(build.hooks())
        self._handles, self._objects, self._capturing = itertools.count(16), {}, {}
        self._kept, self._forwarded, self._libraries = [], 0, {}
        self._one_at_a_time = threading.Lock()

    def install(self):
        assert "cupy" not in sys.modules, "CuPy has already found the real runtime"
        os.environ["CUPY_ACCELERATORS"] = ""
        from cupy_backends.cuda.api import driver, runtime

        self._replace_devices_and_memory(runtime)
        self._replace_streams(runtime)
        self._replace_kernels(driver)
        import cupy

        cupy.cuda.cublas, cupy.cuda.device.get_cublas_handle = Cublas(self), int
        cupy.cuda.compiler._compile_module_with_cache = self._cupy_module
        gpu.machine_code = self._image
        if not self.free:
            cupy.ndarray.__matmul__ = _only_between_arrays(cupy.ndarray.__matmul__)
            pool = cupy.get_default_memory_pool()
            cupy.cuda.set_allocator(None if self.sanitizer else partial(_poisoned, pool))
        self.cupy = cupy
        return self

    def _point(self, module, name, function):
        self._kept.append(function)
        _set_pointer(module.__pyx_capi__[name], ctypes.cast(function, ctypes.c_void_p))

    def _answer(self, module, name, result, arguments, function):
        """Replace a function that cannot fail."""
        self._point(module, name, ctypes.PYFUNCTYPE(result, *arguments)(function))
        setattr(module, name, function)

    def _perform(self, module, name, arguments, function):
        """Replace a function that takes integers, returns nothing and may raise."""

        def handler(*words):
            function(*(kind(word).value for kind, word in zip(arguments, words, strict=False)))

        index, self._forwarded = self._forwarded, self._forwarded + 1
        self._kept.append(handler)
        handlers = (ctypes.c_void_p * 16).in_dll(self.hooks, "handlers")
        handlers[index] = id(handler)
        if name == "free":  # which is called while Python is taken apart, when only builtins work
            atexit.register(handlers.__setitem__, index, id(max))
        self._point(module, name, (ctypes.c_void_p * 16).in_dll(self.hooks, "forwarders")[index])
        setattr(module, name, function)

    def _new(self, value=None):
        self._objects[handle := next(self._handles)] = value
        return handle

    def _replace_devices_and_memory(self, runtime):
        answer, perform = partial(self._answer, runtime), partial(self._perform, runtime)
        self._point(runtime, "getDevice", self.hooks.get_device)
        self._point(runtime, "setDevice", self.hooks.set_device)
        runtime.getDevice = int if self.free else self.hooks.get_device  # ctypes is not free
        runtime.setDevice = self.hooks.set_device
        for name in "_ensure_context", "freeHost":
            self._point(runtime, name, self.hooks.do_nothing)
        answer("getDeviceCount", c_int, [], lambda: 2)
        answer("driverGetVersion", c_int, [], lambda: 13000)
        answer("runtimeGetVersion", c_int, [], lambda: 13000)
        answer("deviceGetAttribute", c_int, [c_int, c_int], self._attribute)
        answer("getDeviceProperties", py_object, [c_int], self._properties)
        answer("memGetInfo", py_object, [], lambda: (1 << 30, 1 << 30))
        answer("pointerGetMemoryType", c_int, [Word], lambda _: 2)
        answer("malloc", Word, [Word], self._unsafe("malloc", _allocate))
        answer("hostAlloc", Word, [Word], self._unsafe("hostAlloc", _allocate))
        perform("free", [Word], self._unsafe("free", _libc.free))
        perform("memcpy", [Word] * 3, partial(self._copy, kind=0, stream=0))
        perform("memcpyAsync", [Word, Word, Word, c_int, Word], self._copy)
        perform("memsetAsync", [Word, c_int, Word, Word], self._fill)

    def _properties(self, device):
        major, minor, processors = (self._attribute(which, device) for which in (75, 76, 16))
        return {
            "name": b"Emulator",
            "major": major,
            "minor": minor,
            "multiProcessorCount": processors,
        }

    def _attribute(self, attribute, device):
        return {75: self.arch // 10, 76: self.arch % 10, 16: self.processors}.get(attribute, 0)

    def _copy(self, target, source, size, kind, stream):
        self._queue(stream, partial(ctypes.memmove, target, source, size))

    def _fill(self, target, value, size, stream):
        self.fills += 1
        if not self.free:
            self._queue(stream, partial(ctypes.memset, target, value, size))

    def _replace_streams(self, runtime):
        answer, perform = partial(self._answer, runtime), partial(self._perform, runtime)
        objects, capturing = self._objects, self._capturing
        for name in "streamDestroy", "eventDestroy", "graphDestroy", "graphExecDestroy":
            self._point(runtime, name, self.hooks.do_nothing)
        for name in "eventCreateWithFlags", "streamCreateWithPriority":
            answer(name, Word, [], self._new)
        perform("streamSynchronize", [Word], self._wait)
        perform("deviceSynchronize", [], lambda: self._wait(*capturing))
        perform("eventSynchronize", [Word], lambda event: self._wait(objects[event]))
        perform("eventRecord", [Word, Word], objects.__setitem__)
        perform("streamWaitEvent", [Word, Word], self._order)
        answer("eventQuery", py_object, [Word], self._unsafe("eventQuery", lambda _: 0))
        answer("eventElapsedTime", c_float, [Word, Word], lambda *_: 1.0)
        answer("streamIsCapturing", c_int, [Word], capturing.__contains__)
        perform("streamBeginCapture", [Word, c_int], self._begin_capture)
        answer("streamEndCapture", Word, [Word], self._end_capture)
        answer("graphInstantiate", Word, [Word], int)
        perform("graphLaunch", [Word], lambda graph: [work() for work in objects[graph]])

    def _begin_capture(self, stream, mode=RELAXED):
        self._capturing[stream] = []
        if mode != RELAXED:
            self._strict.add(stream)

    def _end_capture(self, stream):
        self._strict.discard(stream)
        return self._new(self._capturing.pop(stream))

    def _unsafe(self, name, function):
        def noted(*arguments):
            self.forbidden += [name] * bool(self._strict)
            return function(*arguments)

        return noted

    def _wait(self, stream=None):
        if stream in self._capturing:
            raise RuntimeError("cudaErrorStreamCaptureUnsupported: a capturing stream cannot wait")
        self.waits += 1

    def _order(self, stream, event):
        if (stream in self._capturing) != (self._objects[event] in self._capturing):
            raise RuntimeError("cudaErrorStreamCaptureIsolation: a wait crosses a capture's edge")
        self.orderings.append((stream, self._objects[event]))

    def _queue(self, stream, work):
        self._capturing[stream].append(work) if stream in self._capturing else work()

    def call_library(self, name, dtype):
        """Whether to do the work of a call, which CuPy refuses during a capture."""
        stream = self.cupy.cuda.get_current_stream().ptr
        if stream in self._capturing:
            raise NotImplementedError(f"CuPy cannot call {name} during stream capture")
        kernel = Kernel(name, compiler.Traits(dtype=dtype))
        self.launches.append(Launch(kernel, stream, self.hooks.get_device()))
        return not self.free

    def _replace_kernels(self, driver):
        answer, perform = partial(self._answer, driver), partial(self._perform, driver)
        answer("moduleLoadData", Word, [py_object], self._unsafe("moduleLoadData", int))
        answer("moduleGetFunction", Word, [Word, py_object], self._function)
        self._point(driver, "moduleUnload", self.hooks.do_nothing)
        perform("funcSetAttribute", [Word, c_int, c_int], self._allow_shared)
        if self.free:
            self._point(driver, "launchKernel", self.hooks.count_launch)
        else:
            perform("launchKernel", [Word, *[c_uint] * 7, Word, Word], self._launch)

    def _image(self, kernel, arch):
        if self.compiles_for:
            compiler.machine_code(kernel, arch)
        return b"%d" % self._new(kernel)

    def _cupy_module(self, source, *args, **options):
        module = self.cupy.cuda.Module()
        module.load(b"%d" % self._new(source))
        return module

    def _function(self, module, name):
        return self._new(Function(self._objects[module], name, self.hooks.get_device()))

    def _allow_shared(self, function, attribute, size):
        assert attribute == 8 and size <= architecture_of(self.arch).block_shared_bytes
        self._objects[function].shared_limit = size

    def _launch(self, handle, blocks, layers, depth, threads, *rest):
        function, (*flat, shared, stream, parameters) = self._objects[handle], rest
        assert function.device == self.hooks.get_device(), "a function belongs to one device"
        if isinstance(kernel := function.image, str):
            self._queue(stream, generated_kernel(kernel, function.name, parameters))
            return
        library, size = self._library(kernel)
        assert shared <= function.shared_limit and (depth, *flat) == (1, 1, 1)
        assert threads % 32 == 0 and 0 < threads <= library.thread_limit()
        job = ctypes.string_at(ctypes.c_size_t.from_address(parameters).value, size)
        self.launches.append(Launch(kernel, stream, function.device, layers))
        self._queue(
            stream, partial(self._run, kernel, library, job, blocks, layers, threads, shared)
        )

    def _library(self, kernel):
        key = kernel.name, kernel.tile, *self.edits.items()
        if key not in self._libraries:
            sources = dict(compiler.sources())
            for name, (old, new) in self.edits.items():
                assert sources[name].count(old) == 1, f"{name} should hold {old!r} once"
                sources[name] = sources[name].replace(old, new)
            name = re.search(r"\(ARGUMENT (\w+) job\)", sources[f"{kernel.name}.cu"])[1]
            struct = next(
                struct
                for struct in ctypes.Structure.__subclasses__()
                if struct.__name__ == name and ".cuda." in struct.__module__
            )
            assert ctypes.sizeof(struct) <= 4096
            path = build.kernel_library(sources, kernel.name, kernel.tile, struct, self.sanitizer)
            self._libraries[key] = ctypes.CDLL(path), ctypes.sizeof(struct)
        return self._libraries[key]

    def _run(self, kernel, library, job, *grid):
        machine = build.loaded_machine(self.sanitizer)
        with self._one_at_a_time:
            for name, value in kernel.traits._asdict().items():
                c_int.in_dll(machine, name.upper()).value = value
            c_int.in_dll(machine, "emulated_arch").value = self.arch
            error = machine.run_grid(ctypes.cast(library.entry, ctypes.c_void_p), job, *grid)
        if error:
            raise RuntimeError(f"{kernel.name}: {error.decode()}")


def _only_between_arrays(original):
    return lambda a, b: matmul(a, b) if type(b) is type(a) else original(a, b)


def _poisoned(pool, size):
    """The pool would hand a result the memory of the last right answer, and hide a missed write."""
    memory = pool.malloc(size)
    ctypes.memset(memory.ptr, 0xFF, size)
    return memory
