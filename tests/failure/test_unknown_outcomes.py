"""Which exceptions leave an effect's outcome unknown, and what may then settle it."""

import socket
import sqlite3
import ssl
import threading
import urllib.request
from contextlib import contextmanager, nullcontext
from functools import partial

import httpx
import psycopg
import pymysql
import pytest
import requests
import sqlalchemy
from support.tasks import at_once

from towpath import DAG, NOT_DONE, Engine, Fatal, InvalidFlowError, Task, effect


def outcome_of(call, **options):
    flow = DAG([Task("a", lambda: declared())])
    declared = effect(lambda: call(), name="call", **options)
    return Engine(":memory:").run(flow).effects[0].status


def raises(*chain):
    """Each error is raised while the one before it is being handled."""
    try:
        if len(chain) > 1:
            raises(*chain[:-1])
    finally:
        raise chain[-1]


@contextmanager
def server_that(acts):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

        def hang_up():
            with server.accept()[0] as client:
                client.recv(65536)

        if acts == "refuses":
            server.close()
        else:
            threading.Thread(target=hang_up, daemon=True).start()
        yield port


def post_with_urllib(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, b"x")


def post_with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.post(url)


@pytest.mark.parametrize(
    "post", [partial(httpx.post, trust_env=False), post_with_requests, post_with_urllib]
)
@pytest.mark.parametrize(("acts", "status"), [("refuses", "failed"), ("hangs up", "unknown")])
def test_http_clients(post, acts, status):
    with server_that(acts) as port:
        assert outcome_of(lambda: post(f"http://127.0.0.1:{port}/")) == status


def with_psycopg(url, statement):
    with psycopg.connect(url) as db:
        db.execute(statement)


def with_sqlalchemy(url, statement):
    address = url.replace("postgresql:", "postgresql+psycopg:")
    with sqlalchemy.create_engine(address, poolclass=sqlalchemy.NullPool).begin() as db:
        db.execute(sqlalchemy.text(statement))


@pytest.mark.parametrize("execute", [with_psycopg, with_sqlalchemy])
@pytest.mark.parametrize(
    ("statement", "status"),
    [
        ("SELECT pg_terminate_backend(pg_backend_pid())", "unknown"),
        ("SELECT 1 / 0, 'connection lost'", "failed"),
        ("SET statement_timeout = 1; SELECT pg_sleep(9)", "failed"),
    ],
)
def test_postgresql(postgres, execute, statement, status):
    assert outcome_of(lambda: execute(postgres.url, statement)) == status


@pytest.mark.parametrize(
    "connect",
    [
        lambda port: with_psycopg(f"postgresql://127.0.0.1:{port}/x", ""),
        lambda port: with_sqlalchemy(f"postgresql://127.0.0.1:{port}/x", ""),
        lambda port: pymysql.connect(host="127.0.0.1", port=port),
    ],
)
def test_a_database_that_refuses_the_connection_has_done_nothing(connect):
    with server_that("refuses") as port:
        assert outcome_of(lambda: connect(port)) == "failed"


def test_an_embedded_database_has_no_connection_to_lose():
    assert outcome_of(lambda: sqlite3.connect(":memory:").execute("SELECT x")) == "failed"
    assert outcome_of(lambda: with_sqlalchemy("sqlite://", "SELECT x")) == "failed"


class Busy(Exception):
    pass


@pytest.mark.parametrize(
    ("chain", "status"),
    [
        ([psycopg.OperationalError("SSL SYSCALL error: EOF detected")], "unknown"),
        ([psycopg.errors.DeadlockDetected()], "failed"),
        ([pymysql.OperationalError(2013, "Lost connection to MySQL server")], "unknown"),
        ([pymysql.OperationalError(1213, "Deadlock found")], "failed"),
        ([ssl.SSLError("bad record mac")], "unknown"),
        ([ssl.SSLCertVerificationError()], "failed"),
        ([ssl.SSLError("wrong version number"), httpx.ConnectError("")], "failed"),
        ([requests.exceptions.RetryError("too many 504 error responses")], "unknown"),
        ([requests.exceptions.RetryError("too many 429 error responses")], "failed"),
        ([sqlalchemy.exc.TimeoutError("QueuePool limit of size 1 reached")], "failed"),
        ([ConnectionResetError(), ConnectionRefusedError()], "unknown"),
        ([ConnectionRefusedError(), ConnectionResetError()], "unknown"),
        ([TimeoutError(), ConnectionRefusedError()], "unknown"),
        ([ConnectionRefusedError(), TimeoutError()], "unknown"),
        ([TimeoutError(), httpx.ConnectTimeout("")], "failed"),
        ([ExceptionGroup("", [KeyError(), ConnectionResetError()]), Busy()], "unknown"),
        ([ConnectionResetError(), ExceptionGroup("", [KeyError()])], "unknown"),
        ([ExceptionGroup("", [KeyError(), ConnectionRefusedError()])], "failed"),
    ],
)
def test_a_request_that_was_cut_off_counts_wherever_it_stands_in_the_chain(chain, status):
    assert outcome_of(lambda: raises(*chain)) == status


