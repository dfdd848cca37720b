"""Reading Studio's pages without a browser."""

import html
import re
from urllib.parse import urljoin


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def element(markup, id):
    """The markup of the element with this id, which must not hold another of its kind."""
    found = re.search(rf'<(\w+) id="{id}".*?</\1>', markup, re.DOTALL)
    return found[0] if found else ""


def follow(api, reply, text):
    """Get what the link with this text leads to."""
    links = re.findall(r'<a [^>]*href="([^"]*)"[^>]*>(.*?)</a>', reply.text, re.DOTALL)
    address = next(address for address, inside in links if words(inside).startswith(text))
    return api.get(urljoin(str(reply.url), html.unescape(address)))
