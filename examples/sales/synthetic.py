"""A synthetic quarter of sales, the same every time, with two days that stand out."""

import random
from datetime import date, timedelta

import polars as pl

from sales.sources import SCHEMA

PRICES = {
    "Enamel mug": 4.25,
    "Rope fender": 18.50,
    "Brass windlass": 27.00,
    "Painted watering can": 34.95,
    "Mooring pin": 7.80,
    "Waterways map": 9.99,
    "Stove fan": 42.00,
    "Tiller pin": 15.40,
}
COUNTRIES = {"United Kingdom": 70, "Netherlands": 12, "France": 9, "Germany": 6, "Ireland": 3}
BULK_ORDERS = {date(2025, 8, 12): ("Stove fan", 450), date(2025, 9, 18): ("Rope fender", 800)}


def synthetic_quarter() -> pl.DataFrame:
    chance, rows = random.Random(7), []
    for day in (date(2025, 7, 1) + timedelta(days) for days in range(92)):
        if day.weekday() == 6:
            continue
        orders = [
            [(name, chance.choice([1, 2, 2, 4, 6, -1])) for name in chance.sample([*PRICES], 4)]
            for _ in range(chance.randint(45, 80))
        ]
        if day in BULK_ORDERS:
            orders.append([BULK_ORDERS[day]])
        for number, order in enumerate(orders, 1):
            invoice = f"{day:%m%d}-{number:02}"
            [country] = chance.choices([*COUNTRIES], [*COUNTRIES.values()])
            for product, quantity in order:
                cells = (day, quantity, PRICES[product], invoice, product, country)
                rows.append([len(rows) + 1, *map(str, cells)])
    return pl.DataFrame(rows, SCHEMA, orient="row")
