import pytest

from tests.schedules.fleet import Fleet


@pytest.fixture
def fleet(make_app, setup, monkeypatch):
    return Fleet(make_app, setup, monkeypatch)
