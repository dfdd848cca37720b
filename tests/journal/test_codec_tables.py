from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pytest

from towpath import Limits, SerializationError
from towpath.journal.codec.encoding import Codec


def round_trip(value):
    back = Codec(Limits(), portable=True).store(value, "it").load()
    assert type(back) is type(value)
    return back


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype="<u2").reshape(2, 3).T,
        np.array([np.nan, 1], dtype="float32"),
        np.array(["2026-01-01"], dtype="datetime64[D]"),
        np.array([(1, "a")], dtype=[("n", "i4"), ("s", "U2")]),
        np.array([{"a": 1}, None], dtype=object),
        np.empty((0, 2)),
        np.float32(1.5),
        np.int64(3),
        np.bool_(True),
    ],
)
def test_numpy(array):
    np.testing.assert_array_equal(round_trip(array), array, strict=True)


def test_an_array_comes_back_writable():
    assert round_trip(np.zeros(2)).flags.writeable


MIXED = pd.DataFrame(
    {
        "text": ["a", None],
        "objects": [(1, 2), Decimal("1.5")],
        "nullable": pd.array([1, None], dtype="Int32"),
        "kind": pd.Categorical(["b", "a"], categories=["b", "a"], ordered=True),
        "at": pd.date_range("2026-10-25", periods=2, freq="h", tz="Europe/London"),
        "month": pd.period_range("2026-01", periods=2, freq="M"),
        "band": pd.cut([1, 9], 2),
        "gap": pd.to_timedelta([1, None], unit="s"),
        5: [1.0, np.nan],
    }
)


@pytest.mark.parametrize(
    "frame",
    [
        MIXED,
        MIXED.set_index(["kind", "text"]),
        MIXED.set_index(pd.date_range("2026-01-01", periods=2, name="day")),
        MIXED.iloc[:0],
        pd.DataFrame([[1, 2]], columns=["same", "same"]),
        pd.DataFrame(),
    ],
)
def test_pandas(frame):
    pd.testing.assert_frame_equal(round_trip(frame), frame, check_exact=True, check_index_type=True)


def test_a_pandas_series_and_its_scalars():
    pd.testing.assert_series_equal(round_trip(MIXED["at"]), MIXED["at"])
    scalars = [*MIXED.iloc[0], pd.NA, pd.NaT]
    assert list(map(repr, round_trip(scalars))) == list(map(repr, scalars))


def test_polars():
    frame = pl.DataFrame(
        {
            "day": [date(2026, 1, 1), None],
            "at": [datetime(2026, 1, 1, tzinfo=UTC), None],
            "kind": pl.Series(["a", "b"], dtype=pl.Enum(["b", "a"])),
            "tag": pl.Series(["x", "y"], dtype=pl.Categorical),
            "nested": [{"a": [1]}, {"a": []}],
            "price": [Decimal("1.50"), None],
        }
    )
    for each in (frame, frame.clear(), pl.DataFrame()):
        polars.testing.assert_frame_equal(round_trip(each), each, check_exact=True)
    polars.testing.assert_series_equal(round_trip(frame["kind"]), frame["kind"])
    with pytest.raises(SerializationError, match="collect"):
        round_trip(frame.lazy())


def test_arrow():
    table = pa.table({"a": [1, None], "b": [["x"], []]}).replace_schema_metadata({"k": "v"})
    assert round_trip(table).equals(table, check_metadata=True)
    for part in (table["a"], table["b"].chunk(0), table.to_batches()[0]):
        assert round_trip(part).equals(part)
