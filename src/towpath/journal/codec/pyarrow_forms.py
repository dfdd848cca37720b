"""Forms for Arrow's tables and arrays, in Arrow's own stream format."""

from typing import Any

import pyarrow

from towpath.journal.codec.form import Form


def _write(table: Any) -> tuple[bytes]:
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as stream:
        stream.write(table)
    return (sink.getvalue().to_pybytes(),)


def _table(data: bytes) -> Any:
    return pyarrow.ipc.open_stream(data).read_all()


def _batch(data: bytes) -> Any:
    return pyarrow.ipc.open_stream(data).read_next_batch()


_ARRAY = Form(
    "pyarrow.Array",
    lambda array: _write(pyarrow.record_batch([array], names=["values"])),
    lambda data: _batch(data).column(0),
)

FORMS: dict[type, Form] = {
    pyarrow.Table: Form("pyarrow.Table", _write, _table),
    pyarrow.RecordBatch: Form("pyarrow.RecordBatch", _write, _batch),
    pyarrow.ChunkedArray: Form(
        "pyarrow.ChunkedArray",
        lambda array: _write(pyarrow.table({"values": array})),
        lambda data: _table(data).column(0),
    ),
    **{
        cls: _ARRAY
        for cls in vars(pyarrow.lib).values()
        if isinstance(cls, type)
        and issubclass(cls, pyarrow.Array)
        and not issubclass(cls, pyarrow.ExtensionArray)
    },
}
