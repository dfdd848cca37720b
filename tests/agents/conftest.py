import pytest
from support.model_server import ModelServer


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server
        server.shutdown()


@pytest.fixture
def location(db):
    return db
