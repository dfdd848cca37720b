"""Pages say what became of a run, and why it waits, as `Run`, the commands and the API do."""

import json
import operator
import re
import threading
from typing import Annotated, TypedDict

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect
from support import served_flows as flows
from support.browser import expect_status, press
from support.pages import element, follow, words
from support.processes import wait_until

from towpath import DAG, START, Engine, StateGraph, Task, effect, interrupt
from towpath.cli.main import main
from towpath.server import create_app


@pytest.fixture
def served(db, clock):
    flows.mended.clear()
    with Engine(db, flows=flows.FLOWS, clock=clock) as engine:
        yield engine


@pytest.fixture
def command(db):
    return lambda *arguments: CliRunner().invoke(main, [*arguments, "--db", str(db)]).stdout


def listed(reply):
    return re.findall(r'<tr id="run-([^"]*)"', reply.text)


def tiles(reply):
    found = re.findall(r"<span>([\w ]+)</span><b>(\d+)</b>", reply.text)
    return {name: int(count) for name, count in found if count != "0"}


def interrupted(engine, id):
    def stop():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        engine.run(DAG([Task("stop", stop)], name="stopping"), id=id)


class State(TypedDict):
    log: Annotated[list, operator.add]


def chain(*names, inner=None, **options):
    graph, last = StateGraph(State), START
    for name in names:
        node = inner if name == "inner" else lambda _, name=name: {"log": [name]}
        graph.add_node(name, node).add_edge(last, name)
        last = name
    return graph.compile(name="-".join(names), **options)


def test_the_overview_shows_what_was_undone_and_what_stands(api, served):
    book = effect(lambda: 1, name="book", compensate=lambda _: None)
    mail = effect(lambda: 1, name="mail")
    flow = DAG([Task("trip", lambda: (book(), mail(), interrupt("?")))])
    run = served.run(flow, id="a")
    assert not element(api.get("/runs/a").text, "undone")
    run.cancel().resume()
    shown = words(element(api.get("/runs/a").text, "undone"))
    assert re.search("What was undone .* mail not undone trip .* book undone trip", shown)


def test_a_queued_run_names_the_worker_that_it_lacks(api, served, db, background, command):
    def versioned(version):
        return DAG([Task("t", lambda: 1)], name="job", version=version)

    def reasons(id):
        details = [it["detail"] for it in api.get(f"/api/runs/{id}").json()["waits_for"]]
        for page in (f"/runs/{id}", f"/runs?search={id}"):
            assert all(it[:150] in words(api.get(page).text) for it in details)
        return " ".join(details)

    served.submit(versioned("2"), id="newer"), served.submit("flaky", id="other")
    asking = DAG([Task("ask", lambda: interrupt("?"))], name="changed")
    served.run(asking, id="refused").answer(1)
    assert reasons("newer") == "No worker is up."
    stop, changed = threading.Event(), DAG([Task("else", lambda: 1)], name="changed")
    with Engine(db, flows=[versioned("1"), changed]) as worker:
        working = background(worker.work, stop=stop)
        try:
            wait_until(lambda: "A worker has refused it" in command("show", "refused"))
            assert re.match("A worker has refused it: .*'ask'", reasons("refused"))
            assert reasons("other") == "No worker that is up has the flow flaky."
            assert reasons("newer").endswith("has job with version '2'. They have '1'.")
            assert reasons("newer") in command("show", "newer")
        finally:
            stop.set()
            working.result()


def test_a_run_waits_for_a_worker_with_room(api, served, gate, background):
    served.submit(DAG([Task("busy", gate)], name="busy"))
    stop = threading.Event()
    working = background(served.work, stop=stop, max_runs=1)
    gate.wait()
    served.submit("flaky", id="a")
    shown = words(element(api.get("/runs/a").text, "turn"))
    stop.set(), gate.open(), working.result()
    assert shown == "A worker is up, and will take it as soon as it has room."


def test_a_run_waits_for_an_earlier_one_of_its_schedule(api, served, command):
    schedule = served.schedule(flows.order, "0 2 * * *", input={"item": "rope"})
    first, _, third = (api.post("/api/schedules/order/trigger").json()["id"] for _ in range(3))
    served.work(until_idle=True)
    assert schedule.name == "order" and served.get(third).status == "queued"
    page = api.get(f"/runs/{third}")
    assert f"has one run at a time, and it is behind run {first}" in words(page.text)
    assert "Ship 1?" in follow(api, page, "See that run").text
    assert f"behind run {first}" in command("show", third)