@pytest.mark.parametrize(
    ("unknown_on", "chain", "status"),
    [
        (Busy, [Busy()], "unknown"),
        ([KeyError, Busy], [Busy(), ValueError()], "unknown"),
        ((Busy,), [ExceptionGroup("", [Busy()])], "unknown"),
        (Busy, [ValueError()], "failed"),
        (Busy, [ConnectionResetError()], "unknown"),
        (lambda it: it.args == (503,), [Busy(503)], "unknown"),
        (lambda it: it.args == (503,), [ExceptionGroup("", [Busy(503)])], "unknown"),
        (lambda it: it.args == (503,), [Busy(400)], "failed"),
    ],
)
def test_unknown_on_adds_to_them(unknown_on, chain, status):
    assert outcome_of(lambda: raises(*chain), unknown_on=unknown_on) == status


def test_an_unknown_on_that_raises_leaves_the_outcome_unknown():
    assert outcome_of(lambda: raises(Busy()), unknown_on=lambda it: it.status == 1) == "unknown"


@pytest.mark.parametrize("given", ["Busy", int, [Busy, 503], Busy()])
def test_an_unknown_on_of_another_kind_is_refused(given):
    with pytest.raises(InvalidFlowError, match="exception class, a list of them or a function"):
        effect(print, unknown_on=given)


class Ledger:
    def __call__(self, key):
        return None

    async def find(self, key):
        return NOT_DONE if key is None else False


@pytest.mark.parametrize(
    "reconcile",
    [{}.get, partial(dict.get, {}), Ledger(), Ledger().find, [].count, lambda key: []],
)
def test_a_reconcile_that_finds_nothing_is_not_taken_for_a_result(reconcile):
    charge = effect(lambda: raises(TimeoutError()), name="charge", reconcile=reconcile)
    run = Engine(":memory:").run(DAG([Task("a", lambda: charge())], on_failure=at_once(1)))
    assert (run.status, run.effects[0].status) == ("needs_attention", "unknown")
    assert "towpath.NOT_DONE" in run.effects[0].error.message


def test_a_refusal_inside_a_group_settles_an_idempotent_effect(world):
    world.before("put", TimeoutError(), ExceptionGroup("", [Fatal()]))
    put = world.effect("put", idempotent=True)
    run = Engine(":memory:").run(DAG([Task("a", lambda: put())], on_failure=at_once(1)))
    assert (run.status, run.effects[0].status) == ("failed", "failed")


@pytest.mark.parametrize("stop", ["in the call", "as needs_attention", "while closing"])
@pytest.mark.parametrize(
    ("before", "after", "is_settled"),
    [
        ({}, {"reconciles": True}, True),
        ({"reconciles": True}, {}, False),
        ({"idempotent": True}, {}, False),
        ({}, {"idempotent": True}, False),
    ],
)
def test_the_deployed_code_decides_how_a_doubt_is_settled(
    engine, world, stop, before, after, is_settled
):
    def deployed(options):
        charge = world.effect("charge", **options)
        return DAG([Task("pay", lambda: charge())], name="order", on_failure=at_once(1))

    is_left_to_a_person = stop == "as needs_attention" and not before
    world.after("charge", TimeoutError() if is_left_to_a_person else KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt) if not is_left_to_a_person else nullcontext():
        engine.run(deployed(before), id="r")
    if stop == "while closing":
        engine.get("r").cancel()
    run = engine.run(deployed(after), id="r")
    if is_left_to_a_person:
        run.resume()
    ending = "cancelled" if stop == "while closing" else "succeeded"
    assert run.status == (ending if is_settled else "needs_attention")
    assert (world.log.count("charge"), run.effects[0].needs_attention) == (1, not is_settled)
