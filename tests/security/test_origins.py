import pytest
import requests
from support.gateway import Hold, gateway
from support.guarded import INFER, ask, refusal_at_start
from support.rig import free_ports

from envelopes._server.access.origins import Origins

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
    assert [(one.status_code, "--cors-origin" in one.text) for one in (refused, answered)] == [(403, True)] * 2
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


CHROME = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64) Chrome/140.0", "Accept-Language": "en"}
PROXIED = {"X-Forwarded-Host": "ml.example"}


@pytest.fixture(scope="module")
def plain(probe_store):
    (port,) = free_ports(1)
    with gateway(probe_store, "--management-port", port) as running:
        yield running, f"http://127.0.0.1:{port}"


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("POST", {"Origin": APP, "Sec-Fetch-Site": "cross-site"}, 403),
        ("POST", {"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"}, 403),
        ("POST", {"Origin": "null"}, 403),
        ("POST", {"Origin": APP}, 403),
        ("GET", {"Sec-Fetch-Site": "cross-site"}, 403),  # an image's address
        ("GET", CHROME, 403),  # the same over plain HTTP
        ("GET", {**CHROME, "Referer": f"{APP}/page"}, 403),
        ("POST", {"Origin": "http://rebound.example", "Host": "rebound.example"}, 403),
        ("POST", {"Origin": "http://ml.example", **PROXIED}, 403),  # a rebound page could send that too
        ("POST", {"Origin": "https://ml.example", "Sec-Fetch-Site": "same-origin"}, 200),  # /docs behind a proxy
        ("POST", {"Origin": "https://ml.example", **PROXIED}, 200),
        ("POST", {"Origin": "http://10.0.0.7:8080", "Host": "10.0.0.7:8080"}, 200),
        ("GET", {**CHROME, "Sec-Fetch-Site": "none"}, 200),  # the address bar
        ("GET", {"User-Agent": "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.4"}, 200),
        ("POST", CHROME, 200),  # a backend that passes its caller's headers on
    ],
)
def test_by_default_no_other_sites_page_runs_a_model(plain, method, headers, status):
    assert requests.request(method, f"{plain[0].url}/predictions/rows", headers=headers).status_code == status


def test_a_link_may_lead_to_the_docs_but_not_to_management(plain):
    (server, management), linked = plain, {"Sec-Fetch-Site": "cross-site"}
    assert requests.get(f"{server.url}/docs", headers=linked).ok
    assert requests.get(f"{management}/models/rows?customized=true", headers=linked).status_code == 403
    assert requests.get(f"{management}/models/rows", headers={"Sec-Fetch-Site": "none"}).ok
    assert preflight(server, APP).status_code == 403


def test_a_port_that_others_can_reach_knows_its_own_page_by_name():
    asked = {"origin": "http://ml.example:8080", "host": "ml.example:8080"}
    assert Origins((), trusts_names=True).refusal(asked) is None
    assert Origins((), trusts_names=True).refusal({**asked, "host": "ml.example"}).status == 403
    assert Origins([APP], trusts_names=True).refusal({"sec-fetch-site": "cross-site", "referer": f"{APP}/a"}) is None


def test_any_origin(tmp_path):
    with gateway(tmp_path, "--cors-origin", "*", wait="/v2") as server:
        assert preflight(server, "https://anywhere.example").headers[ALLOWED] == "*"


@pytest.mark.parametrize("origin", ["app.example.com", f"{APP}/page", "https://*.example.com", f"{APP},{APP}"])
def test_what_no_browser_would_send_stops_the_start(probe_store, origin):
    assert "--cors-origin takes" in refusal_at_start(probe_store, "--cors-origin", origin)
