import pytest

from .members import GLOO, ONE_HOST, TWO_HOSTS, use_plain_hosts


@pytest.fixture(params=[ONE_HOST, TWO_HOSTS, GLOO], ids=lambda it: it.name)
def kind(request, monkeypatch):
    """Each way to carry a host group. `on_kinds` chooses among them."""
    if request.param is GLOO:
        pytest.importorskip("torch")
    use_plain_hosts(monkeypatch)
    return request.param
