"""Forms for NumPy's arrays and scalars."""

from io import BytesIO
from typing import Any

import numpy

from towpath.journal.codec.form import Form, Unstorable


def _split_array(array: Any) -> tuple[Any, ...]:
    if array.dtype == object:
        return list(array.flat), list(array.shape)
    if array.dtype.hasobject:
        raise Unstorable(array, f"its dtype, {array.dtype}, holds references to objects")
    npy = BytesIO()
    numpy.lib.format.write_array(npy, array, allow_pickle=False)
    return (npy.getvalue(),)


def _join_array(content: Any, shape: list[int] | None = None) -> Any:
    if shape is None:
        return numpy.lib.format.read_array(BytesIO(content), allow_pickle=False)
    return numpy.fromiter(content, dtype=object, count=len(content)).reshape(shape)


def _view(cls: type) -> Form:
    return Form(
        f"numpy.{cls.__name__}",
        lambda array: (array.view(numpy.ndarray),),
        lambda array: array.view(cls),
        opaque=True,
    )


_SCALAR = Form("numpy.scalar", lambda value: (numpy.asarray(value),), lambda array: array[()])

FORMS: dict[type, Form] = {
    numpy.ndarray: Form("numpy.ndarray", _split_array, _join_array, opaque=True),
    numpy.matrix: _view(numpy.matrix),
    numpy.recarray: _view(numpy.recarray),
    numpy.ma.MaskedArray: Form(
        "numpy.MaskedArray",
        lambda array: (array.data, array.mask, array.fill_value),
        lambda data, mask, fill: numpy.ma.MaskedArray(data, mask, fill_value=fill),
        opaque=True,
    ),
    **dict.fromkeys(set(numpy.sctypeDict.values()) - {numpy.object_}, _SCALAR),
}
