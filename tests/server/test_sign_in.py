import html
import re
from urllib.parse import quote, quote_plus

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from towpath.server import User, create_app

ADA = "ada+token/with=signs"


@pytest.fixture
def visit(served, listen):
    """Serves the app under a prefix, for a client that has no token."""

    def visiting(prefix="/ops", token="secret"):
        host = FastAPI()
        tokens = {ADA: User("Ada", role="approver")}
        host.mount(prefix, create_app(served, token=token, tokens=tokens))
        return listen(host, prefix)

    return visiting


def send_form(api, page, token):
    [action] = re.findall(r'<form method="post" action="([^"]*)', page.text)
    [wanted] = re.findall(r'name="next" value="([^"]*)', page.text)
    return api.post(api.base_url.join(action), data={"token": token, "next": html.unescape(wanted)})


@pytest.mark.parametrize("prefix", ["", "/ops/flows"])
def test_the_form_leads_to_the_page_that_was_asked_for(visit, served, prefix):
    served.submit("flaky", id="a/b?c#é 5%")
    address = "/runs/a%2Fb%3Fc%23%C3%A9%205%25?view=logs&x=a%2Bb+c"
    with visit(prefix) as api:
        api.headers.clear()
        asked = api.get(f"{address}&token=old")
        again = send_form(api, asked, "wrong")
        assert (again.status_code, "not this server" in again.text) == (401, True)
        signed_in = send_form(api, again, f" {ADA}\n")
        assert (signed_in.status_code, signed_in.headers["location"]) == (303, prefix + address)
        assert "Signed in as <b>Ada</b>" in api.get(address).text
        assert api.get(f"{address}&token=secret").headers["location"] == prefix + address


@pytest.mark.parametrize("prefix", ["", "/ops"])
def test_the_form_leads_only_to_a_page_of_this_app(visit, prefix):
    expected = {
        "https://example.invalid/": "/",
        "//example.invalid": "/example.invalid",
        "/\\example.invalid": "/%5Cexample.invalid",
        "/\t/example.invalid": "/%09/example.invalid",
        "/../admin": "/",
        "/runs/%2e%2E/.%2e/admin": "/",
        ".example.invalid": "/",
        "/api/runs": "/",
        "/sign-out": "/",
        "/inbox?a=\r\nb: c": "/inbox?a=%0D%0Ab:%20c",
        "": "/",
    }
    with visit(prefix) as api:
        for wanted, place in expected.items():
            reply = api.post("/sign-in", data={"token": ADA, "next": wanted})
            assert reply.headers["location"] == prefix + place


@pytest.mark.parametrize("token", ["a+b/c==", "100%41+sure", "a&b=c;d", "pass word+à", "a#b?c"])
def test_a_token_may_hold_what_an_address_or_a_form_would_change(visit, token):
    with visit(token=token) as api:
        api.headers.clear()
        for encoding in ("utf-8", "latin-1"):
            headers = {b"authorization": f"Bearer {token}".encode(encoding)}
            assert api.get("/api/runs", headers=headers).status_code == 200
        pasted = [] if "#" in token else [token]  # A browser never sends what follows a #.
        for text in (quote(token, safe=""), quote_plus(token), *pasted):
            assert api.get(f"/inbox?a=1&token={text}").headers["location"] == "/ops/inbox?a=1"
        api.cookies.clear()
        assert send_form(api, api.get("/inbox"), token).headers["location"] == "/ops/inbox"
        assert api.get("/inbox").status_code == 200


def test_a_sign_in_replaces_the_last_and_a_sign_out_ends_it(visit):
    with visit() as api:
        assert "Sign out" not in api.get("/").text  # A bearer token leaves nothing to end.
        api.headers.clear()
        api.get("/?token=secret")
        assert api.get("/start").status_code == 200
        send_form(api, api.get("/sign-in"), ADA)
        assert len(api.cookies) == 1
        refused = api.get("/start")
        assert refused.status_code == 403 and 'action="/ops/sign-out"' in refused.text

        elsewhere = {"sec-fetch-site": "cross-site"}
        assert api.post("/sign-out", headers=elsewhere).status_code == 403
        assert api.post("/sign-in", data={"token": "secret"}, headers=elsewhere).status_code == 403
        assert api.post("/sign-in", data={"token": "x" * 70_000}).status_code == 413
        assert api.get("/").status_code == 200

        signed_out = api.post("/sign-out")
        assert signed_out.headers["location"] == "/ops/"
        assert 'towpath_user=""' in signed_out.headers["set-cookie"]
        assert [api.get(it).status_code for it in ("/", "/api/runs")] == [401, 401]
        assert api.post("/sign-out").status_code == 303


@pytest.mark.server
@pytest.mark.parametrize("width", [360, 1280])
def test_an_approver_follows_a_link_signs_in_answers_and_signs_out(served, site, new_tab):
    site.reset(create_app(served, token="secret", tokens={ADA: User("Ada", role="approver")}))
    run = served.run("order", {"item": "rope"}, id="a")
    page = new_tab("/runs/a?view=events", token=None)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.get_by_label("Token").fill(ADA)
    page.get_by_role("button", name="Sign in").click()
    expect(page).to_have_url(f"{site.url}/runs/a?view=events")
    expect(page.locator("#account")).to_be_visible()
    page.wait_for_load_state()  # Its width means nothing until the style sheets have come.
    expect(page.locator("#account")).to_contain_text("Signed in as Ada, approver")
    expect(page.get_by_role("button", name="Cancel")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    page.get_by_label("Yes").check()
    page.get_by_label("boxes").fill("1")
    with page.expect_response("**/answer"):
        page.get_by_role("button", name="Send the answer").click()
    served.work(until_idle=True)
    assert "Ada" in [getattr(it, "by", None) for it in run.events()]

    page.context.new_page().goto("/?token=secret")
    page.bring_to_front()
    page.evaluate("dispatchEvent(new Event('focus'))")  # A headless tab never loses the focus.
    expect(page.locator("#account")).to_contain_text("Signed in as operator")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.goto("/runs/a").status == 401
