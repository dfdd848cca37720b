import socket
import threading
from contextlib import contextmanager

import httpx
import pytest
from support import served_flows

from towpath import Engine
from towpath.server import create_app
from towpath.server.running import in_background


@pytest.fixture
def served(db):
    """An engine with the served flows."""
    served_flows.go_on.clear()
    served_flows.mended.clear()
    with Engine(db, flows=served_flows.FLOWS) as engine:
        yield engine
        served_flows.go_on.set()


@pytest.fixture
def worker(served, background):
    stop = threading.Event()
    work = background(served.work, stop=stop, grace=0)
    yield
    served_flows.go_on.set()
    stop.set()
    work.result()


@pytest.fixture
def listen():
    """Serves an app on a loopback port, and gives a client that has the token."""

    @contextmanager
    def listening(app, prefix=""):
        with (
            socket.create_server(("127.0.0.1", 0), backlog=512) as listener,
            in_background(app, listener),
        ):
            address = f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}"
            headers = {"authorization": "Bearer secret"}
            with httpx.Client(
                base_url=address, headers=headers, timeout=60, verify=False, trust_env=False
            ) as client:
                yield client

    return listening


@pytest.fixture
def api(served, listen):
    with listen(create_app(served, token="secret")) as client:
        yield client
