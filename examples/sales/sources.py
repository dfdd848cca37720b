"""Sales from a CSV file, gzipped or not, or from a SQLite database. Every cell is still text."""

import csv
import gzip
import io
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import polars as pl

# Each column's names, in lower case and without spaces or punctuation. The first found is taken.
NAMES = {
    "day": ("invoicedate", "date"),
    "quantity": ("quantity", "qty"),
    "price": ("unitprice", "price"),
    "invoice": ("invoiceno", "invoice"),
    "product": ("description", "product", "stockcode"),
    "country": ("country",),
}
NEEDED = ("day", "quantity", "price")
WHAT_IS_NEEDED = "the columns InvoiceDate, Quantity and UnitPrice"
LINES_ABOVE_HEADER = 50
SCHEMA = {"line": pl.Int64, **dict.fromkeys(NAMES, pl.String)}


def read_sales(source: Path, table: str | None) -> pl.DataFrame:
    """One column for each of NAMES, and `line`, which says where a row came from."""
    source = source.expanduser()
    with source.open("rb") as file:
        magic = file.read(16)
    if magic == b"SQLite format 3\0":
        rows = database_rows(source, table)
    else:
        opener = gzip.open if magic.startswith(b"\x1f\x8b") else open
        with opener(source, "rt", encoding="utf-8-sig", errors="replace") as file:
            rows = csv_rows(file.read(), source)
    return pl.DataFrame(rows, SCHEMA, orient="row")


def csv_rows(text: str, source: Path) -> list[list]:
    separator, header, header_line = find_header(text, source)
    places = places_of(header)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows, line = [], 0
    for cells in reader:
        line, first_line = reader.line_num, line + 1
        if line <= header_line or cells == header or not "".join(cells).strip():
            continue
        if "".join(cells[len(header) :]).strip():
            raise ValueError(
                f"Line {first_line} of {source} has {len(cells)} fields, and the header has "
                f"{len(header)}. Put quotes round a field that holds {separator!r}."
            )
        # One field alone is a note, such as "Exported on Monday", unless it has swallowed lines.
        is_note = len(cells) == 1 and line == first_line and separator not in cells[0]
        if len(cells) <= max(places[name] for name in NEEDED) and not is_note:
            raise ValueError(
                f"Line {first_line} of {source} has only {len(cells)} of {len(header)} fields. "
                "Check for a quote that is not closed, or a file that was cut short."
            )
        if not is_note or places["day"] == 0:
            rows.append([first_line, *picked(cells, places)])
    return rows


def find_header(text: str, source: Path) -> tuple[str, list[str], int]:
    for number, line in enumerate(text.split("\n", LINES_ABOVE_HEADER)[:LINES_ABOVE_HEADER], 1):
        for separator in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            if places_of(cells) is not None:
                return separator, cells, number
    raise ValueError(
        f"{source} has no header with {WHAT_IS_NEEDED} in its first {LINES_ABOVE_HEADER} lines. "
        "Save it as CSV in UTF-8, with those names."
    )


def database_rows(source: Path, wanted: str | None) -> list[list]:
    with closing(sqlite3.connect(f"{source.resolve().as_uri()}?mode=ro", uri=True)) as db:
        tables = {}
        for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"):
            columns = db.execute("SELECT name FROM pragma_table_info(?)", (name,))
            places = places_of([column for (column,) in columns])
            if places is not None and (wanted is None or wanted.lower() == name.lower()):
                tables[name] = places
        if not tables:
            named = "" if wanted is None else f" {wanted!r}"
            raise ValueError(f"{source} has no table{named} with {WHAT_IS_NEEDED}.")
        if len(tables) > 1:
            raise ValueError(f"{source} has sales in {', '.join(tables)}. Add --set table=NAME.")
        [(name, places)] = tables.items()
        rows = db.execute('SELECT * FROM "{}"'.format(name.replace('"', '""')))
        return [[number, *picked(cells, places)] for number, cells in enumerate(rows, 1)]


def places_of(header: list[str]) -> dict[str, int | None] | None:
    """Where each column is, or None if this is not a header."""
    plain = [re.sub(r"\(.*\)|[\W_]", "", cell).lower() for cell in header]
    found = {column: [name for name in names if name in plain] for column, names in NAMES.items()}
    if not all(found[column] for column in NEEDED):
        return None
    for column in NEEDED:
        if plain.count(found[column][0]) > 1:
            name = header[plain.index(found[column][0])]
            raise ValueError(f"Two columns are called {name!r}. Rename or remove one.")
    return {column: plain.index(names[0]) if names else None for column, names in found.items()}


def picked(cells, places: dict[str, int | None]) -> list[str | None]:
    values = (None if at is None or at >= len(cells) else cells[at] for at in places.values())
    return [None if value is None else str(value).strip() or None for value in values]
