"""Forms for the rows of SQLAlchemy's results, which are kept by the names of their columns."""

from functools import lru_cache
from typing import Any

from sqlalchemy.engine import Row, RowMapping, result_tuple

from towpath.journal.codec.form import Form, Unstorable

_row_maker = lru_cache(maxsize=256)(result_tuple)


def _columns(row: Any, names: Any, count: int) -> list[str]:
    """Return the names as plain text, which SQLAlchemy's own subclasses of `str` are not."""
    columns = [str.__str__(name) for name in names]
    if len(set(columns)) != count:
        raise Unstorable(row, "its columns do not each have their own name, so give them labels")
    return columns


def _split_row(row: Any) -> tuple[list[str], list[Any]]:
    return _columns(row, row._fields, len(row)), list(row)


def _split_mapping(row: Any) -> tuple[list[str], list[Any]]:
    return _columns(row, row.keys(), len(row)), list(row.values())


def _join_row(columns: list[str], values: list[Any]) -> Any:
    return _row_maker(tuple(columns))(tuple(values))


FORMS: dict[type, Form] = {
    Row: Form("sqlalchemy.Row", _split_row, _join_row),
    RowMapping: Form("sqlalchemy.RowMapping", _split_mapping, lambda *it: _join_row(*it)._mapping),
}
