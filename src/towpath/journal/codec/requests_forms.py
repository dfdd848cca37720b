"""The form for the headers of a response from requests."""

from requests.structures import CaseInsensitiveDict

from towpath.journal.codec.form import Form

FORMS: dict[type, Form] = {
    CaseInsensitiveDict: Form(
        "requests.CaseInsensitiveDict", lambda it: (dict(it),), CaseInsensitiveDict, opaque=True
    )
}
