import pytest


@pytest.fixture
def app(make_app, setup):
    return make_app(**setup)
