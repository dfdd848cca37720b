"""Users' text, made safe to show in a terminal, a picture or a page."""

import re

# What moves the cursor, starts an escape sequence, turns the text round, or is not valid in XML.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: object, keep: str = "") -> str:
    """With each control character, but for those to `keep`, written as its escape."""
    return _UNPRINTABLE.sub(lambda it: it[0] if it[0] in keep else ascii(it[0])[1:-1], str(text))
