"""Forms for what pydantic puts in a model's fields when it parses them, and for its error."""

from typing import Any

import pydantic
import pydantic.networks
import pydantic.root_model
import pydantic_core

from towpath.journal.codec.form import Form

_URLS = [
    cls
    for name, cls in vars(pydantic.networks).items()
    if isinstance(cls, type)
    and cls.__module__ == pydantic.networks.__name__
    and hasattr(cls, "unicode_string")
    and not name.startswith("_")
]


def _split_error(error: Any) -> tuple[Any, ...]:
    title, _, input_type, hides_input = error.__reduce__()[1]
    return title, error.errors(), input_type, hides_input


def _join_error(title: str, problems: list[Any], input_type: Any, hides_input: bool) -> Any:
    for problem in problems:
        if "url" not in problem:  # Only pydantic's own kinds of problem have a page.
            problem["type"] = pydantic_core.PydanticCustomError(
                problem["type"], problem["msg"], problem.get("ctx")
            )
    return pydantic.ValidationError.from_exception_data(title, problems, input_type, hides_input)


FORMS: dict[type, Form] = {
    pydantic_core.TzInfo: Form(
        "pydantic.TzInfo",
        lambda zone: (zone.utcoffset(None).total_seconds(),),
        pydantic_core.TzInfo,
    ),
    **{cls: Form(f"pydantic.{cls.__name__}", lambda url: (str(url),), cls) for cls in _URLS},
    **{
        cls: Form(f"pydantic_core.{cls.__name__}", lambda url: (str(url),), cls)
        for cls in (pydantic_core.Url, pydantic_core.MultiHostUrl)
    },
    **{
        cls: Form(f"pydantic.{cls.__name__}", lambda secret: (secret.get_secret_value(),), cls)
        for cls in (pydantic.SecretStr, pydantic.SecretBytes)
    },
    pydantic.NameEmail: Form(
        "pydantic.NameEmail", lambda it: (it.name, it.email), pydantic.NameEmail, opaque=True
    ),
    pydantic.ValidationError: Form("pydantic.ValidationError", _split_error, _join_error),
}
