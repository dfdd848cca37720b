"""The order example under kill -9, and what retries do for a flow of flaky tasks.

python benchmarks/chaos.py [ORDERS]
"""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from towpath import DAG, Engine, Task, retry_policy

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from order_saga import flow
from shop import GOODS, Shop

ENDINGS = {
    "plain": "succeeded",
    "approved": "succeeded",
    "declined": "failed",
    "sold out": "failed",
    "rejected": "failed",
    "cancelled": "cancelled",
}
ENDED = ("succeeded", "failed", "cancelled")


def synthetic_runs(orders, folder):
    """By run id: its story and its input. One plain order in ten is sent twice."""
    chance, runs = random.Random(0), {}
    for number in range(orders):
        story = chance.choices(list(ENDINGS), [70, 6, 6, 6, 6, 6])[0]
        is_dear = story in ("approved", "rejected", "cancelled")
        input = {
            "id": f"order-{number}",
            "item": "canoe" if is_dear else chance.choice(["rope", "lantern"]),
            "units": 10_000 if story == "sold out" else 1 if is_dear else chance.randint(1, 3),
            "card": "declined" if story == "declined" else "good",
            "shop": str(folder / "shop.db"),
        }
        for copy in range(2 if story == "plain" and chance.random() < 0.1 else 1):
            runs[f"{number}.{copy}"] = (story, input)
    return runs


def work(orders, folder):
    """The process that is killed. It prints a line for each run that it has seen to its end."""
    runs = synthetic_runs(orders, folder)

    def see_through(id):
        story, input = runs[id]
        run = engine.run(flow, input, id=id)
        if run.questions:
            run.cancel() if story == "cancelled" else run.answer(story == "approved")
            run.resume()
        print(id, flush=True)

    with Engine(folder / "runs.db") as engine, ThreadPoolExecutor(4) as pool:
        ended = {run.id for it in ENDED for run in engine.runs(status=it, limit=None)}
        list(pool.map(see_through, [id for id in runs if id not in ended]))


def kill_until_done(orders, folder):
    chance, kills = random.Random(0), 0
    command = [sys.executable, __file__, str(orders), str(folder)]
    while True:
        with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
            is_at_work = all(worker.stdout.readline() for _ in range(chance.randint(1, 2)))
            time.sleep(chance.uniform(0, 0.02))
            if is_at_work:
                worker.kill()
        if worker.returncode >= 0:
            assert worker.returncode == 0, "The worker has failed."
            return kills
        kills += 1


def check_books(orders, folder):
    """Gives what the kills hit."""
    runs, shop = synthetic_runs(orders, folder), Shop(str(folder / "shop.db"))
    with Engine(folder / "runs.db") as engine:
        stored = engine.runs(limit=None)
        lost = {id: ENDINGS[story] for id, (story, _) in runs.items()}.items() - {
            (it.id, it.status) for it in stored
        }
        assert not lost, [f"{id} is not {it}: {engine.get(id).error}" for id, it in lost]
        events = [event for run in stored for event in run.events()]
    sold = {it["id"]: it for story, it in runs.values() if ENDINGS[story] == "succeeded"}
    charges = shop.rows('SELECT "order", cents, is_refunded FROM charges')
    assert max(Counter(order for order, _, _ in charges).values()) == 1, "A charge was doubled."
    paid = {order: cents for order, cents, is_refunded in charges if not is_refunded}
    assert paid == {id: it["units"] * GOODS[it["item"]][0] for id, it in sold.items()}
    assert sorted(order for (order,) in shop.rows('SELECT "order" FROM shipments')) == sorted(sold)
    assert len(shop.rows("SELECT run FROM audit")) == len(runs)
    for item, left in shop.rows("SELECT item, units FROM stock"):
        taken = sum(it["units"] for it in sold.values() if it["item"] == item)
        assert left == GOODS[item][1] - taken, f"The stock of {item} does not add up."
    undoings = Counter(it.effect for it in events if it.kind == "compensation_started")
    return {
        "Runs": len(runs),
        "Tasks cut off": sum(
            it.kind == "task_failed" and it.error.kind == "crashed" for it in events
        ),
        "Effects cut off": sum(it.kind == "effect_unknown" for it in events),
        "Charges found by reconcile": sum(it.detail == "take_money, reconciled" for it in events),
        "Compensations": len(undoings),
        "Compensations cut off": undoings.total() - len(undoings),
    }


def success_rate(runs, policy):
    chance = random.Random(0)

    def flaky():
        if chance.random() < 0.05:
            raise ConnectionError

    chain = DAG(
        [Task(f"t{n}", flaky, after=[f"t{n - 1}"] if n else []) for n in range(8)],
        on_failure=policy,
    )
    succeeded = 0
    for _ in range(runs):
        with suppress(ConnectionError):
            succeeded += bool(chain.invoke())
    return succeeded / runs


def main(orders):
    with tempfile.TemporaryDirectory() as name:
        kills = kill_until_done(orders, Path(name))
        rows = {"Orders": orders, "Kills": kills} | check_books(orders, Path(name))
    assert kills >= (200 if orders >= 1000 else 1), f"There were only {kills} kills."
    print(
        "| | |\n|---|---|", *(f"| {what} | {count:,} |" for what, count in rows.items()), sep="\n"
    )
    print("\nNo order was lost, no charge was doubled, and the stock adds up.\n")
    runs = 20 * orders
    print(f"| 8 tasks that each fail 5% of the time, {runs:,} runs | Succeed |\n|---|---|")
    print(f"| No retries | {success_rate(runs, None):.2%} |")
    print(f"| `max_retries=3` | {success_rate(runs, retry_policy(3, base_delay=0)):.3%} |")


if __name__ == "__main__":
    orders = int(sys.argv[1]) if sys.argv[1:] else 1000
    work(orders, Path(sys.argv[2])) if sys.argv[2:] else main(orders)
