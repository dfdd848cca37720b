"""A small shop in one SQLite file, with synthetic goods. It stands for three outside services.

Like many real ones, its bank does not notice a repeated charge, and can only be asked afterwards.
Its stock and its carrier do know a repeat by its key.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from towpath import Fatal

GOODS = {"rope": (1_250, 5_000), "lantern": (4_900, 2_000), "canoe": (89_900, 200)}
"""The price in cents, and the stock at the start."""

_TABLES = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS stock (item TEXT PRIMARY KEY, units INTEGER CHECK (units >= 0));
CREATE TABLE IF NOT EXISTS reservations (key TEXT PRIMARY KEY, "order", item, units, is_released);
CREATE TABLE IF NOT EXISTS charges (id INTEGER PRIMARY KEY, key, "order", cents, is_refunded);
CREATE INDEX IF NOT EXISTS charges_key ON charges (key);
CREATE TABLE IF NOT EXISTS shipments (key TEXT PRIMARY KEY, "order");
CREATE TABLE IF NOT EXISTS audit (run TEXT PRIMARY KEY, "order", outcome);
"""


class Refused(Fatal):
    """The shop has said no, and has changed nothing. Asking again would not help."""


@dataclass(frozen=True)
class Shop:
    path: str

    def open(self) -> None:
        with closing(sqlite3.connect(self.path, timeout=30)) as db, db:
            db.executescript(_TABLES)
            stock = [(item, units) for item, (_, units) in GOODS.items()]
            db.executemany("INSERT OR IGNORE INTO stock VALUES (?, ?)", stock)

    def reserve(self, key: str, order: str, item: str, units: int) -> None:
        with self._transaction() as db:
            row = (key, order, item, units)
            if db.execute("INSERT OR IGNORE INTO reservations VALUES (?,?,?,?,0)", row).rowcount:
                take = "UPDATE stock SET units = units - ?1 WHERE item = ?2 AND units >= ?1"
                if not db.execute(take, (units, item)).rowcount:
                    raise Refused(f"There are not {units} of {item} in stock.")

    def release(self, key: str) -> None:
        with self._transaction() as db:
            release = "UPDATE reservations SET is_released = 1 WHERE key = ? AND NOT is_released"
            for row in db.execute(f"{release} RETURNING units, item", (key,)).fetchall():
                db.execute("UPDATE stock SET units = units + ? WHERE item = ?", row)

    def charge(self, key: str, order: str, card: str, cents: int) -> int:
        if card == "declined":
            raise Refused("The card was declined.")
        with self._transaction() as db:
            charge = "INSERT INTO charges VALUES (NULL, ?, ?, ?, 0) RETURNING id"
            return db.execute(charge, (key, order, cents)).fetchone()[0]

    def find_charge(self, key: str) -> int | None:
        return next((id for (id,) in self.rows("SELECT id FROM charges WHERE key = ?", key)), None)

    def refund(self, charge: int) -> None:
        self.rows("UPDATE charges SET is_refunded = 1 WHERE id = ?", charge)

    def ship(self, key: str, order: str) -> str:
        self.rows("INSERT OR IGNORE INTO shipments VALUES (?, ?)", key, order)
        return f"parcel-{order}"

    def recall(self, order: str) -> None:
        self.rows('DELETE FROM shipments WHERE "order" = ?', order)

    def note(self, run: str, order: str, outcome: str) -> None:
        self.rows("INSERT OR REPLACE INTO audit VALUES (?, ?, ?)", run, order, outcome)

    def rows(self, statement: str, *parameters: object) -> list[tuple]:
        with self._transaction() as db:
            return db.execute(statement, parameters).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self.path, timeout=30)) as db, db:
            yield db
