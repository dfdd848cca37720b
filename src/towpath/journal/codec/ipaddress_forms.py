"""Forms for IP addresses, networks and interfaces."""

import ipaddress

from towpath.journal.codec.form import Form

_NAMES = [f"IPv{version}{kind}" for version in "46" for kind in ("Address", "Network", "Interface")]

FORMS: dict[type, Form] = {
    cls: Form(f"ipaddress.{cls.__name__}", lambda value: (str(value),), cls)
    for cls in (getattr(ipaddress, name) for name in _NAMES)
}
