"""Who may come in: a bearer token, the cookie of a sign-in link, or the host app's word."""

import hmac
import inspect
from collections.abc import Awaitable, Callable
from urllib.parse import quote

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from towpath.server.errors import is_for_a_person, refusal, respond_to
from towpath.server.paths import own_path
from towpath.server.studio.rendering import page

Authenticate = Callable[[Request], str | Awaitable[str | None] | None]

_COOKIE_SECONDS = 30 * 86_400
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
        "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "private, no-cache",
}


class Access:
    """It leaves `request.state.user`: a name that the host app vouches for, or None."""

    def __init__(self, app: ASGIApp, token: str | None, authenticate: Authenticate | None) -> None:
        self._app = app
        self._token = token
        self._authenticate = authenticate
        # Cookies go to every port of a host, so each token has its own, which is not the token.
        self._cookie = f"towpath_{self._derived('name')[:8]}"
        self._session = None if token is None else self._derived("session")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        is_guarded = scope["type"] == "http" and own_path(scope) != "/healthz"
        turned_away = await self._check(Request(scope)) if is_guarded else None
        await (turned_away or self._app)(scope, receive, send_with_headers)

    async def _check(self, request: Request) -> Response | None:
        request.state.user = None
        if request.method not in ("GET", "HEAD") and _is_from_elsewhere(request):
            return refusal(request, 403, "A page of another origin cannot change anything here.")
        offered = request.query_params.get("token") if is_for_a_person(request) else None
        if offered is not None and _is_same(offered.strip(), self._token):
            return self._signed_in(request)
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _is_same(bearer.strip(), self._token):
            return None
        if self._authenticate is not None:
            try:
                user = await run_in_threadpool(self._authenticate, request)
                user = await user if inspect.isawaitable(user) else user
            except HTTPException as error:
                return await respond_to(request, error)
            if user and not isinstance(user, str):
                raise TypeError(f"authenticate must return a name or None, not {user!r:.60}.")
            if user:
                request.state.user = user
                return None
        if _is_same(request.cookies.get(self._cookie, ""), self._session):
            return None
        return self._unknown(request, is_wrong=offered is not None)

    def _unknown(self, request: Request, is_wrong: bool) -> Response:
        if is_for_a_person(request):
            response = page(
                request, "sign_in.html", 401, is_wrong=is_wrong, has_token=bool(self._token)
            )
        else:
            how = "Send the server's token as `Authorization: Bearer TOKEN`."
            response = refusal(request, 401, how if self._token else "Sign in to the host app.")
        response.headers["www-authenticate"] = "Bearer"
        return response

    def _signed_in(self, request: Request) -> Response:
        rest = request.url.remove_query_params("token").query
        own = quote(request.scope["path"], safe="/%")
        path = "/" + own.lstrip("/")  # "//host" would lead away.
        response = RedirectResponse(f"{path}?{rest}" if rest else path, 303)
        response.set_cookie(
            self._cookie,
            self._session or "",
            max_age=_COOKIE_SECONDS,
            path=quote(request.scope.get("root_path") or "/"),
            secure=request.url.scheme == "https",
            httponly=True,
            samesite="lax",  # So that a link in a mail opens its run.
        )
        return response

    def _derived(self, purpose: str) -> str:
        return hmac.digest(_as_bytes(self._token or ""), purpose.encode(), "sha256").hex()


def _is_from_elsewhere(request: Request) -> bool:
    """Every browser sends one of these two. Another port of this host is another origin too."""
    if (site := request.headers.get("sec-fetch-site")) is not None:
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def _is_same(offered: str, secret: str | None) -> bool:
    return secret is not None and hmac.compare_digest(_as_bytes(offered), _as_bytes(secret))


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
