"""Forms for pandas' frames, series, indexes and scalars.

A frame is stored as its axes and one array a column. A trip through Arrow would be shorter, but
it changes object columns and loses an index's frequency.
"""

from typing import Any

import numpy
import pandas

from towpath.journal.codec.form import Form, Unstorable

_arrays = pandas.arrays


def _values(column: Any) -> Any:
    """Return the NumPy array or the extension array behind a series or an index."""
    return column.to_numpy() if isinstance(column.dtype, numpy.dtype) else column.array


def _split_frame(frame: Any) -> tuple[Any, ...]:
    return frame.columns, frame.index, [_values(column) for _, column in frame.items()], frame.attrs


def _join_frame(columns: Any, index: Any, arrays: list[Any], attrs: Any) -> Any:
    series = {place: pandas.Series(array, dtype=array.dtype) for place, array in enumerate(arrays)}
    frame = pandas.DataFrame(series, index=pandas.RangeIndex(len(index)))
    frame.columns, frame.index, frame.attrs = columns, index, attrs
    return frame


def _join_series(name: Any, index: Any, array: Any, attrs: Any) -> Any:
    series = pandas.Series(array, index=index, name=name, dtype=array.dtype)
    series.attrs = attrs
    return series


def _split_index(index: Any) -> tuple[Any, ...]:
    has_frequency = isinstance(index, pandas.DatetimeIndex | pandas.TimedeltaIndex)
    frequency = index.freqstr if has_frequency else None
    if frequency and pandas.tseries.frequencies.to_offset(frequency) != index.freq:
        raise Unstorable(index, f"its frequency, {index.freq!r}, has no name")
    return index.name, _values(index), frequency


def _join_index(name: Any, array: Any, frequency: str | None) -> Any:
    index = pandas.Index(array, name=name, dtype=array.dtype, tupleize_cols=False)
    if frequency:
        index.freq = frequency
    return index


def _split_strings(array: Any) -> tuple[Any, ...]:
    texts = array.to_numpy(dtype=object, na_value=None).tolist()
    return texts, array.dtype.storage, array.dtype.na_value is pandas.NA


def _join_strings(texts: list[str | None], storage: str, uses_na: bool) -> Any:
    dtype = pandas.StringDtype(storage) if uses_na else pandas.StringDtype(storage, numpy.nan)
    return pandas.array(texts, dtype=dtype)


def _masked(cls: Any) -> Form:
    def split(array: Any) -> tuple[Any, Any]:
        plain = array.dtype.numpy_dtype
        return array.to_numpy(dtype=plain, na_value=plain.type(0)), array.isna()

    return Form(f"pandas.{cls.__name__}", split, cls, opaque=True)


def _in_zone(cls: Any, from_numpy: Any) -> Form:
    """Return a form that stores times as UTC and a zone, since a wall time can be ambiguous."""

    def join(utc: Any, zone: Any) -> Any:
        times = from_numpy(utc)
        return times if zone is None else times.tz_localize("UTC").tz_convert(zone)

    def split(times: Any) -> tuple[Any, Any]:
        return (times if times.tz is None else times.tz_convert(None)).to_numpy(), times.tz

    return Form(f"pandas.{cls.__name__}", split, join, opaque=cls is not pandas.Timestamp)


def _form(name: str, split: Any, join: Any) -> Form:
    return Form(f"pandas.{name}", split, join, opaque=True)


_INDEX = _form("Index", _split_index, _join_index)
_STRINGS = _form("StringArray", _split_strings, _join_strings)

FORMS: dict[type, Form] = {
    pandas.DataFrame: _form("DataFrame", _split_frame, _join_frame),
    pandas.Series: _form("Series", lambda s: (s.name, s.index, _values(s), s.attrs), _join_series),
    pandas.Index: _INDEX,
    pandas.CategoricalIndex: _INDEX,
    pandas.DatetimeIndex: _INDEX,
    pandas.IntervalIndex: _INDEX,
    pandas.PeriodIndex: _INDEX,
    pandas.TimedeltaIndex: _INDEX,
    pandas.RangeIndex: _form(
        "RangeIndex",
        lambda index: (index.start, index.stop, index.step, index.name),
        lambda start, stop, step, name: pandas.RangeIndex(start, stop, step, name=name),
    ),
    pandas.MultiIndex: _form(
        "MultiIndex",
        lambda index: (list(index.levels), list(index.codes), list(index.names)),
        lambda levels, codes, names: pandas.MultiIndex(levels, codes, names=names),
    ),
    pandas.Categorical: _form(
        "Categorical",
        lambda array: (array.codes, array.categories, array.ordered),
        pandas.Categorical.from_codes,
    ),
    _arrays.StringArray: _STRINGS,
    _arrays.ArrowStringArray: _STRINGS,
    _arrays.BooleanArray: _masked(_arrays.BooleanArray),
    _arrays.FloatingArray: _masked(_arrays.FloatingArray),
    _arrays.IntegerArray: _masked(_arrays.IntegerArray),
    _arrays.DatetimeArray: _in_zone(_arrays.DatetimeArray, pandas.array),
    _arrays.PeriodArray: _form(
        "PeriodArray",
        lambda array: (array.asi8, array.freqstr),
        lambda ordinals, freq: _arrays.PeriodArray(ordinals, dtype=pandas.PeriodDtype(freq)),
    ),
    _arrays.IntervalArray: _form(
        "IntervalArray",
        lambda array: (array.left, array.right, array.closed),
        _arrays.IntervalArray.from_arrays,
    ),
    _arrays.ArrowExtensionArray: _form(
        "ArrowExtensionArray", lambda array: (array.__arrow_array__(),), _arrays.ArrowExtensionArray
    ),
    pandas.Timestamp: _in_zone(pandas.Timestamp, pandas.Timestamp),
    pandas.Timedelta: _form("Timedelta", lambda delta: (delta.to_numpy(),), pandas.Timedelta),
    pandas.Interval: _form("Interval", lambda i: (i.left, i.right, i.closed), pandas.Interval),
    pandas.Period: _form(
        "Period",
        lambda period: (period.ordinal, period.freqstr),
        lambda ordinal, freq: pandas.Period(ordinal=ordinal, freq=freq),
    ),
    type(pandas.NA): _form("NA", lambda _: (), lambda: pandas.NA),
    type(pandas.NaT): _form("NaT", lambda _: (), lambda: pandas.NaT),
}
