import pytest

from qarray._ops import plans

from . import targets


@pytest.fixture(scope="session")
def cuda():
    return targets.cuda()


@pytest.fixture
def no_plans(monkeypatch):
    """For a test that changes what plans are made from, and so must not share any."""
    monkeypatch.setattr(plans, "_plans", {})
