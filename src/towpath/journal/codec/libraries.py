"""The fixed list of libraries that have forms. Each is imported only when a value needs it."""

from functools import cache
from importlib import import_module

from towpath.journal.codec.form import Form

_MODULES = {
    "dateutil": "dateutil_forms",
    "httpx": "httpx_forms",
    "ipaddress": "ipaddress_forms",
    "langchain_core": "langchain_forms",
    "msgspec": "msgspec_forms",
    "numpy": "numpy_forms",
    "pandas": "pandas_forms",
    "pendulum": "pendulum_forms",
    "polars": "polars_forms",
    "pyarrow": "pyarrow_forms",
    "pydantic": "pydantic_forms",
    "pydantic_core": "pydantic_forms",
    "pytz": "pytz_forms",
    "requests": "requests_forms",
    "sqlalchemy": "sqlalchemy_forms",
    "sqlite3": "sqlite3_forms",
}


def standard_forms() -> dict[type, Form]:
    """Return the forms for the standard library's types."""
    return _import_forms("standard")


def forms_of_library(dotted_name: str) -> dict[type, Form]:
    """Return the forms of the library that a module's name, or a stored tag, begins with."""
    module = _MODULES.get(dotted_name.partition(".")[0])
    return {} if module is None else _import_forms(module)


def library_form(cls: type) -> Form | None:
    """Return the form for a class of the standard library, or of a library in the list."""
    forms = forms_of_library(cls.__module__)
    inherited = (forms[it] for it in cls.__mro__ if it in forms and forms[it].is_inherited)
    return standard_forms().get(cls) or forms.get(cls) or next(inherited, None)


@cache
def _import_forms(module: str) -> dict[type, Form]:
    forms: dict[type, Form] = import_module(f"{__package__}.{module}").FORMS
    return forms
