import pytest

from tensorwire.channels import Channel, TcpChannel
from tests.channels.kinds import AllRemote


@pytest.fixture
def on_loopback(monkeypatch):
    monkeypatch.setenv("TENSORWIRE_ADDRESS", "127.0.0.1")
    monkeypatch.delenv("TENSORWIRE_PORT_RANGE", raising=False)


@pytest.fixture(
    params=[Channel, AllRemote, pytest.param(TcpChannel, marks=pytest.mark.long)],
    ids=["shm", "tcp", "mixed"],
)
def kind(request, on_loopback):
    """Shared memory, TCP, and a TcpChannel on one host, where the order of joining decides."""
    return request.param
