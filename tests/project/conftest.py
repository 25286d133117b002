import pytest


@pytest.fixture
def hub_session():
    """The hub's client keeps its connection open, which the leak check would take for ours."""
    yield
    pytest.importorskip("huggingface_hub").close_session()
