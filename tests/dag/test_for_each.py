import asyncio
import itertools

import pytest
from support.tasks import arguments, returning, statuses

from towpath import DAG, Limits, Task


def over(items, function, **options):
    each = Task("each", function, for_each="items", **options)
    return DAG([Task("items", lambda: items), each, Task("all", arguments, depends_on="each")])


def test_results_keep_the_order_of_the_items(invoke):
    async def late_ones_first(n):
        await asyncio.sleep((3 - n) / 100)
        return n

    assert invoke(over((1, 2, 3), late_ones_first))["all"] == ([1, 2, 3],)


def test_no_items_give_an_empty_list(engine):
    assert engine.run(over([], arguments)).result["each"] == []


def test_other_dependencies_and_inputs_go_to_every_item():
    flow = DAG([Task("rate", returning(10)), Task("prices", returning([1, 2]))])

    @flow.task(for_each="prices")
    def total(rate, prices, fee):
        return prices * rate + fee

    assert flow.invoke({"fee": 5})["total"] == [15, 25]


def test_a_retry_runs_only_the_items_that_failed(engine):
    down, calls = {1, 3}, []

    def fetch(n):
        calls.append(n)
        if n in down:
            raise ConnectionError(n)
        return n

    run = engine.run(over(list(range(5)), fetch))
    assert (statuses(run)["each[3]"], statuses(run)["each[4]"]) == ("aborted", "completed")
    down.clear()
    assert run.retry("each[1]").resume().error.task == "each[3]"
    assert run.retry().resume().result["all"] == ([0, 1, 2, 3, 4],)
    assert calls[5:] == [1, 3]


def test_an_optional_item_that_fails_gives_none(engine):
    assert engine.run(over([1, 0], lambda n: 1 // n, optional=True)).result["each"] == [1, None]


@pytest.mark.parametrize(
    ("items", "fix"), [({1}, "sorted"), ({"a": 1}, "keys"), ("abc", "list"), (None, "list")]
)
def test_what_is_no_list_of_items_is_refused(items, fix):
    with pytest.raises(TypeError, match=f"'items' returned a .*{fix}"):
        over(items, arguments).invoke()


def test_endless_items_meet_the_limit():
    tasks = [Task("items", lambda: itertools.count()), Task("each", arguments, for_each="items")]
    with pytest.raises(ValueError, match="more than 50 tasks"):
        DAG(tasks, limits=Limits(tasks=50)).invoke()


def test_no_item_sees_what_another_did_to_a_shared_result(engine):
    flow = DAG([Task("ns", returning([1, 2])), Task("seen", returning({"all": []}))])

    @flow.task(for_each="ns")
    def note(ns, seen):
        seen["all"].append(ns)
        return seen["all"]

    assert engine.run(flow).result["note"] == [[1], [2]]
