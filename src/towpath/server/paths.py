"""Ids and names in a URL's path, where they may hold a slash."""

from typing import Annotated
from urllib.parse import unquote

from pydantic import AfterValidator
from starlette.types import ASGIApp, Receive, Scope, Send

Segment = Annotated[str, AfterValidator(unquote)]
"""A path's parameter, with what `KeepSlashes` left encoded decoded too."""


class KeepSlashes:
    """ASGI decodes %2F before routing, so the id "a/history" would be the history of "a"."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        raw = (scope.get("raw_path") or b"").decode("latin-1").partition("?")[0]
        if "%" in raw and scope["path"].endswith(decoded := unquote(raw)):
            parts = (unquote(it).replace("%", "%25").replace("/", "%2F") for it in raw.split("/"))
            scope["path"] = scope["path"].removesuffix(decoded) + "/".join(parts)
        await self._app(scope, receive, send)


def own_path(scope: Scope) -> str:
    """Return a request's path, without the prefix that the app is mounted under."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))
