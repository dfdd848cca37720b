"""A worker serves timers and queued runs in the order in which they became due."""

from towpath import DAG, Task, sleep


def test_neither_timers_nor_queued_runs_jump_the_other(timed, clock):
    served = []

    def task(name, nap):
        if nap:
            sleep(nap)
        served.append(name)

    flow = DAG([Task("task", task)], name="turns")
    for name, nap in (("first timer", "1h"), ("second timer", "3h")):
        timed.run(flow, {"name": name, "nap": nap})
    for name in ("first queued", "second queued"):
        clock.advance("2h")
        timed.submit(flow, {"name": name, "nap": None})
    timed.work(until_idle=True, max_runs=1)
    assert served == ["first timer", "first queued", "second timer", "second queued"]