def test_a_run_in_a_threads_queue_has_not_begun(api, served, clock):
    graph = chain("a", interrupt_before=["a"])
    first = served.run(graph, {"log": []}, thread="t", id="first")
    served.submit(graph, {"log": []}, thread="t", id="next", if_busy="enqueue")
    assert api.post("/api/runs/next/fork").status_code == 409
    for view in ("overview", "travel", "data", "logs", "events"):
        page = api.get(f"/runs/next?view={view}").text
        assert "It is in the queue of thread t, behind run first." in page
        assert not re.search("Started|So far|Fork|/points/|<td.*checkpoint", page), view
    clock.advance(90)
    first.resume(), served.work(until_idle=True)
    page = words(api.get("/runs/next").text)
    assert re.search("Fork .* In the queue 1m 30s Started .* So far 0 ms", page)


def test_interrupted_is_the_same_everywhere(api, served, gate, background, command):
    for id in "abc":
        interrupted(served, id), served.run("flaky")
    running = background(served.run, DAG([Task("busy", gate)]), id="live")
    gate.wait()
    assert tiles(api.get("/runs")) == {"Running": 1, "Interrupted": 3, "Failed": 3}
    assert listed(api.get("/runs?status=running&limit=1")) == ["live"]
    first = api.get("/runs?status=interrupted&limit=2")
    assert (listed(first), listed(follow(api, first, "Older"))) == (["c", "b"], ["a"])
    assert [it.id for it in served.runs(status="interrupted") if it.is_interrupted] == [*"cba"]
    assert not served.get("live").is_interrupted
    assert [it["id"] for it in json.loads(command("runs", "--status=interrupted", "--json"))] == [
        *"cba"
    ]
    for query, ids in (
        ("status=interrupted&cursor=c", ["b", "a"]),
        ("status=running", ["live", *"cba"]),
        ("status=running&interrupted=false", ["live"]),
    ):
        assert [it["id"] for it in api.get(f"/api/runs?{query}").json()["runs"]] == ids
    gate.open(), running.result()
    for address in ("/runs/a", "/runs/a?view=travel", "/flows"):
        page = api.get(address).text
        assert "interrupted" in page and "running" not in page, address


def test_runs_filter_by_days_and_the_tiles_follow(api, served, clock):
    for day in "123":
        served.run("flaky", id=f"failed-{day}"), served.run("counter", {"n": 1}, id=f"good-{day}")
        clock.advance("1d")
    reply = api.get("/runs?first_day=2026-01-02&last_day=2026-01-02&status=failed")
    assert (listed(reply), tiles(reply)) == (["failed-2"], {"Failed": 1, "Succeeded": 1})
    assert listed(follow(api, reply, "Succeeded")) == ["good-2"]
    west = "/runs?flow=flaky&last_day=2026-01-01&zone=America/New_York"
    assert listed(api.get(west)) == ["failed-2", "failed-1"]
    assert tiles(api.get("/runs?search=good&first_day=2026-01-02")) == {"Succeeded": 2}
    assert tiles(api.get("/runs?thread=failed-1")) == {"Failed": 1}
    assert api.get("/runs?first_day=0001-01-01&last_day=9999-12-31&zone=Asia/Tokyo").is_success
    assert api.get("/runs?last_day=2026-01-01&zone=Nowhere").status_code == 422


def test_a_flow_has_one_success_rate_and_links_to_its_failures(api, served, command):
    def rates():
        [stats] = json.loads(command("stats", "--json"))
        in_list = re.search(r"flaky [\d ]+ ([\d.]+)%", words(api.get("/flows").text))
        on_page = re.search(r"Success rate ([\d.]+)%", words(api.get("/flows/flaky").text))
        return {100 * stats["success_rate"], float(in_list[1]), float(on_page[1])}

    failed = served.run("flaky", id="failed")
    failed.fork(id="fork").resume()
    flows.mended.set()
    for _ in range(3):
        served.run("flaky")
    assert rates() == {75}
    assert listed(follow(api, api.get("/flows/flaky"), "Failed runs")) == ["fork", "failed"]
    failed.retry().resume()
    assert rates() == {100}


def test_schedules_show_times_and_requests_and_no_dead_links(served, db, listen, clock):
    served.schedule(flows.counter, "0 2 * * *", input={"n": 1})
    clock.advance("3h"), served.work(until_idle=True)
    with Engine(db, clock=clock) as bare, listen(create_app(bare, token="secret")) as api:
        assert follow(api, api.get("/schedules"), "counter@").is_success
        clock.advance(1), served.prune(older_than=0)
        api.post("/api/schedules/counter/trigger", json={"by": "ada"})
        page = api.get("/schedules").text
        assert re.findall(r"01-0(\d) 02:00:00 UTC", page) == [*"2234"]
        assert re.search("Requested .* by ada, and waits for a worker", words(page))
        assert [it["by"] for it in api.get("/api/schedules").json()[0]["requested"]] == ["ada"]
        links = re.findall(r'href="(/[^"]*)"', page)
        assert "/flows/counter" in links and all(api.get(it).is_success for it in links)


