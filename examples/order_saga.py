"""An order: validate, reserve stock, charge, approve, ship, audit.

    towpath run examples/order_saga.py --set id=A1 --set item=rope --set units=2

An order of over 500.00 waits for a person. If it fails or is cancelled, the charge is refunded and
the stock is put back. The same order sent twice takes stock and money once. One that
is given no id is a new order, and has the id of its run.
"""

import sqlite3
from dataclasses import dataclass

from shop import GOODS, Shop

from towpath import DAG, NOT_DONE, Fatal, effect, get_runtime, interrupt, retry_policy

NEEDS_APPROVAL = 50_000  # Cents.


@dataclass(frozen=True)
class Order:
    id: str
    item: str
    units: int
    card: str
    cents: int
    shop: Shop


def put_back(reservation: str, order: Order) -> None:
    order.shop.release(reservation)


@effect(key=lambda order: f"{order.id}:stock", idempotent=True, compensate=put_back)
def take_stock(order: Order) -> str:
    key = get_runtime().idempotency_key
    order.shop.reserve(key, order.id, order.item, order.units)
    return key


def find_charge(key: str, order: Order) -> int:
    return order.shop.find_charge(key) or NOT_DONE


def refund(charge: int, order: Order) -> None:
    order.shop.refund(charge)


@effect(key=lambda order: f"{order.id}:charge", reconcile=find_charge, compensate=refund)
def take_money(order: Order) -> int:
    return order.shop.charge(get_runtime().idempotency_key, order.id, order.card, order.cents)


def recall(parcel: str, order: Order) -> None:
    order.shop.recall(order.id)


@effect(key=lambda order: f"{order.id}:parcel", idempotent=True, compensate=recall)
def send_parcel(order: Order) -> str:
    return order.shop.ship(get_runtime().idempotency_key, order.id)


flow = DAG(
    name="order",
    on_failure=retry_policy(max_retries=3, base_delay=0.1, retry_on=sqlite3.OperationalError),
    succeeded_when=lambda result: "ship" in result,
)


@flow.task
def validate(
    id: str = "", item: str = "rope", units: int = 1, card: str = "good", shop: str = "shop.db"
) -> Order:
    if item not in GOODS or units < 1:
        raise Fatal(f"An order is for 1 or more of {', '.join(GOODS)}, not for {units} of {item}.")
    Shop(shop).open()
    return Order(id or get_runtime().run_id, item, units, card, units * GOODS[item][0], Shop(shop))


@flow.task(timeout="30s")
def reserve(validate: Order) -> str:
    return take_stock(validate)


@flow.task(after="reserve", timeout="30s")
def charge(validate: Order) -> int:
    return take_money(validate)


@flow.task(after="charge", pure=True)
def approve(validate: Order) -> None:
    question = f"Ship order {validate.id}, of {validate.cents / 100:,.2f}?"
    if validate.cents > NEEDS_APPROVAL and not interrupt(
        question, response_schema={"type": "boolean"}
    ):
        raise Fatal(f"Order {validate.id} was not approved.")


@flow.task(after="approve", timeout="30s")
def ship(validate: Order) -> str:
    return send_parcel(validate)


@flow.task(join="always")
def audit(validate: Order | None, ship: str | None) -> str:
    """It runs however the order went. Writing its row again is harmless, so it is no effect."""
    outcome = f"shipped as {ship}" if ship else "not shipped"
    if validate is not None:
        validate.shop.note(get_runtime().run_id, validate.id, outcome)
    return outcome
