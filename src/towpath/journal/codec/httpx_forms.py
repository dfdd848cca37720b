"""Forms for httpx's headers and addresses."""

import httpx

from towpath.journal.codec.form import Form

FORMS: dict[type, Form] = {
    httpx.Headers: Form(
        "httpx.Headers", lambda it: (it.raw, it.encoding), httpx.Headers, opaque=True
    ),
    httpx.URL: Form("httpx.URL", lambda url: (str(url),), httpx.URL),
}
