"""Finding the parts of NVIDIA's wheels that the tests use."""

from importlib import metadata

import pytest


def installed_file(distribution, ending):
    try:
        files = metadata.files(distribution)
    except metadata.PackageNotFoundError:
        pytest.skip(f"needs {distribution}, which the dev extra installs on Linux")
    return next(file.locate() for file in files if str(file).endswith(ending))
