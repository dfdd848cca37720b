"""Signing in to Studio with a token, by a link or by the form, and signing out."""

from urllib.parse import parse_qsl, quote, unquote, unquote_plus

from fastapi import APIRouter, HTTPException, Request, Response
from starlette.responses import RedirectResponse

from towpath.server.errors import is_page
from towpath.server.paths import own_path
from towpath.server.studio.rendering import page
from towpath.server.tokens import Token, Tokens

router = APIRouter(include_in_schema=False)

PATHS = ("/sign-in", "/sign-out")

_COOKIE_SECONDS = 30 * 86_400
_FORM_BYTES = 65_536  # Anyone may post the form, so it gets far less room than other bodies.


@router.get("/sign-in")
def sign_in_page(request: Request) -> Response:
    return sign_in_form(request, 200, "/")


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _FORM_BYTES:
            raise HTTPException(413, "That is too long for a token.")
    form = dict(parse_qsl(body.decode(errors="replace")))
    wanted = form.get("next", "/")
    if token := _tokens(request).find([form.get("token", "")]):
        return _redirect(request, wanted, token)
    return sign_in_form(request, 401, wanted, is_wrong=True)


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    response = _redirect(request, "/", None)
    response.delete_cookie("towpath_user")  # The name in the side bar is not the next person's.
    return response


@router.get("/account")
def account_part(request: Request) -> Response:
    return page(request, "account.html")


def sign_in_by_link(request: Request) -> Response | None:
    """Sign the browser in if the address holds a token, and send it on to the same page.

    People paste a token into an address as it is, so `+`, `%` and `&` may stand for themselves.
    """
    before, after = _around_token(request)
    for length in sorted({1, len(after)}) if after else ():
        text = "&".join(after[:length]).removeprefix("token=")
        if token := _tokens(request).find([text, unquote(text), unquote_plus(text)]):
            return _redirect(request, _address(request, before + after[length:]), token)
    return None


def ask_to_sign_in(request: Request) -> Response:
    """Return the form in place of the page that was asked for, to which it will lead."""
    before, after = _around_token(request)
    return sign_in_form(request, 401, _address(request, before + after[1:]), is_wrong=bool(after))


def sign_in_form(request: Request, status: int, wanted: str, is_wrong: bool = False) -> Response:
    has_token = bool(_tokens(request))
    return page(
        request, "sign_in.html", status, wanted=wanted, is_wrong=is_wrong, has_token=has_token
    )


def _tokens(request: Request) -> Tokens:
    tokens: Tokens = request.app.state.tokens
    return tokens


def _around_token(request: Request) -> tuple[list[str], list[str]]:
    """Split the query's undecoded pairs into those before `token`, and those from it on."""
    pairs = request.scope["query_string"].decode(errors="replace").split("&")
    at = next((n for n, it in enumerate(pairs) if it.startswith("token=")), len(pairs))
    return pairs[:at], pairs[at:]


def _address(request: Request, pairs: list[str]) -> str:
    path = quote(own_path(request.scope), safe="/%")
    query = "&".join(it for it in pairs if it and not it.startswith("token="))
    return f"{path}?{query}" if query else path


def _within_app(address: str) -> str:
    """Return the address if it can only lead to a page of this app, or else the first page's."""
    path, mark, query = address.partition("?")
    own = "/" + quote(path, safe="/%").lstrip("/")  # "//host" and "/\host" would lead away.
    climbs = not {".", ".."}.isdisjoint(map(unquote, own.split("/")))
    if climbs or not path.startswith("/") or not is_page(own) or own in PATHS:
        return "/"
    return own + mark + query


def _redirect(request: Request, address: str, token: Token | None) -> Response:
    """Send the browser to a page, signed in with this token and with no other."""
    prefix = quote(request.scope.get("root_path", ""))
    response = RedirectResponse(prefix.rstrip("/") + _within_app(address), 303)
    for earlier in _tokens(request).in_cookies(request.cookies):
        if earlier is not token:
            response.delete_cookie(earlier.cookie_name, path=prefix or "/")
    if token is not None:
        response.set_cookie(
            token.cookie_name,
            token.cookie_value,
            max_age=_COOKIE_SECONDS,
            path=prefix or "/",
            secure=request.url.scheme == "https",
            httponly=True,
            samesite="lax",  # So that a link in a mail opens its run.
        )
    return response
