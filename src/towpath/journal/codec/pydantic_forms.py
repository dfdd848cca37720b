"""Forms for what pydantic puts in a model's fields when it parses them."""

import pydantic
import pydantic_core

from towpath.journal.codec.form import Form

FORMS: dict[type, Form] = {
    pydantic_core.TzInfo: Form(
        "pydantic.TzInfo",
        lambda zone: (zone.utcoffset(None).total_seconds(),),
        pydantic_core.TzInfo,
    ),
    **{
        cls: Form(f"pydantic.{cls.__name__}", lambda url: (str(url),), cls)
        for cls in (pydantic.AnyUrl, pydantic.AnyHttpUrl, pydantic.HttpUrl, pydantic.FileUrl)
    },
    **{
        cls: Form(f"pydantic.{cls.__name__}", lambda secret: (secret.get_secret_value(),), cls)
        for cls in (pydantic.SecretStr, pydantic.SecretBytes)
    },
}
