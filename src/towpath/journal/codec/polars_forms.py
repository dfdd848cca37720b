"""Forms for Polars' frames and series, in Arrow's stream format."""

from io import BytesIO
from typing import Any

import polars

from towpath.journal.codec.form import Form, Unstorable


def _split_frame(frame: Any) -> tuple[bytes]:
    if polars.Object in frame.dtypes:
        raise Unstorable(frame, "a column of dtype Object holds references to Python objects")
    stream = BytesIO()
    frame.write_ipc_stream(stream, compression="lz4")
    return (stream.getvalue(),)


def _join_frame(data: bytes) -> Any:
    return polars.read_ipc_stream(BytesIO(data))


def _refuse_lazy(frame: Any) -> tuple[()]:
    raise Unstorable(frame, "it is a query and not yet data, so return its .collect()")


FORMS: dict[type, Form] = {
    polars.DataFrame: Form("polars.DataFrame", _split_frame, _join_frame, opaque=True),
    polars.LazyFrame: Form("polars.LazyFrame", _refuse_lazy, _join_frame),
    polars.Series: Form(
        "polars.Series",
        lambda series: (series.name, series.to_frame("values")),
        lambda name, frame: frame.to_series().alias(name),
        opaque=True,
    ),
}
