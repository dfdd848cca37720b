"""The form for the marker that msgspec puts in a field that was not given."""

import msgspec

from towpath.journal.codec.form import Form

FORMS: dict[type, Form] = {
    msgspec.UnsetType: Form("msgspec.UNSET", lambda _: (), lambda: msgspec.UNSET)
}
