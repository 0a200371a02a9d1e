import pytest

from tests.support import STARTS


@pytest.fixture(params=["default", "template", pytest.param("fresh", marks=pytest.mark.slow)])
def start(request, monkeypatch):
    """A new interpreter for each of these many cases takes too long for a plain run."""
    for name, value in STARTS[request.param].items():
        monkeypatch.setenv(name, value)
    return request.param