def test_attempts_are_numbered_on_after_a_retry(api, served, command):
    served.run("flaky", id="a").retry().resume()
    page = api.get("/runs/a").text
    for id in ("attempts", "streamed", "task-logs"):
        assert re.findall(r"#(\d)<", page.partition(f'id="{id}"')[2])[:4] == [*"1234"], id
    assert re.findall(r"Attempt (\d):", page) == [*"1234"]
    assert "#4" in api.get("/runs/a?view=events").text
    assert re.findall(r"^  (\d)\. ", command("show", "a"), re.MULTILINE) == [*"1234"]
    assert "(attempt 4)" in command("history", "a")


def test_time_in_the_queue_is_apart_from_took(api, served, clock, command):
    run = served.submit(DAG([Task("work", lambda: clock.advance(5) and None)]), id="a")
    clock.advance(120)
    facts = words(element(api.get("/runs/a").text, "run-facts"))
    assert "In the queue 2m 00s" in facts and not re.search("Started|So far", facts)
    run.resume()
    assert re.search(
        r"In the queue 2m 00s Started \S+ 00:02:00 UTC Took 5.0 s", words(api.get("/runs/a").text)
    )
    assert "2m 00s 5.0 s" in words(api.get("/runs").text)
    summary = api.get("/api/runs/a").json()
    assert (summary["queued_seconds"], summary["seconds"]) == (120, 5)
    assert re.search(r"after 5.0 s\n.*\nIn the queue for 2m 00s", command("show", "a"))
    assert re.search(r"5.0 s +queued for 2m 00s", command("runs"))


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_each_resume_passes_one_breakpoint(api, served, depth):
    graph = chain("a", "b", interrupt_before=["a", "b"])
    for _ in range(depth):
        graph = chain("inner", inner=graph)
    run = served.run(graph, {"log": []}, id="a")
    seen = [*run.events()][-1].seq
    assert (
        api.post("/api/runs/a/resume", json={"seen": seen, "by": "ada"}).json()["status"]
        == "queued"
    )
    assert api.post("/api/runs/a/resume").status_code == 409
    served.work(until_idle=True)
    assert f"before {'inner/' * depth}b." in element(api.get("/runs/a").text, "breakpoint")
    assert "has moved on" in api.post("/api/runs/a/resume", json={"seen": seen}).json()["detail"]
    api.post("/api/runs/a/resume", json={"by": "bo"}), served.work(until_idle=True)
    assert run.result == {"log": ["a", "b"]} and served.verify() == []
    assert [it.by for it in run.events() if it.kind == "run_queued"] == ["ada", "bo"]


def test_a_question_is_no_breakpoint(api, served):
    served.run("order", {"item": "rope"}, id="a")
    assert "is waiting for an answer" in api.post("/api/runs/a/resume").json()["detail"]
    assert "Resume" not in api.get("/runs/a").text


def test_no_retry_is_offered_once_the_thread_has_gone_on(api, served):
    graph = chain("inner", inner=lambda state: 1 / 0)
    for id in "ab":
        served.run(graph, {"log": []}, thread="t", id=id)
    assert ["/retry" in api.get(f"/runs/{id}").text for id in "ab"] == [False, True]


@pytest.mark.server
def test_in_a_browser_days_are_the_readers_and_a_breakpoint_is_resumed(
    served, worker, new_tab, clock
):
    served.run(chain("a", interrupt_before=["a"]), {"log": []}, id="early")
    clock.advance("1d"), served.run("flaky", id="late")
    page = new_tab(timezone_id="America/New_York")
    page.get_by_label("To", exact=True).fill("2025-12-31")
    expect(page.locator("tbody a")).to_have_text(["early"])
    page.get_by_role("link", name="early").click()
    press(page, "Resume")
    expect_status(page, "succeeded")


def test_the_threads_that_are_running_leave_out_the_interrupted_ones(api, served):
    def stop(state):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        served.run(
            StateGraph(State).add_node(stop).add_edge(START, "stop").compile(), {}, thread="t"
        )
    assert 'id="thread-t"' in api.get("/threads?status=interrupted").text
    assert 'id="thread-t"' not in api.get("/threads?status=running").text
