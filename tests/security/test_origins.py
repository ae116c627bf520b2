import pytest
import requests
from support.gateway import Hold, gateway
from support.guarded import INFER, ask, refusal_at_start

APP = "https://app.example.com"
ALLOWED = "access-control-allow-origin"


@pytest.fixture(scope="module")
def served(probe_store, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("k")
    origins = ["--cors-origin", "HTTPS://App.example.com:443/", "--cors-origin", "http://[::1]:3000"]
    with gateway(probe_store, *origins, "--api-key-file", keys, "--max-bytes", "1MiB") as running:
        yield running


def preflight(server, origin, path=INFER):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
    return requests.options(server.url + path, headers={"Origin": origin, **asked}, timeout=30)


@pytest.mark.parametrize(("origin", "path"), [(APP, INFER), ("http://[::1]:3000", "/no/such/route")])
def test_a_preflight_needs_no_key(served, origin, path):
    answer = preflight(served, origin, path)
    allowed = [answer.headers[f"access-control-allow-{name}"] for name in ("origin", "methods", "headers")]
    assert (answer.status_code, allowed) == (204, [origin, "POST", "authorization,content-type"])


@pytest.mark.parametrize("origin", ["http://app.example.com", f"{APP}.example.org", f"{APP}:8443", "null"])
def test_other_origins_are_not_let_in(served, origin):
    refused, answered = preflight(served, origin), ask(served, headers={"Origin": origin, "Authorization": "Bearer k"})
    assert (refused.status_code, "--cors-origin" in refused.text) == (403, True)
    assert (ALLOWED in refused.headers, ALLOWED in answered.headers, answered.headers["vary"]) == (
        False,
        False,
        "Origin",
    )


def test_answers_errors_and_streams_all_carry_the_headers(served, tmp_path):
    Hold(tmp_path).release()
    headers = {"Origin": APP, "Authorization": "Bearer k"}
    answers = [
        ask(served, headers=headers),
        ask(served, "stream", str(tmp_path), headers=headers),
        ask(served, headers={"Origin": APP}),
        ask(served, path="/no/such/route", headers=headers),
        ask(served, value="x" * (2 << 20), headers=headers),
        ask(served, "crash", headers=headers),
    ]
    assert [answer.status_code for answer in answers] == [200, 200, 401, 404, 413, 500]
    assert {answer.headers[ALLOWED] for answer in answers} == {APP}
    assert {"x-request-id", "x-seen"} <= set(answers[0].headers["access-control-expose-headers"].split(", "))


def test_any_origin(tmp_path):
    with gateway(tmp_path, "--cors-origin", "*", wait="/v2") as server:
        assert preflight(server, "https://anywhere.example").headers[ALLOWED] == "*"


@pytest.mark.parametrize("origin", ["app.example.com", f"{APP}/page", "https://*.example.com", f"{APP},{APP}"])
def test_what_no_browser_would_send_stops_the_start(probe_store, origin):
    assert "--cors-origin takes" in refusal_at_start(probe_store, "--cors-origin", origin)
