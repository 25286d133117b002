import pytest

from tensorwire.channels import Channel, TcpChannel


@pytest.fixture
def on_loopback(monkeypatch):
    monkeypatch.setenv("TENSORWIRE_ADDRESS", "127.0.0.1")
    monkeypatch.delenv("TENSORWIRE_PORT_RANGE", raising=False)


@pytest.fixture(params=[Channel, TcpChannel], ids=["shm", "tcp"])
def kind(request, on_loopback):
    """Each class of standalone channel."""
    return request.param
