"""The check that every request passes: who sent it, and whether their role allows it."""

import inspect
from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from towpath.server import sign_in
from towpath.server.errors import is_for_a_person, refusal, respond_to
from towpath.server.paths import own_path
from towpath.server.roles import SIGNED_IN_KEY, USER_KEY, User, why_forbidden
from towpath.server.tokens import Tokens

Authenticate = Callable[[Request], User | str | Awaitable[User | str | None] | None]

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
    """Lets a request in by its bearer token, by `authenticate`, or by a sign-in's cookie."""

    def __init__(self, app: ASGIApp, tokens: Tokens, authenticate: Authenticate | None) -> None:
        self._app = app
        self._tokens = tokens
        self._authenticate = authenticate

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
        if request.method not in ("GET", "HEAD") and _is_from_elsewhere(request):
            return refusal(request, 403, "A page of another origin cannot change anything here.")
        if is_for_a_person(request) and (redirect := sign_in.sign_in_by_link(request)):
            return redirect
        if (path := own_path(request.scope)) in sign_in.PATHS:
            return None
        try:
            user = self._bearer(request) or await self._vouched(request) or self._signed_in(request)
        except HTTPException as error:
            return await respond_to(request, error)
        if user is None:
            return self._unknown(request)
        request.scope[USER_KEY] = user
        reason = why_forbidden(request, request.method, path)
        return None if reason is None else refusal(request, 403, reason)

    def _bearer(self, request: Request) -> User | None:
        scheme, _, text = request.headers.get("authorization", "").partition(" ")
        as_utf8 = text.encode("latin-1").decode(errors="replace")  # Clients send either.
        token = self._tokens.find([text, as_utf8]) if scheme.lower() == "bearer" else None
        return token.holder if token else None

    async def _vouched(self, request: Request) -> User | None:
        if self._authenticate is None:
            return None
        user = await run_in_threadpool(self._authenticate, request)
        user = await user if inspect.isawaitable(user) else user
        if user and not isinstance(user, User | str):
            raise TypeError(f"authenticate must return a name, a User or None, not {user!r:.60}.")
        if not user:
            return None
        return User(user, role="operator") if isinstance(user, str) else user

    def _signed_in(self, request: Request) -> User | None:
        tokens = self._tokens.in_cookies(request.cookies)
        request.scope[SIGNED_IN_KEY] = bool(tokens)
        return tokens[-1].holder if tokens else None

    def _unknown(self, request: Request) -> Response:
        if is_for_a_person(request):
            response = sign_in.ask_to_sign_in(request)
        else:
            how = "Send the server's token as `Authorization: Bearer TOKEN`."
            response = refusal(request, 401, how if self._tokens else "Sign in to the host app.")
        response.headers["www-authenticate"] = "Bearer"
        return response


def _is_from_elsewhere(request: Request) -> bool:
    """Return whether a page of another origin has sent it. Another port is another origin."""
    if (site := request.headers.get("sec-fetch-site")) is not None:
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
