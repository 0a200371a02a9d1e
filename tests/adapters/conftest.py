import pytest


@pytest.fixture(params=["template", pytest.param("fresh", marks=pytest.mark.slow)])
def start(request, monkeypatch):
    """Crossing twice on the portable start imports torch twice. tests/workers covers that start in every run."""
    monkeypatch.setenv("TORCHFERRY_START", request.param)
    return request.param
