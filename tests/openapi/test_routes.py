"""`/openapi.json` and `/docs` on a server, and the page in a browser if there is one."""

import os
import re
import shutil
import subprocess

import pytest
import requests
from support.gateway import gateway
from support.rig import archive

pytestmark = pytest.mark.server

MARKUP = "<img src=x>"
ECHO = """import envelopes

class Echo(envelopes.TensorHandler):
    schema = envelopes.Schema.from_samples("a sample")

    def predict(self, inputs):
        return dict(inputs)
"""


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documented")
    (folder / "echo.py").write_text(ECHO)
    (folder / "broken.py").write_text("1 / 0")
    archive(folder / "store", "echo", folder / "echo.py")
    archive(folder / "store", "echo", folder / "echo.py", version=MARKUP, file_name="other.mar")
    archive(folder / "store", "broken", folder / "broken.py")
    with gateway(folder / "store", wait="/v2/models/echo") as server:
        yield server.url


def test_the_example_is_answered_though_another_model_is_broken(url):
    paths = requests.get(f"{url}/openapi.json", timeout=10).json()["paths"]
    assert "/v2/models/broken/infer" in paths
    example = paths["/v2/models/echo/infer"]["post"]["requestBody"]["content"]["application/json"]["example"]
    answer = requests.post(f"{url}/v2/models/echo/infer", json=example, timeout=10).json()
    assert answer["outputs"][0]["data"] == ["a sample"]


def test_the_page_and_all_that_it_links_come_from_the_server(url):
    page = requests.get(f"{url}/docs/", timeout=10)
    assert page.url == f"{url}/docs"
    assert "default-src 'self'" in page.headers["content-security-policy"]
    links = re.findall(r'(?:src|href)="(?!data:)([^"]+)"', page.text)
    assert [requests.get(f"{url}/{link}", timeout=10).status_code for link in links] == [200] * 3
    assert requests.get(f"{url}/docs/..%2Fendpoints.py", timeout=10).status_code == 404


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_the_routes_and_a_name_stays_text(url, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --virtual-time-budget=20000 --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)  # it does not start as root otherwise
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", f"{url}/docs"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert 'data-path="/v2/models/echo/infer"' in shown
    assert "Predict with version &lt;img src=x&gt;" in shown
