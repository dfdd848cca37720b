"""Tests that `test_under_an_engine.py` runs in one process under the alias.

A process that is to be killed is a fork of this one, which saves importing LangChain again.
"""

import asyncio
import os
import signal
from itertools import count

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents import middleware as mw
from langchain.tools import ToolException, tool
from langchain_core.messages import AIMessage
from support.processes import lines
from support.scripted_model import call, scripted

from towpath import (
    DAG,
    NOT_DONE,
    START,
    Budget,
    Engine,
    Fatal,
    MessagesState,
    StateGraph,
    Task,
    effect,
    get_runtime,
    interrupt,
    sleep,
    task,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
ASK = {"messages": [("user", "Pay.")]}
APPROVE = {"decisions": [{"type": "approve"}]}


@pytest.fixture
def engine(db):
    with Engine(db) as engine:
        yield engine


@pytest.fixture(params=["run", "arun"])
def run(request, engine):
    if request.param == "run":
        return engine.run

    async def arun(*args):
        return await engine.arun(*args)

    return lambda *args: asyncio.run(arun(*args))


def retrying():
    return [mw.ToolRetryMiddleware(initial_delay=0), mw.ModelRetryMiddleware(initial_delay=0)]


def payer(pay, middleware=None, **options):
    """Return an agent whose model calls `pay` once more if it hears of an error."""

    def again(prompt):
        return call("pay", "again") if prompt[-1].status == "error" else prompt[-1].text

    model = scripted(call("pay"), again, "Gave up.", by_prompt=True)
    pay = tool("pay", description="Pay.")(pay) if not hasattr(pay, "invoke") else pay
    return create_agent(model, [pay], middleware=middleware or retrying(), **options)


def said(run):
    assert run.error is None
    return run.result["messages"][-1].text


def fail_once(tries):
    if next(tries) == 0:
        raise ConnectionError("down")


class OnlySync(mw.AgentMiddleware):
    def wrap_model_call(self, request, handler):
        return handler(request)

    def wrap_tool_call(self, request, handler):
        return handler(request).model_copy(update={"content": "wrapped"})


class OnlyAsync(mw.AgentMiddleware):
    async def awrap_model_call(self, request, handler):
        return await handler(request)

    async def awrap_tool_call(self, request, handler):
        return (await handler(request)).model_copy(update={"content": "wrapped"})


@pytest.mark.parametrize("kind", [OnlySync, OnlyAsync])
@pytest.mark.parametrize("place", ["alone", "node", "task"])
def test_an_engine_calls_the_hooks_that_middleware_has(run, kind, place):
    flow = agent = payer(lambda: interrupt("Sure?"), [*retrying(), kind()])
    if place == "node":
        flow = StateGraph(MessagesState).add_node("a", agent).add_edge(START, "a").compile()
    elif place == "task":
        flow = DAG([Task("messages", lambda messages_: agent.invoke(ASK)["messages"])])

    started = run(flow, {"messages_": 1} if place == "task" else ASK)

    assert said(started.answer("yes").resume()) == "wrapped"


def test_invoke_still_refuses_a_hook_that_is_only_async():
    with pytest.raises(NotImplementedError, match="awrap_model_call"):
        payer(lambda: "paid", [OnlyAsync()]).invoke(ASK)


@pytest.mark.parametrize("through", ["itself", "task", "flow"])
def test_a_retry_by_middleware_repeats_no_effect(run, through):
    charges, tries = [], count()
    charge = effect(name="charge")(lambda cents: charges.append(cents))
    twice = {
        "itself": lambda: [charge(5), charge(5)],
        "task": lambda: task(lambda: [charge(5), charge(5)])().result(),
        "flow": lambda: DAG([Task("a", lambda: [charge(5), charge(5)])]).invoke({}),
    }[through]

    assert said(run(payer(lambda: twice() and (fail_once(tries) or "paid")), ASK)) == "paid"
    assert charges == [5, 5]


def test_nor_does_a_retry_after_other_middleware_has_failed(run):
    charges, tries = [], count()
    charge = effect(name="charge")(lambda: charges.append(5))

    @mw.wrap_tool_call
    def audit(request, handler):
        reply = handler(request)
        return fail_once(tries) or reply

    assert said(run(payer(lambda: charge() or "paid", [*retrying(), audit]), ASK)) == "paid"
    assert charges == [5]


def test_middleware_may_ask_a_flow_for_a_second_opinion(run):
    opinions = count()
    ask = DAG([Task("a", lambda: next(opinions))])
    twice = mw.wrap_tool_call(lambda request, handler: handler(request) and handler(request))

    assert said(run(payer(lambda: ask.invoke({})["a"], [twice]), ASK)) == "1"


def test_a_retry_with_other_arguments_for_an_effect_fails_the_run(run):
    charges, tries, cents = [], count(), count()
    charge = effect(name="charge")(lambda cents: charges.append(cents))

    done = run(payer(lambda: charge(next(cents)) or fail_once(tries)), ASK)

    assert (done.error.type, charges) == ("ContractError", [0])


def test_a_retry_of_a_subagent_carries_it_on(run):
    charges, tries = [], count()
    charge = effect(name="charge")(lambda: charges.append(5))
    inner = scripted(call("pay"), lambda _: fail_once(tries) or "paid", by_prompt=True)
    pay = tool("pay", description="Pay.")(lambda: charge())
    buyer = {"name": "buyer", "description": "Buys.", "runnable": create_agent(inner, [pay])}
    order = call("task", description="Buy.", subagent_type="buyer")
    model = scripted(order, lambda prompt: prompt[-1].text, by_prompt=True)

    done = run(create_deep_agent(model, subagents=[buyer], middleware=retrying()), ASK)

    assert (said(done), charges, len(inner.prompts)) == ("paid", [5], 3)


@pytest.mark.parametrize("catcher", ["retry", "error", "tool"])
def test_the_model_never_hears_of_an_effect_in_doubt(run, catcher):
    keys = set()

    @effect(idempotent=True)
    def charge():
        keys.add(get_runtime().idempotency_key)
        raise ToolException("No reply.") from TimeoutError()

    pay = tool("pay", description="Pay.")(lambda: charge())
    pay.handle_tool_error = catcher == "tool"
    catching = [mw.ToolErrorMiddleware(lambda error, request: "Failed.")]

    with pytest.warns(match="nobody knows"):
        done = run(payer(pay, catching if catcher == "error" else None), ASK)

    assert (done.status, len(keys)) == ("failed", 1)


def test_a_retry_settles_an_effect_in_doubt(run):
    bank = []

    @effect(reconcile=lambda key: "found" if key in bank else NOT_DONE)
    def charge():
        bank.append(get_runtime().idempotency_key)
        raise TimeoutError

    assert (said(run(payer(lambda: charge()), ASK)), len(bank)) == ("found", 1)


def test_an_effect_that_needs_a_person_is_not_retried(run):
    bank = []

    @effect
    def charge():
        bank.append(5)
        raise TimeoutError

    stopped = run(payer(lambda: charge()), ASK)

    assert stopped.status == "needs_attention"
    assert said(stopped.resolve("charge", done=True, result="by hand").resume()) == "by hand"
    assert bank == [5]


def test_fatal_is_neither_retried_nor_told_to_the_model(run):
    tries = count()

    def pay():
        raise Fatal(f"Try {next(tries)}")

    assert run(payer(pay), ASK).error.message == "Try 0"


def test_a_cancel_is_not_retried_and_undoes_the_charge(run, engine):
    log = []
    charge = effect(name="charge", compensate=lambda _: log.append("refund"))(
        lambda: log.append("charge")
    )

    def pay():
        charge()
        engine.get(get_runtime().run_id).cancel()
        charge()

    assert (run(payer(pay), ASK).status, log) == ("cancelled", ["charge", "refund"])


def test_an_agent_s_tokens_count_against_a_budget_around_it(run):
    used = {"input_tokens": 30, "output_tokens": 10, "total_tokens": 40}
    model = scripted(
        *[AIMessage("", tool_calls=[call("f", f"{n}")], usage_metadata=used) for n in range(9)]
    )
    agent = create_agent(model, [tool("f", description="F.")(lambda: 1)], middleware=retrying())
    builder = StateGraph(MessagesState).add_node("agent", agent).add_edge(START, "agent")

    done = run(builder.compile(budget=Budget(tokens=100)), ASK)

    assert (done.error.kind, len(model.prompts)) == ("budget", 3)


def is_killed(work):
    """Call the function in a fork, and return whether that was killed."""
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.mark.parametrize(
    ("location", "kind", "ending"),
    [
        ("sqlite", OnlyAsync, "failed"),
        ("sqlite", OnlySync, "succeeded"),
        pytest.param("postgres", OnlyAsync, "cancelled", marks=pytest.mark.server),
    ],
    indirect=["location"],
)
def test_a_team_that_is_killed_at_every_point_charges_once(location, tmp_path, kind, ending):
    passed, bank = tmp_path / "passed", tmp_path / "bank"

    def is_new(file, line):
        if was_new := line not in lines(file):
            file.write_text("".join(f"{it}\n" for it in [*lines(file), line]))
        return was_new

    def die_once(point):
        if is_new(passed, point):
            os.kill(os.getpid(), signal.SIGKILL)

    def refund(receipt):
        is_new(bank, "refund")
        die_once("refund")

    @effect(reconcile=lambda key: key in lines(bank) or NOT_DONE, compensate=refund)
    def charge():
        assert is_new(bank, get_runtime().idempotency_key)
        die_once("charge")
        return True

    @tool
    def pay():
        """Pay."""
        charge()
        if is_new(passed, "flaky"):
            raise ConnectionError
        sleep(0.01)
        die_once("slept")
        return "paid"

    def dying(point, reply):
        return lambda prompt: die_once(point) or reply

    inner = scripted(dying("inner 1", call("pay")), dying("inner 2", "Bought."), by_prompt=True)
    asks = mw.HumanInTheLoopMiddleware({"pay": True})
    buyer = create_agent(inner, [pay], middleware=[*retrying(), asks, kind()])
    order = [call("task", description="Buy.", subagent_type="buyer"), call("ls", path="/")]
    team = create_deep_agent(
        scripted(dying("outer 1", order), dying("outer 2", "Done."), by_prompt=True),
        subagents=[{"name": "buyer", "description": "Buys.", "runnable": buyer}],
        middleware=[*retrying(), mw.ModelFallbackMiddleware(scripted())],
    )
    flow = DAG(name="sale")

    @flow.task
    def buy():
        return team.invoke(ASK)["messages"][-1].text

    @flow.task
    def ship(buy):
        return buy if interrupt("Ship?") else 1 / 0

    def work():
        with Engine(location, flows=[flow]) as own:
            own.work(until_idle=True)

    def settle():
        while is_killed(work):
            pass

    with Engine(location) as engine:
        engine.submit(flow, id="r")
        settle()
        engine.get("r").answer(APPROVE)
        settle()
        sale = engine.get("r")
        assert [it.value for it in sale.questions] == ["Ship?"], sale.error
        sale.cancel() if ending == "cancelled" else sale.answer(ending == "succeeded")
        settle()

        assert engine.get("r").status == ending
        assert lines(bank)[1:] == ([] if ending == "succeeded" else ["refund"])
        assert engine.verify() == []
