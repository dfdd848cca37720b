"""TLS and the API key, through a proxy on loopback that stands before the test's own Temporal."""

import asyncio
import ssl
import threading
from contextlib import suppress

import hpack
import pytest
import trustme
from support import fleet_app
from support.processes import TOWPATH, started, towpath

from towpath import Engine

_PREFACE, _FRAME_HEAD, _HEADERS = 24, 9, 1


@pytest.fixture
def proxy(temporal, tmp_path):
    """It asks for a client's certificate. Gives its address, and what each client has sent."""
    authority, sent = trustme.CA(), []
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    client = authority.issue_cert("worker")
    pems = {
        "ca": authority.cert_pem,
        "cert": client.cert_chain_pems[0],
        "key": client.private_key_pem,
    }
    for name, pem in pems.items():
        pem.write_to_path(tmp_path / name)

    async def pipe(reader, writer, copy):
        with suppress(OSError):
            while data := await reader.read(65536):
                copy += data
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        answers, onwards = await asyncio.open_connection("127.0.0.1", temporal.port)
        sent.append(bytearray())
        await asyncio.gather(pipe(reader, onwards, sent[-1]), pipe(answers, writer, bytearray()))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", 0, ssl=context))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", sent
    loop.call_soon_threadsafe(server.close)


def first_headers(data):
    data = data[_PREFACE:]
    while data[3] != _HEADERS:
        data = data[_FRAME_HEAD + int.from_bytes(data[:3]) :]
    return dict(hpack.Decoder().decode(bytes(data[_FRAME_HEAD:][: int.from_bytes(data[:3])])))


def test_a_worker_shows_its_certificate_and_key_and_checks_the_servers(proxy, postgres, tmp_path):
    (address, sent), url = proxy, postgres.new_url()
    worker = [
        "worker",
        fleet_app.__file__,
        "--db",
        url,
        "--temporal",
        address,
        "--task-queue",
        "tls",
    ]
    own = ["--tls-cert", "cert", "--tls-key", "key"]
    for lacking in (own, ["--tls-ca", "ca"]):
        assert "Cannot work with Temporal" in towpath(*worker, *lacking, cwd=tmp_path).stderr

    command = [*TOWPATH, *worker, *own, "--tls-ca", "ca"]
    with Engine(url) as engine, started(*command, cwd=tmp_path, TEMPORAL_API_KEY="k3y"):
        assert engine.submit(fleet_app.flow, {"n": 0}).wait(60).status == "succeeded"
    assert first_headers(sent[-1])["authorization"] == "Bearer k3y"
