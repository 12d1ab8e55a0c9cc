"""The public names, the order of the layers, and what importing costs."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import qarray as qa

PACKAGE = Path(qa.__file__).parent

# As in docs/architecture.md. A module or package imports only from those before it.
LAYERS = """
    _common _text _scheme _parts backends _ops _array _preshuffled _display _loss _compare plot
    _files interop _doctor _cli __main__
""".split()  # noqa: SIM905


def layer_of(parts):
    for length in 2, 1:
        if (name := ".".join(parts[:length])) in LAYERS:
            return LAYERS.index(name)
    pytest.fail(f"{'.'.join(parts)} is in no layer")


def imported_at_module_level(path):
    package = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.parse(path.read_text("utf-8")).body:
        if isinstance(node, ast.ImportFrom) and node.level:
            base = package[: len(package) - node.level + 1]
            if node.module:
                yield (*base, *node.module.split("."))
            else:
                yield from ((*base, alias.name) for alias in node.names)


def test_each_module_imports_only_from_the_layers_above_it():
    for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}):
        own = layer_of(path.relative_to(PACKAGE).with_suffix("").parts)
        for target in set(imported_at_module_level(path)) - {("__version__",)}:
            assert layer_of(target) <= own, f"{path.name} imports {'.'.join(target)}"


def test_the_public_names():
    assert sorted(qa.__all__) == [
        "PreshuffledMatrix", "QuantizedArray", "Scheme", "compare", "dequantize", "from_codes",
        "from_words", "load", "matmul", "presets", "preshuffle", "quantize", "save",
    ]  # fmt: skip
    public = {name for name in dir(qa) if not name.startswith("_")}
    assert public - {"backends", "interop"} == {*qa.__all__, "plot"}
    assert all(getattr(qa, name) is not None for name in public)


def test_importing_loads_no_heavy_package():
    heavy = "{'numba', 'llvmlite', 'cupy', 'torch', 'matplotlib', 'dask'}"
    source = f"import sys; from qarray import *; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", source], text=True).strip() == "[]"
