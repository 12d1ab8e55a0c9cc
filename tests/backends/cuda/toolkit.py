"""Finding the parts of NVIDIA's wheels that the tests use."""

from importlib import metadata

import pytest


def installed_file(distribution, ending):
    try:
        files = metadata.files(distribution)
    except metadata.PackageNotFoundError:
        pytest.skip(f"needs {distribution}, which is not installed; the dev extra has it on Linux")
    return next(file.locate() for file in files if str(file).endswith(ending))
